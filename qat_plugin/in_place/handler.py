"""Quantization for a layer that stays where it is, because code of the user's calls it.

The layer keeps its class, attributes and weights, and its handler, an `InPlace`, answers its calls. That does one of
three things:

- It runs the layer's parts: copies on the same variables, with wrappers and quantizers as in a flat model.
- It runs the layer's own `call`, and rounds what goes in and what comes out.
- For a block, it tells each layer inside which of its calls is being made. If the block has a quantizer inside its
  glue, such as behind an add, or calls a layer twice, it runs the graph of the block's calls.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from qat_plugin.errors import QATError, warn
from qat_plugin.in_place.attributes import Attributes, attributes_read_by, changed_names
from qat_plugin.in_place.following import hand_to_parts, traced_again
from qat_plugin.in_place.slots import READS, WRITES, Rounding, Slots
from qat_plugin.layers.plans import MARK, REMEDY, SETTINGS, Entry, OtherPlanError, decoded, encoded
from qat_plugin.layers.saved_blocks import adopt_saved_blocks
from qat_plugin.layers.updates import updating_together
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.tracing.bodies import Body
from qat_plugin.tracing.call_paths import CallPath, giving_paths, path_inside, path_of_this_call
from qat_plugin.tracing.graph import Graph, Node, with_results
from qat_plugin.tracing.handlers import Holder, flat_inputs
from qat_plugin.tracing.keras_private import direct_sublayers, with_mask
from qat_plugin.tracing.masks import in_place_of
from qat_plugin.tracing.modes import mode_of_this_call, model_mode
from qat_plugin.tracing.tracer import functional_of

_MEMBER = "member_"


@dataclass
class Contents(Holder):
    # The part of the record that never changes.
    settings: dict[str, Any]
    slots: Slots
    # One for each way in which the layer is called.
    bodies: list[Body] = field(default_factory=list)
    parts: dict[str, Any] = field(default_factory=dict)
    # For a block, by key: its layers, and an `InPlace` for each quantized op of the glue between them.
    layers: dict[str, keras.Layer] = field(default_factory=dict)
    glue: dict[str, "InPlace"] = field(default_factory=dict)
    # For a layer of a kept Functional model: the glue next to it. A model that is cut from that one may have the glue's
    # calls, but Keras saves only its layers, so these save the glue's state too.
    beside: dict[str, "InPlace"] = field(default_factory=dict)
    # What the layer's attributes were when the bodies were made. None for glue, which has no layer.
    attributes: Attributes | None = None
    # For a model that `quantize` has just returned in its own class: makes the flattened one from its float model.
    flatten: Callable[[keras.Model], keras.Model] | None = None

    @property
    def is_block(self) -> bool:
        return "inside" in self.settings

    @property
    def name(self) -> str:
        """The layer's name in the flat graph of the whole model."""
        return self.settings["path"]


class _Situation(NamedTuple):
    path: CallPath
    # The mode of this call, and that of the outermost model, which the ranges follow.
    training: bool
    model_trains: bool


