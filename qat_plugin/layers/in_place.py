"""Quantization for a layer that stays where it is, because code of the user's calls it.

The layer keeps its class, attributes and weights, and an `InPlace` answers its calls. That does one of three things:

- It runs the layer's parts: copies on the same variables, with wrappers and quantizers as in a flat model.
- It runs the layer's own `call`, and rounds what goes in and what comes out.
- For a block with a quantizer inside its glue, such as behind an add, it runs the graph of the block's calls.
"""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from qat_plugin.errors import QATError, warn
from qat_plugin.frontend.attributes import Attributes, attributes_read_by, changed_names
from qat_plugin.frontend.bodies import Body, is_glue
from qat_plugin.frontend.embeddings import is_reversed
from qat_plugin.frontend.graph import Graph, Node, Tensor, like
from qat_plugin.frontend.hosting import Holder, flat_inputs
from qat_plugin.frontend.keras_private import with_mask
from qat_plugin.frontend.masks import in_place_of
from qat_plugin.frontend.modes import mode_of_this_call, model_mode
from qat_plugin.frontend.tracing import functional_of
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.following import hand_to_parts, traced_again
from qat_plugin.layers.plans import MARK, REMEDY, OtherPlanError, decoded, encoded
from qat_plugin.layers.saved_blocks import adopt_saved_blocks
from qat_plugin.layers.wrapper import KernelWrapper, unwrapped

READS, WRITES = "reads", "writes"


class Slot(NamedTuple):
    """A place for a quantizer: one of the tensors that a part reads or writes. The part "" is the layer itself."""

    part: str
    side: str
    position: int


def slot_name(part: str, node: Node) -> str:
    """All calls of a part share its quantizers, but a tied head has nothing in common with its embedding."""
    return f"{part}:reverse" if is_reversed(replace(node, op=unwrapped(node.op))) else part


@dataclass
class Contents(Holder):
    # The part of the record that never changes.
    settings: dict[str, Any]
    # Each quantizer, and whether the tensor at that slot affects its range.
    quantizers: dict[Slot, tuple[Quantizer, bool]]
    # One for each way in which the layer is called.
    bodies: list[Body] = field(default_factory=list)
    parts: dict[str, Any] = field(default_factory=dict)
    # For a block, by key: its layers, and an `InPlace` for each quantized op of the glue between them.
    layers: dict[str, keras.Layer] = field(default_factory=dict)
    steps: dict[str, "InPlace"] = field(default_factory=dict)
    # What the layer's attributes were when the bodies were made. None for glue, which has no layer.
    attributes: Attributes | None = None

    @property
    def is_block(self) -> bool:
        return "inside" in self.settings


