"""Rebuild the graph of a Keras 2 config from Keras 3 layers and operations."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.files.keras2.layers import LayerBuilder, keras3_name
from qat_plugin.files.keras2.ops import OP_CLASSES, call_op
from qat_plugin.files.keras2.raw_ops import RAW_OP_CLASS, call_raw_op
from qat_plugin.files.tfmot.marks import Mark, unwrap
from qat_plugin.tracing.glue.functions import FreeSize
from qat_plugin.tracing.keras_private import maker

_CONSTANT = "_CONSTANT_VALUE"
_OPERATIONS = (*OP_CLASSES, RAW_OP_CLASS)


@dataclass
class Converted:
    """A Keras 3 layer or model, with the name and class that it had in Keras 2."""

    name: str
    class_name: str
    trainable: bool
    layer: keras.Layer
    children: list["Converted"] = field(default_factory=list)  # A model's layers, in Keras 2's order.
    mark: Mark | None = None  # If set, the name and class are those of tfmot's wrapper around `layer`.

    @property
    def marked(self) -> bool:
        """Whether tfmot annotated or quantized anything in here."""
        return any(node.mark for _, node in self.walk())

    @property
    def applied(self) -> bool:
        """Whether tfmot quantized anything in here."""
        return any(node.mark and node.mark.applied for _, node in self.walk())

    def walk(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], "Converted"]]:
        """This node and all below it, each with the Keras 2 names that lead to it."""
        yield path, self
        for child in self.children:
            yield from child.walk((*path, child.name))


@dataclass(frozen=True)
class _Tensor:
    """One output of one call of a layer."""

    layer: str
    call: int
    output: int


class ModelBuilder:
    """Builds models without their weights. A layer that several nested models share is built once."""

    def __init__(self, custom_objects: dict[str, Any], safe_mode: bool) -> None:
        self._layers = LayerBuilder(custom_objects, safe_mode, lambda entry: self._build(entry).layer)
        self._shared: dict[int, Converted] = {}

    def build(self, entry: dict[str, Any]) -> Converted:
        return self._build(_decode(entry))

    def _build(self, entry: dict[str, Any]) -> Converted:
        if entry.get("shared_object_id") in self._shared:
            return self._shared[entry["shared_object_id"]]
        config, mark = entry["config"], None
        with _naming_the_layer_in_errors(entry):
            if entry["class_name"] == "Sequential":
                layer, children = self._sequential(entry)
            elif "input_layers" in config:
                layer, children = self._functional(config)
            else:
                plain, mark = unwrap(entry)
                layer, children = self._layers.build(plain), []
        name = config.get("name") or layer.name
        converted = Converted(name, entry["class_name"], config.get("trainable", True), layer, children, mark)
        if "shared_object_id" in entry:
            self._shared[entry["shared_object_id"]] = converted
        return converted

    def _sequential(self, entry: dict[str, Any]) -> tuple[keras.Model, list[Converted]]:
        config = entry["config"]
        shape = _input_shape(entry)
        if shape and any(inner["class_name"] == RAW_OP_CLASS for inner in config["layers"]):
            return self._functional(_as_graph(config, shape))
        children = [self._build(inner) for inner in config["layers"]]
        layers = [child.layer for child in children]
        if shape and not isinstance(layers[0], keras.layers.InputLayer):
            layers.insert(0, keras.Input(batch_shape=shape))
        return keras.Sequential(layers, name=config["name"] and keras3_name(config["name"])), children

    def _functional(self, config: dict[str, Any]) -> tuple[keras.Model, list[Converted]]:
        entries = {entry["name"]: entry for entry in config["layers"]}
        children = {
            name: self._build(entry) for name, entry in entries.items() if entry["class_name"] not in _OPERATIONS
        }
        inputs, outputs = (_parse(config[key], entries) for key in ("input_layers", "output_layers"))
        calls = {
            (name, index): _parse_call(node, entries)
            for name, entry in entries.items()
            for index, node in enumerate(entry["inbound_nodes"])
        }
        # Most nested models, but not all, number their calls from 1. Every listed call is used somewhere.
        first_call: dict[str, int] = {}
        for tensor in _tensors_in([outputs, list(calls.values())]):
            first_call[tensor.layer] = min(tensor.call, first_call.get(tensor.layer, tensor.call))

        def producer(tensor: _Tensor) -> tuple[str, int]:
            return tensor.layer, tensor.call - first_call.get(tensor.layer, 0)

        def resolve(value: Any) -> Any:
            return results[producer(value)][value.output] if isinstance(value, _Tensor) else value

        results = {producer(tensor): [children[tensor.layer].layer.output] for tensor in _tensors_in(inputs)}
        needs = {key: [producer(tensor) for tensor in _tensors_in(call)] for key, call in calls.items()}
        for key in TopologicalSorter(needs).static_order():
            if key in calls:
                name = key[0]
                first, kwargs = keras.tree.map_structure(resolve, calls[key])
                with _naming_the_layer_in_errors(entries[name]):
                    if name in children:
                        results[key] = keras.tree.flatten(_call_layer(children[name].layer, first, kwargs))
                        continue
                    if entries[name]["class_name"] == RAW_OP_CLASS:
                        operands = list(map(resolve, _tensors_in(calls[key])))
                        results[key] = call_raw_op(entries[name]["config"], operands)
                    else:
                        results[key] = call_op(entries[name], first, kwargs)
                    _name_operations(results[key], [first, kwargs], keras3_name(name))

        inputs, outputs = (_unwrap(keras.tree.map_structure(resolve, end)) for end in (inputs, outputs))
        return keras.Model(inputs, outputs, name=keras3_name(config["name"])), list(children.values())


def _input_shape(sequential: dict[str, Any]) -> Any:
    config = sequential["config"]
    first = config["layers"][0]
    stated = _input_shape(first) if first["class_name"] == "Sequential" else first["config"].get("batch_input_shape")
    return stated or config.get("build_input_shape") or sequential.get("build_config", {}).get("input_shape")


def _as_graph(config: dict[str, Any], shape: Any) -> dict[str, Any]:
    """A Sequential config as a Functional one, since a Keras 3 Sequential cannot hold raw ops."""
    entries = config["layers"]
    if entries[0]["class_name"] != "InputLayer":
        source = {"name": f"{config['name']}_input", "batch_input_shape": shape}
        entries = [{"class_name": "InputLayer", "config": source}, *entries]
    ends = [[entry["config"]["name"], 0, 0] for entry in entries]
    layers = [
        {**entry, "name": ends[index][0], "inbound_nodes": [[ends[index - 1]]] if index else []}
        for index, entry in enumerate(entries)
    ]
    return {**config, "layers": layers, "input_layers": ends[:1], "output_layers": ends[-1:]}


@contextmanager
def _naming_the_layer_in_errors(entry: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except QATError:
        raise
    except Exception as error:
        raise QATError(
            f"The Keras 2 layer {entry['config'].get('name')!r} ({entry['class_name']}) does not convert "
            f"to Keras 3: {error}\nReplace that layer, or pass a Keras 3 class for it in custom_objects."
        ) from error


def _decode(value: Any) -> Any:
    """Undo the tags with which Keras 2's two formats put Python values into JSON, and complete old configs."""
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    value = {key: _decode(item) for key, item in value.items()}
    match value:
        case {"class_name": "__tuple__" | "TensorShape", "items": items}:
            return items
        case {"class_name": "__tuple__", "config": list(items)}:
            return items
        case {"class_name": "__tuple__" | "__numpy__" | "__tensor__", "config": {"value": items}}:
            return items
        case {"class_name": "__ellipsis__"}:
            return ...
        # Up to Keras 2.2.2, a Sequential's config was the bare list of its layers.
        case {"class_name": "Sequential", "config": list(layers)}:
            return {**value, "config": {"name": value.get("name"), "layers": layers}}
    return value


