"""One TensorFlow op as a Keras 3 layer, for what a Keras 2 file holds and `keras.ops` lacks."""

import inspect
import json
from collections.abc import Sequence
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.versioning import serializable


def definition_of(op: str) -> Any:
    """TensorFlow's definition of the op. Raises unless the op only computes numbers from numbers.

    An op that is not stateful can reach code, files or state only through a string or handle input, a function
    attribute or a free-text attribute, so those are refused too.
    """
    import tensorflow as tf
    from tensorflow.python.framework import op_def_registry

    found = op_def_registry.get(op) if hasattr(tf.raw_ops, op) else None
    if found is None:
        raise QATError(f"The model holds the op {op!r}, which TensorFlow does not have. Cut the model before it.")
    types = [tf.as_dtype(end.type) for end in (*found.input_arg, *found.output_arg) if end.type]
    takes_numbers = found.input_arg and all(dtype.is_numeric or dtype.is_bool for dtype in types)
    takes_state = found.is_stateful or any(end.is_ref for end in found.input_arg)
    if takes_state or not takes_numbers or not all(map(_is_a_setting, found.attr)):
        raise QATError(
            f"The model holds the TensorFlow op {op}, which does more than compute numbers from numbers. Ops that draw "
            "at random, keep state, touch files or run code are not loaded. Cut the model before it."
        )
    return found


def _is_a_setting(attribute: Any) -> bool:
    if "string" in attribute.type:
        return attribute.HasField("allowed_values") or attribute.name in ("equation", "bad_indices_policy")
    return "func" not in attribute.type


def read_node(node_def: dict[str, Any] | str) -> tuple[str, dict[str, Any]]:
    """The op and its attributes as plain values, with the defaults that the file leaves out."""
    import tensorflow as tf
    from google.protobuf import json_format

    def plain(holder: Any, kind: str) -> Any:
        convert: dict[str, Any] = {"s": bytes.decode, "type": lambda code: tf.as_dtype(code).name}
        value = getattr(holder, kind)
        function = convert.get(kind, lambda same: same)
        if kind == "list":
            return [item for field, _ in value.ListFields() for item in plain(value, field.name)]
        if kind == "shape":
            return None if value.unknown_rank else tf.TensorShape(value).as_list()
        return function(value) if isinstance(holder, tf.compat.v1.AttrValue) else list(map(function, value))

    node = tf.compat.v1.NodeDef()
    if isinstance(node_def, str):  # TensorFlow 1.14 stored the bytes.
        node.ParseFromString(node_def.encode())
    else:
        json_format.ParseDict(node_def, node, ignore_unknown_fields=True)
    values = {each.name: node.attr.get(each.name, each.default_value) for each in definition_of(node.op).attr}
    attributes = {}
    for name, value in values.items():
        if kind := value.WhichOneof("value"):
            attributes[name] = plain(value, kind)
    return node.op, attributes


def by_argument(op: str, attributes: dict[str, Any], operands: Sequence[Any]) -> list[Any]:
    """Group a graph node's flat operands by argument: an argument that takes several tensors gets a list."""
    definitions = definition_of(op).input_arg
    for index, argument in enumerate(definitions):
        if argument.number_attr or argument.type_list_attr:
            end = index + attributes.get(argument.number_attr, len(operands) - len(definitions) + 1)
            operands = [*operands[:index], list(operands[index:end]), *operands[end:]]
    if len(operands) != len(definitions):
        raise ValueError(f"{op} takes {len(definitions)} inputs, and the file gives it {len(operands)}.")
    return list(operands)


def run(op: str, attributes: dict[str, Any], arguments: Sequence[Any]) -> list[Any]:
    import tensorflow as tf

    def typed(value: Any, definition: Any) -> Any:
        # Floats are left to follow the op's tensors, which may be float16 by now.
        dtype = attributes.get(definition.type_attr, "")
        if "int" not in dtype:
            return value
        if definition.number_attr:
            return [tf.cast(item, dtype) for item in value]
        return tf.cast(value, dtype)

    function = getattr(tf.raw_ops, op)
    names = list(inspect.signature(function).parameters)
    given = dict(zip(names, map(typed, arguments, definition_of(op).input_arg), strict=False))
    named = {"axis" if key == "squeeze_dims" else key: value for key, value in attributes.items()}
    settings = {key: named[key] for key in names if key in named}
    return tf.nest.flatten(function(**settings | given))


@serializable
class TensorFlowOp(keras.Layer):
    """`arguments` are nested lists of numbers, in which `{"input": i}` stands for one of the layer's inputs, and
    `{"input": i, "axis": a}` for its size along an axis.
    """

    def __init__(self, op: str, attributes: dict[str, Any], arguments: list[Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # A Keras 3 file is trusted no more than the Keras 2 file was.
        definition_of(op)
        # As text, or Keras would track every row of a constant.
        self._record = json.dumps({"op": op, "attributes": attributes, "arguments": arguments})

    def call(self, inputs: list[Any]) -> Any:
        import tensorflow as tf

        def filled(value: Any) -> Any:
            if not isinstance(value, dict):
                return list(map(filled, value)) if isinstance(value, list) else value
            x = inputs[value["input"]]
            return keras.ops.shape(x)[value["axis"]] if "axis" in value else x

        if keras.backend.backend() != "tensorflow":
            raise QATError(f"The layer {self.name!r} is a TensorFlow op. Run with KERAS_BACKEND=tensorflow.")
        record = json.loads(self._record)
        outputs = run(record["op"], record["attributes"], filled(record["arguments"]))
        results = list(map(tf.convert_to_tensor, outputs))
        return results if len(results) > 1 else results[0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **json.loads(self._record)}