class InPlace(keras.Layer):
    def __init__(self, contents: Contents) -> None:
        super().__init__(name="in_place", dtype="float32")
        self.contents = contents
        self.members: list[keras.Layer] = []
        self.built = True

    def track_contents(self) -> None:
        quantizers = (quantizer for quantizer, _ in self.contents.quantizers.values())
        members = [*quantizers, *self.contents.parts.values(), *self.contents.steps.values()]
        self.members = [layer for layer in dict.fromkeys(members) if isinstance(layer, keras.Layer)]

    def __dir__(self) -> list[str]:
        """Keras saves what it finds here, and the parts' weights are already saved as the layer's."""
        return [name for name in super().__dir__() if name != "members"]

    def follow_attributes(self, op: keras.Layer, *, in_a_call: bool = False) -> None:
        """Bring the bodies up to date with any attribute that was set since they were made."""
        contents = self.contents
        if contents.attributes is None or contents.attributes == (present := attributes_read_by(op)):
            return
        changed = changed_names(contents.attributes, present)
        if contents.is_block and in_a_call:
            # Keras and its back ends keep the state of a running call or trace per thread, so a new one has none.
            with ThreadPoolExecutor(1) as thread:
                contents.bodies = thread.submit(traced_again, op, contents.bodies, contents.steps, changed).result()
        elif contents.is_block:
            contents.bodies = traced_again(op, contents.bodies, contents.steps, changed)
        elif contents.parts:
            hand_to_parts(op, contents.parts.values(), changed)
        contents.attributes = present

    def answer(self, op: Any, own_call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with mode_of_this_call() as training, model_mode(training) as model_trains:
            return self._run(op, own_call, args, kwargs, (bool(training), model_trains))

    def _run(
        self, op: Any, own_call: Callable[..., Any], args: Any, kwargs: dict[str, Any], modes: tuple[bool, bool]
    ) -> Any:
        contents = self.contents
        if not (contents.steps or contents.parts):
            args, kwargs = self._rounded(READS, (args, kwargs), modes[1])
            return self._rounded(WRITES, own_call(*args, **kwargs), modes[1])
        if contents.parts and not _adapters_in(op) <= _adapters_in(self):
            raise QATError(
                f"LoRA was enabled on {op.name!r} after quantize, so its update would bypass the rounding. Enable it "
                "on the float model, or on strip(qmodel), and quantize that."
            )
        self.follow_attributes(op, in_a_call=True)
        if contents.bodies[0].signature is None:
            results = self._replay(contents.bodies[0].graph, flat_inputs(functional_of(op), args, kwargs), modes)
            structure = contents.bodies[0].graph.output_structure
            return (
                results[0]
                if len(results) == 1 and not isinstance(structure, dict)
                else tree.pack_sequence_as(structure, results)
            )
        body, inputs = self.body_for(args, kwargs, any_size=not contents.is_block)
        if body is None:
            if contents.parts:
                warn(
                    f"{op.name!r} computes in float in this call, as its arguments are unlike those that the model's "
                    "call() gives it."
                )
            return own_call(*args, **kwargs)
        results = self._replay(body.graph, inputs, modes)
        for index, tensor in enumerate(body.graph.outputs):
            # The code around it expects the precision that the layer had.
            is_ours = not contents.is_block or (
                tensor in body.graph.producer and body.graph.producer[tensor].key not in contents.layers
            )
            if is_ours and isinstance(op, keras.Layer) and keras.backend.is_float_dtype(results[index].dtype):
                results[index] = in_place_of(results[index], ops.cast(results[index], op.compute_dtype))
        if isinstance(op, keras.layers.MultiHeadAttention):
            # Keras's own layer removes the masks from its inputs, and trained models depend on that.
            for tensor in inputs:
                with_mask(tensor, None)
        return tree.pack_sequence_as(body.graph.output_structure, results)

    def body_for(self, args: Any, kwargs: dict[str, Any], *, any_size: bool) -> tuple[Body | None, list[Any]]:
        """The body that suits a call best, and the call's tensors in the order of its graph's inputs."""
        found: tuple[Body | None, list[Any]] = None, []
        for body in self.contents.bodies:
            if body.signature and (inputs := body.signature.matched(args, kwargs)) is not None:
                if body.signature.fits(inputs):
                    return body, inputs
                found = (body, inputs) if any_size and found[0] is None else found
        return found

    def _replay(self, graph: Graph, inputs: list[Any], modes: tuple[bool, bool]) -> list[Any]:
        def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            training = modes[0] if node.training is None else node.training
            mode = {"training": modes[1] if isinstance(node.op, Quantizer) else training}
            call = functools.partial(node.op, **mode) if isinstance(node.op, keras.Layer) else node.op
            if is_glue(node.key) and node.key in self.contents.steps:
                return self.contents.steps[node.key]._run(node.op, call, args, kwargs, (training, modes[1]))
            return call(*args, **kwargs)

        return graph.run(inputs, visit)

    def _rounded(self, side: str, structure: Any, model_trains: bool) -> Any:
        slots = {slot.position: entry for slot, entry in self.contents.quantizers.items() if slot.side == side}
        if not slots:
            return structure
        leaves = tree.flatten(structure)
        places = [index for index, leaf in enumerate(leaves) if ops.is_tensor(leaf) or side == WRITES]
        for position, (quantizer, observes) in slots.items():
            if position < len(places):
                with mode_of_this_call():
                    leaves[places[position]] = quantizer(
                        leaves[places[position]], training=model_trains, **_options(observes)
                    )
        return tree.pack_sequence_as(structure, leaves)

    def with_quantizers(self, graph: Graph) -> Graph:
        """Insert the quantizers into `graph`, whose nodes are the parts' calls under the parts' names."""
        nodes: list[Node] = []
        calls: dict[tuple[Quantizer, Tensor], Node] = {}
        replaced: dict[Tensor, Tensor] = {}

        def rounded(part: str, side: str, tensors: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
            for position, tensor in enumerate(tensors):
                if entry := self.contents.quantizers.get(Slot(part, side, position)):
                    if (key := (entry[0], tensor)) not in calls:
                        calls[key] = Node("quant", entry[0], (tensor,), _options(entry[1]), [like(tensor)])
                        nodes.append(calls[key])
                    yield tensor, calls[key].outputs[0]

        for node in graph.nodes:
            call = node.reading(replaced)
            nodes.append(call.reading(dict(rounded(slot_name(node.name, node), READS, call.inputs))))
            replaced.update(rounded(slot_name(node.name, node), WRITES, node.outputs))
        return graph.with_nodes(nodes, replaced)

    def _stateful(self, prefix: str = "") -> Iterator[tuple[str, keras.Layer]]:
        """The quantizers and wrappers to save, under labels that do not depend on the names of layers."""
        for slot, (quantizer, _) in self.contents.quantizers.items():
            yield f"{prefix}{slot.part} {slot.side} {slot.position}", quantizer
        yield from ((prefix + part, op) for part, op in self.contents.parts.items() if isinstance(op, KernelWrapper))
        for key, step in self.contents.steps.items():
            yield from step._stateful(f"{key} ")

    def _plan(self) -> list[dict[str, Any]]:
        return [{"labels": sorted(dict(self._stateful())), "inside": sorted(self.contents.settings.get("inside", ()))}]

    def save_own_variables(self, store: Any) -> None:
        store[MARK] = encoded(self._plan())
        for label, layer in self._stateful():
            entries: dict[str, Any] = {}
            layer.save_own_variables(entries)
            for key, value in entries.items():
                store[f"{label}|{key}"] = value

    def load_own_variables(self, store: Any) -> None:
        entries = {key: store[key] for key in list(store.keys())}
        if MARK not in entries or decoded(entries[MARK]) != self._plan():
            name = self.contents.settings["path"] or "the model"
            raise OtherPlanError(f"The file quantizes {name!r} otherwise, or not at all. {REMEDY}")
        for label, layer in self._stateful():
            own = {key.partition("|")[2]: value for key, value in entries.items() if key.startswith(f"{label}|")}
            if MARK in own:
                adopt_saved_blocks(layer, *decoded(own[MARK]))
            layer.load_own_variables(own)


def _adapters_in(op: Any) -> set[int]:
    return {id(weight) for weight in getattr(op, "weights", ()) if weight.name.startswith("lora_")}


def _options(observes: bool) -> dict[str, Any]:
    return {} if observes else {"observe": False}