def _is_reference(value: Any, entries: dict[str, Any]) -> bool:
    match value:
        case [str(name), int(), _] | [str(name), int(), _, dict()]:
            return name in entries or name == _CONSTANT
    return False


def _parse(value: Any, entries: dict[str, Any]) -> Any:
    """Replace each `[layer, call, output]` in a structure by a `_Tensor`."""
    if _is_reference(value, entries):
        return value[2] if value[0] == _CONSTANT else _Tensor(*value[:3])
    if isinstance(value, list):
        return [_parse(item, entries) for item in value]
    if isinstance(value, dict):
        return {key: _parse(item, entries) for key, item in value.items()}
    return value


def _parse_call(node: Any, entries: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A call's first argument and keywords. Keras 2 repeats the keywords on each tensor of that argument."""
    if _is_reference(node, entries):
        kwargs = _parse(node[3], entries) if len(node) == 4 else {}
        return _parse(node, entries), kwargs
    if not isinstance(node, (list, dict)):
        raise QATError(
            f"The graph refers to {node!r}, which is not in it. Keras 2 writes such .h5 files when a model "
            "and one nested in it share a layer. Save it as .keras, or pass the live model."
        )
    first = next(iter(node.values())) if isinstance(node, dict) else node[0]
    return _parse(node, entries), _parse_call(first, entries)[1]


def _tensors_in(structure: Any) -> list[_Tensor]:
    return [leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, _Tensor)]


def _unwrap(structure: Any) -> Any:
    return structure[0] if isinstance(structure, list) and len(structure) == 1 else structure


def _name_operations(outputs: list[Any], arguments: Any, name: str) -> None:
    """Give the operations between `arguments` and `outputs` the name that Keras 2 had for them.

    `keras.ops` takes no name, and its own, such as "multiply", may be that of a saved layer.
    """
    done = {id(each.tensor if isinstance(each, FreeSize) else each) for each in keras.tree.flatten(arguments)}
    tensors = list(outputs)
    count = 0
    while tensors:
        tensor = tensors.pop(0)
        if isinstance(tensor, keras.KerasTensor) and id(tensor) not in done:
            operation = maker(tensor)
            operation.name = f"{name}.{count}" if count else name
            count += 1
            done.update(map(id, keras.tree.flatten(operation.output)))
            tensors += keras.tree.flatten(operation.input)


def _call_layer(layer: keras.Layer, inputs: Any, kwargs: dict[str, Any]) -> Any:
    inputs = _unwrap(inputs)
    kwargs = {key: value for key, value in kwargs.items() if value is not None}
    if isinstance(layer, (keras.layers.RNN, keras.layers.Bidirectional)) and isinstance(inputs, list):
        inputs, kwargs["initial_state"] = inputs[0], inputs[1:]
    return layer(inputs, **kwargs)