class InPlace(keras.Layer):
    def __init__(self, contents: Contents) -> None:
        super().__init__(name="in_place", dtype="float32")
        self.contents = contents
        self.built = True

    def track_contents(self) -> None:
        quantizers = (use.quantizer for use in self.contents.slots.uses.values())
        members = [*quantizers, *self.contents.parts.values(), *self.contents.glue.values()]
        for layer in members:
            tracked = direct_sublayers(self)
            if isinstance(layer, keras.Layer) and layer not in tracked:
                # An attribute each, since a TensorFlow checkpoint does not look into a list.
                setattr(self, f"{_MEMBER}{len(tracked)}", layer)

    def __dir__(self) -> list[str]:
        """Keras saves what it finds here, and the parts' weights are already saved as the layer's."""
        return [name for name in super().__dir__() if not name.startswith(_MEMBER)]

    def follow_attributes(self, op: keras.Layer, *, in_a_call: bool = False) -> None:
        """Bring the bodies up to date with any attribute that was set since they were made."""
        contents = self.contents
        if contents.attributes is None or contents.attributes == (present := attributes_read_by(op)):
            return
        changed = changed_names(contents.attributes, present)
        if contents.is_block and in_a_call:
            # Keras and its back ends keep the state of a running call or trace per thread, so a new one has none.
            with ThreadPoolExecutor(1) as thread:
                contents.bodies = thread.submit(traced_again, op, contents.bodies, contents.glue, changed).result()
        elif contents.is_block:
            contents.bodies = traced_again(op, contents.bodies, contents.glue, changed)
        elif contents.parts:
            hand_to_parts(op, contents.parts.values(), changed)
        contents.attributes = present

    def answer(self, op: Any, own_call: Callable[..., Any], args: Any, kwargs: dict[str, Any], path: CallPath) -> Any:
        """`path` counts if no running block gives the call one, which would say more."""
        with mode_of_this_call() as training, model_mode(training) as model_trains, updating_together():
            now = _Situation(path_of_this_call(op) or path, bool(training), model_trains)
            return self._run(op, own_call, args, kwargs, now)

    def _run(self, op: Any, own_call: Callable[..., Any], args: Any, kwargs: dict[str, Any], now: _Situation) -> Any:
        contents = self.contents
        if contents.is_block:
            return self._run_block(op, own_call, args, kwargs, now)
        if contents.parts:
            return self._run_parts(op, own_call, args, kwargs, now)
        args, kwargs = contents.slots.rounded(now.path, READS, (args, kwargs), now.model_trains)
        return contents.slots.rounded(now.path, WRITES, own_call(*args, **kwargs), now.model_trains)

    def _run_parts(
        self, op: Any, own_call: Callable[..., Any], args: Any, kwargs: dict[str, Any], now: _Situation
    ) -> Any:
        if not _adapters_in(op) <= _adapters_in(self):
            raise QATError(
                f"LoRA was enabled on {op.name!r} after quantize, so its update would bypass the rounding. Enable it "
                "on the float model, or on strip(qmodel), and quantize that."
            )
        self.follow_attributes(op, in_a_call=True)
        body, inputs = self.body_for(args, kwargs, any_size=True)
        if body is None:
            warn(
                f"{op.name!r} computes in float in this call, as its arguments are unlike those that the model's "
                "call() gives it."
            )
            return own_call(*args, **kwargs)
        results = self._replay(self.contents.slots.to_run(now.path, body.graph), inputs, now)
        if isinstance(op, keras.layers.MultiHeadAttention):
            # Keras's own layer removes the masks from its inputs, and trained models depend on that.
            for tensor in inputs:
                with_mask(tensor, None)
        return tree.pack_sequence_as(body.graph.output_structure, [_in_precision_of(op, x) for x in results])

    def _run_block(
        self, op: Any, own_call: Callable[..., Any], args: Any, kwargs: dict[str, Any], now: _Situation
    ) -> Any:
        contents = self.contents
        body: Body | None = None
        if contents.glue or any(each.repeats_a_layer for each in contents.bodies):
            self.follow_attributes(op, in_a_call=True)
            if contents.bodies[0].signature is None:
                return self._run_functional(op, args, kwargs, now)
            body, inputs = self.body_for(args, kwargs, any_size=False)
            if body is not None and body.is_complete:
                return self._run_body(op, body.graph, inputs, now)
            # Its own `call` runs, and the graph tells only how to count.
            body = body or self.body_for(args, kwargs, any_size=True)[0]
        with giving_paths(self._counting(body, now)):
            return own_call(*args, **kwargs)

    def _run_functional(self, op: Any, args: Any, kwargs: dict[str, Any], now: _Situation) -> Any:
        graph = self.contents.bodies[0].graph
        results = self._replay(graph, flat_inputs(functional_of(op), args, kwargs), now)
        if len(results) == 1 and not isinstance(graph.output_structure, dict):
            return results[0]
        return tree.pack_sequence_as(graph.output_structure, results)

    def _run_body(self, op: Any, graph: Graph, inputs: list[Any], now: _Situation) -> Any:
        results = self._replay(graph, inputs, now)
        for index, tensor in enumerate(graph.outputs):
            if tensor in graph.producer and graph.producer[tensor].key not in self.contents.layers:
                results[index] = _in_precision_of(op, results[index])
        return with_results(graph.output_structure, results)

    def _counting(self, body: Body | None, now: _Situation) -> Callable[[Any], CallPath]:
        """Gives the calls that the block's own code makes their paths. Those that `body` does not explain get none."""
        contents, counts = self.contents, Counter[str]()
        keys = {id(layer): key for key, layer in contents.layers.items()}
        repeated = {node.key for each in contents.bodies for node in each.graph.nodes if node.call_number}
        unexplained = repeated if body is None else body.irregular if now.training else ()

        def path_of(layer: Any) -> CallPath:
            key = keys.get(id(layer))
            if key is None or (key in repeated and key in unexplained):
                return ()
            counts[key] += 1
            return path_inside(now.path, contents.name, key, counts[key] - 1 if key in repeated else 0)

        return path_of

    def body_for(self, args: Any, kwargs: dict[str, Any], *, any_size: bool) -> tuple[Body | None, list[Any]]:
        """The body that suits a call best, and the call's tensors in the order of its graph's inputs."""
        found: tuple[Body | None, list[Any]] = None, []
        for body in self.contents.bodies:
            if body.signature and (inputs := body.signature.matched(args, kwargs)) is not None:
                if body.signature.fits(inputs):
                    return body, inputs
                found = (body, inputs) if any_size and found[0] is None else found
        return found

    def _replay(self, graph: Graph, inputs: list[Any], now: _Situation) -> list[Any]:
        contents = self.contents

        def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if isinstance(node.op, Rounding):
                return node.op(args[0], now.model_trains)
            training = now.training if node.training is None else node.training
            path = path_inside(now.path, contents.name, node.key, node.call_number)
            call = functools.partial(node.op, training=training) if isinstance(node.op, keras.Layer) else node.op
            if node.key in contents.glue:
                inner = _Situation(path, training, now.model_trains)
                return contents.glue[node.key]._run(node.op, call, args, kwargs, inner)
            with giving_paths(lambda layer: path if layer is node.op else ()):
                return call(*args, **kwargs)

        return graph.run(inputs, visit)

    def stateful(self, prefix: str = "") -> Iterator[tuple[str, keras.Layer]]:
        """The quantizers and wrappers to save, by their labels."""
        for slot, use in self.contents.slots.uses.items():
            yield prefix + slot.label, use.quantizer
        yield from ((prefix + part, op) for part, op in self.contents.parts.items() if isinstance(op, KernelWrapper))
        for key, glue_handler in self.contents.glue.items():
            yield from glue_handler.stateful(f"{key} ")

    def _stateful_beside(self) -> Iterator[tuple[str, keras.Layer]]:
        """By the prefix of their entries in a file, which loading by key passes over."""
        for key, glue_handler in self.contents.beside.items():
            yield from ((f"beside {key} {label}:", layer) for label, layer in glue_handler.stateful())

    def plan(self) -> Entry:
        return {"labels": sorted(dict(self.stateful())), "inside": sorted(self.contents.settings.get("inside", ()))}

    def save_own_variables(self, store: Any) -> None:
        store[MARK] = encoded([self.plan()])
        if SETTINGS in self.contents.settings:
            store[SETTINGS] = encoded([self.contents.settings[SETTINGS]])
        own = ((f"{label}|", layer) for label, layer in self.stateful())
        for prefix, layer in (*own, *self._stateful_beside()):
            entries: dict[str, Any] = {}
            layer.save_own_variables(entries)
            for key, value in entries.items():
                store[f"{prefix}{key}"] = value

    def load_own_variables(self, store: Any) -> None:
        entries = {key: store[key] for key in list(store.keys())}
        if MARK not in entries or decoded(entries[MARK]) != [self.plan()]:
            name = self.contents.settings["path"] or "the model"
            raise OtherPlanError(f"The file quantizes {name!r} otherwise, or not at all. {REMEDY}")
        for label, layer in self.stateful():
            own = {key.partition("|")[2]: value for key, value in entries.items() if key.startswith(f"{label}|")}
            if MARK in own:
                adopt_saved_blocks(layer, *decoded(own[MARK]))
            layer.load_own_variables(own)
        for prefix, layer in self._stateful_beside():
            if own := {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}:
                layer.load_own_variables(own)


def _adapters_in(op: Any) -> set[int]:
    return {id(weight) for weight in getattr(op, "weights", ()) if weight.name.startswith("lora_")}


def _in_precision_of(op: Any, result: Any) -> Any:
    """The code around a layer expects the precision that the layer had."""
    if not (isinstance(op, keras.Layer) and keras.backend.is_float_dtype(result.dtype)):
        return result
    return in_place_of(result, ops.cast(result, op.compute_dtype))
