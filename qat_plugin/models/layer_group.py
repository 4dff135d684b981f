"""Find a group of a flat model by its name, and show it as the layer or the nested model that it was."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
from keras import tree

from qat_plugin.errors import QATError
from qat_plugin.layers.activation import Quantizer
from qat_plugin.models.groups import recorded_groups
from qat_plugin.tracing.graph import Node, Tensor, tensors_in
from qat_plugin.tracing.history import first_source, recorded_graph
from qat_plugin.tracing.keras_private import calls_of, maker, set_own_trainable
from qat_plugin.tracing.modes import FixedMode, heeds_mode
from qat_plugin.tracing.parts import OUTPUT_NAME, read_part
from qat_plugin.tracing.saving import without_fixed_mode


class GroupFinder:
    def __init__(self, model: keras.Model) -> None:
        self._groups = recorded_groups(model)
        self._ops: dict[str, list[Any]] = defaultdict(list)
        for op in model.operations:
            self._ops[without_fixed_mode(op).name].append(op)
        # A layer may have handed its name to one that only names an output.
        self._carriers = {}
        for op in model.operations:
            part = read_part(op)
            if part and part.role == OUTPUT_NAME:
                self._carriers[op.name] = op
                self._ops[op.name] = self._ops.pop(part.whole, [])

    def layer(self, name: str) -> keras.Layer | None:
        """The model's own layer if that is all there is to the name, and otherwise a view of the group."""
        own = self._own_layer(name)
        if not self._is_group(name):
            return own if own is not None and own.weights else self._carriers.get(name, own)
        is_alone = [member for _, member in self._groups[name]["layers"]] == [name]
        return own if is_alone else LayerGroup(name, self, own)

    def _is_group(self, name: str) -> bool:
        """A cut may have taken layers from it, or a move to another target may have joined its parts."""
        if name not in self._groups:
            return False
        members = [member for _, member in self._groups[name]["layers"] if member is not None]
        return all(self._ops.get(member) or (member != name and self._is_group(member)) for member in members)

    def members(self, name: str) -> Iterator[tuple[str, keras.Layer]]:
        for own_name, flat_name in self._groups[name]["layers"]:
            if flat_name is None:
                yield own_name, keras.layers.Identity(name=own_name)
            elif (member := self._own_layer(name) if flat_name == name else self.layer(flat_name)) is not None:
                yield own_name, member

    def tensors(self, name: str, side: str) -> list[Tensor]:
        """Those of its first call, as for any Keras layer."""
        return [self._tensor(name, 0, side, index) for index in range(len(self._groups[name]["calls"][0][side]))]

    def packed(self, name: str, side: str, values: list[Any]) -> Any:
        structure = self._groups[name].get(side)
        if isinstance(structure, dict):
            return tree.pack_sequence_as(structure, values)
        return values[0] if len(values) == 1 else values

    def _tensor(self, group: str, number: int, side: str, index: int) -> Tensor:
        reference = self._groups[group]["calls"][number][side][index]
        if reference is None:
            raise QATError(
                f"The quantized model does not compute {side} {index} of {group!r}, as nothing reads it. Cut the "
                "float model there, and quantize that."
            )
        name, number, index = reference
        if name != group and self._is_group(name):
            return self._tensor(name, number, side, index)
        call = [call for op in self._ops[name] for call in calls_of(op)][number]
        if side == "outputs":
            return call.outputs[index]
        tensor = call.input_tensors[index]
        while isinstance(maker(tensor), Quantizer):
            tensor = first_source(tensor)
        return tensor

    def _own_layer(self, name: str) -> keras.Layer | None:
        return next((op for op in self._ops.get(name, ()) if isinstance(op, keras.Layer)), None)


@dataclass(frozen=True)
class _Source:
    finder: GroupFinder
    namesake: keras.Layer | None
    by_name: dict[str, keras.Layer]


class LayerGroup(keras.Model):
    """A view of some layers of a quantized model. What it lacks, it has from the part that took its name."""

    def __init__(self, name: str, finder: GroupFinder, namesake: keras.Layer | None) -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        members = dict(finder.members(name))
        self.members = list(members.values())
        self._source = _Source(finder, namesake, members)
        weighted = [layer for layer in members.values() if layer.weights]
        set_own_trainable(self, any(layer.trainable for layer in weighted or members.values()))
        self.built = True

    def __getattr__(self, name: str) -> Any:
        source = vars(self).get("_source")
        if source and source.namesake is not None and not name.startswith("_"):
            return getattr(source.namesake, name)
        # On torch, sublayers are found through `Module.__getattr__`.
        if inherited := getattr(super(), "__getattr__", None):
            return inherited(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        source = vars(self).get("_source")
        if name == "trainable" and source:
            # TensorFlow would skip a value that the group has already, although some of its layers may differ.
            set_own_trainable(self, bool(value))
            for layer in self.members:
                layer.trainable = value
        else:
            super().__setattr__(name, value)

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        if index is None and name in self._source.by_name:
            return self._source.by_name[name]
        return super().get_layer(name, index)

    @property
    def inputs(self) -> list[Tensor]:
        return self._source.finder.tensors(self.name, "inputs")

    @property
    def outputs(self) -> list[Tensor]:
        return self._source.finder.tensors(self.name, "outputs")

    @property
    def input(self) -> Any:
        return self._source.finder.packed(self.name, "inputs", self.inputs)

    @property
    def output(self) -> Any:
        return self._source.finder.packed(self.name, "outputs", self.outputs)

    @property
    def input_shape(self) -> Any:
        return tree.map_structure(lambda tensor: tensor.shape, self.input)

    @property
    def output_shape(self) -> Any:
        return tree.map_structure(lambda tensor: tensor.shape, self.output)

    def __call__(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        """A model that is built on the group gets its layers, and so can be saved and exported."""
        if tensors_in((args, kwargs)):
            return self._run(tree.flatten((args, kwargs)), fixed_mode=training)
        return super().__call__(tree.flatten((args, kwargs)), training=training)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self._run(tree.flatten(inputs), fixed_mode=None)

    def _run(self, inputs: list[Any], fixed_mode: bool | None) -> Any:
        def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            op = node.op
            # Ranges follow the mode of the whole model.
            if fixed_mode is not None and heeds_mode(op) and not isinstance(op, Quantizer | FixedMode):
                op = FixedMode(op, fixed_mode)
            return op(*args, **kwargs)

        results = recorded_graph(self.inputs, self.outputs).run(inputs, visit)
        return self._source.finder.packed(self.name, "outputs", results)
