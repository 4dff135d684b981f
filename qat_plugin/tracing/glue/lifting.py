"""Convert a TensorFlow op between a block's layers to Keras calls, so that the planner knows what it does."""

import string
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree

from qat_plugin.errors import QATError
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.glue.fragments import Fragment
from qat_plugin.tracing.glue.layers import Glue, PlusWeight, TimesWeight
from qat_plugin.tracing.glue.raw_ops import with_keras
from qat_plugin.tracing.glue.sizes import BATCH_SIZES
from qat_plugin.tracing.glue.tensorflow_op import by_argument, read_node
from qat_plugin.tracing.graph import Graph, Tensor
from qat_plugin.tracing.history import recorded_graph

# What a tensor may depend on: the values of the block's inputs and layers, only their sizes, or its weights.
VALUES, SIZES, WEIGHTS = "values", "sizes", "weights"
_WITH_A_WEIGHT: dict[str, type[Glue]] = {"AddV2": PlusWeight, "BiasAdd": PlusWeight, "Mul": TimesWeight}
_PRODUCTS = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}


class Lifted(NamedTuple):
    """The graph's inputs stand for `operands`, and its outputs for the op's."""

    graph: Graph
    operands: list[Any]


def lift(op: Any, origins: Mapping[Any, frozenset[str]], variables: Mapping[Any, keras.Variable]) -> Lifted | None:
    """None if the op cannot be converted. `origins` and `variables` are keyed by `tensor.ref()`."""
    # `tf.custom_gradient` leaves an IdentityN of the function's result, followed by its arguments.
    outputs = op.outputs[:1] if op.type == "IdentityN" else op.outputs
    if not all(result.dtype.is_floating and result.shape.rank for result in outputs):
        return None
    stand_ins: dict[Any, Tensor] = {}

    def operand(tensor: Any) -> Any:
        if origins[tensor.ref()] <= {SIZES} and (value := _constant(tensor)) is not None:
            return value if value.ndim and value.dtype.kind == "f" else value.tolist()
        if not (tensor.dtype.is_floating and tensor.shape.rank):
            raise ValueError("It is known only at run time.")
        return stand_ins.setdefault(tensor.ref(), Tensor(tuple(tensor.shape), tensor.dtype.name))

    try:
        weights = [x for x in op.inputs if origins[x.ref()] == {WEIGHTS}]
        if len(weights) == 1 and len(op.inputs) == 2:
            x = operand(next(x for x in op.inputs if x is not weights[0]))
            results = _with_a_weight(op, x, weights[0], variables)
        else:
            results = _with_keras(op, operand, origins)
    except (QATError, ValueError, TypeError):
        return None
    if results is None or not all(map(_is_as_traced, results, outputs)):
        return None
    return Lifted(recorded_graph(list(stand_ins.values()), list(results)), [key.deref() for key in stand_ins])


def _is_as_traced(result: Any, traced: Any) -> bool:
    return isinstance(result, Tensor) and traced.shape.is_compatible_with(result.shape)


def _constant(tensor: Any) -> np.ndarray | None:
    """The tensor's value, if constant. `try_evaluate_constant` also finds a fixed size beside a free batch size."""
    import tensorflow as tf
    from tensorflow.python.framework.tensor_util import try_evaluate_constant

    captured = next((outer for outer, inner in tensor.graph.captures if inner is tensor), tensor)
    value = tf.get_static_value(captured)
    value = try_evaluate_constant(tensor) if value is None else value
    return None if value is None else np.asarray(value)


def _with_free_sizes(sizes: Any, size: int) -> list[int]:
    """The value of a tensor that follows from shapes, if each free axis has this size."""
    fragment, shapes = Fragment.computing([sizes], lambda tensor: tensor.op.type == "Shape")
    if any(shape.op.inputs[0].shape.rank is None or None in shape.op.inputs[0].shape[1:] for shape in shapes):
        raise ValueError("More than the batch's size is free.")
    values = [np.array([own or size for own in x.op.inputs[0].shape], x.dtype.name) for x in shapes]
    return fragment.evaluated(values)[0].tolist()


def _with_keras(op: Any, operand: Any, origins: Mapping[Any, frozenset[str]]) -> list[Any] | None:
    from google.protobuf import json_format

    if op.type in ("Identity", "IdentityN", "EnsureShape"):
        return [operand(op.inputs[0])]
    if op.type == "Reshape":
        sizes = [-1 if size is None else size for size in op.outputs[0].shape]
        if sizes.count(-1) > 1 and origins[op.inputs[1].ref()] == {SIZES}:
            tried = (_with_free_sizes(op.inputs[1], size) for size in BATCH_SIZES)
            sizes = [a if a == b else -1 for a, b in zip(*tried, strict=True)]
        return [keras.ops.reshape(operand(op.inputs[0]), sizes)] if sizes.count(-1) <= 1 else None
    kind, attributes = read_node(json_format.MessageToDict(op.node_def))
    results = with_keras(kind, attributes, by_argument(kind, attributes, list(map(operand, op.inputs))))
    return None if results is None else tree.flatten(list(results))


def _with_a_weight(op: Any, x: Tensor, weight: Any, variables: Mapping[Any, keras.Variable]) -> list[Any] | None:
    if op.type in _PRODUCTS and weight is op.inputs[1] and not op.get_attr(_PRODUCTS[op.type][0]):
        return _product(x, weight, op.get_attr(_PRODUCTS[op.type][1]), variables)
    is_last_axis = op.type != "BiasAdd" or (op.get_attr("data_format") == b"NHWC" and weight is op.inputs[1])
    if op.type not in _WITH_A_WEIGHT or not is_last_axis or tuple(op.outputs[0].shape) != x.shape:
        return None
    fragment, sources = Fragment.computing([weight], lambda tensor: tensor.ref() in variables)
    held = [variables[source.ref()] for source in sources]
    operands = [("weight", index) for index in range(len(held))]
    layer = _WITH_A_WEIGHT[op.type](fragment, operands, held, weight.shape)
    return [layer(x)]


def _product(x: Tensor, weight: Any, is_transposed: bool, variables: Mapping[Any, keras.Variable]) -> list[Any] | None:
    """A stock layer on the same variable, which may be the block's own or be tied to another layer's."""
    while weight.shape.rank == 2 and weight.op.type in ("Identity", "Transpose"):
        order = _constant(weight.op.inputs[1]) if weight.op.type == "Transpose" else None
        if order is not None and order[0] == 1:
            is_transposed = not is_transposed
        weight = weight.op.inputs[0]
    if weight.shape.rank != 2 or weight.ref() not in variables:
        return None
    options: dict[str, Any] = {"kernel_initializer": "zeros", "dtype": "float32", "name": "product"}
    layer = keras.layers.Dense(weight.shape[1], use_bias=False, **options)
    if is_transposed:
        rows = string.ascii_lowercase[: x.ndim - 1]
        layer = keras.layers.EinsumDense(f"{rows}y,zy->{rows}z", (*x.shape[1:-1], weight.shape[0]), **options)
    layer.build(x.shape)
    copier = Copier(share_weights=True)
    copier.knows(layer.weights[0], variables[weight.ref()])
    return [copier(layer)(x)]
