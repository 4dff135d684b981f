"""Quantize a float block in place, as a record says. `quantize` and the loading of a file both do it this way.

A record holds the configs of wrappers and quantizers, and says where they stand. It holds nothing of the block's code,
which is traced again. Its entry for a block has, under `inside`, those for the block's calls by their keys.
"""

import functools
from dataclasses import replace
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.in_place.attributes import attributes_read_by
from qat_plugin.in_place.flat_view import flat_view
from qat_plugin.in_place.handler import Contents, InPlace
from qat_plugin.in_place.slots import Slot, Slots, Use
from qat_plugin.in_place.splitting import parts_of
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.lookup import layers_of
from qat_plugin.layers.wiring import introduce_neighbours
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.targets import target_named
from qat_plugin.tracing.blocks import Untraceable
from qat_plugin.tracing.bodies import Body, BodyReader, is_glue
from qat_plugin.tracing.call_paths import path_inside
from qat_plugin.tracing.graph import Graph, KnownCall, Node
from qat_plugin.tracing.handlers import handler_of, install_handler, make_known
from qat_plugin.tracing.signatures import Signature

# A key in a block's entry. It marks one whose own policies would round ids.
IN_FLOAT32 = "in_float32"


def install(call: Node, record: dict[str, Any]) -> None:
    """Changes the call's layer, and the layers inside it. Raises `Untraceable` if the record does not fit them."""
    if record["layer"].get(IN_FLOAT32):
        _widen_to_float32(call.op)
    _Installer(record).run(call)
    introduce_neighbours(flat_view(call.op))


def _widen_to_float32(block: keras.Layer) -> None:
    """All of its layers, as its code may mix their results. The parts that run for the kernels keep their policies."""
    for layer in layers_of(block, keras.Layer):
        if layer.dtype_policy.name.startswith("mixed"):
            layer.dtype_policy = "float32"
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()


def record_of(block: keras.Layer) -> dict[str, Any]:
    """The record from which `install` can restore the present quantization of `block`."""
    quantizers: dict[str, Any] = {}

    def entry(handler: InPlace) -> dict[str, Any]:
        contents = handler.contents
        quantizers.update({use.quantizer.name: saved(use.quantizer) for use in contents.slots.uses.values()})
        wrappers = {part: saved(op) for part, op in contents.parts.items() if isinstance(op, KernelWrapper)}
        if not contents.is_block:
            return {**contents.settings, **saved_slots(contents.slots), "wrappers": wrappers}
        handlers = {
            key: contents.glue.get(key) or handler_of(contents.layers[key]) for key in contents.settings["inside"]
        }
        names = {key: layer.name for key, layer in contents.layers.items()}
        return {**contents.settings, "inside": {key: entry(inner) for key, inner in handlers.items()}, "names": names}

    handler = handler_of(block)
    return {"target": handler.contents.settings["target"], "layer": entry(handler), "quantizers": quantizers}


def saved_slots(slots: Slots) -> dict[str, Any]:
    uses = [[*slot, use.quantizer.name, use.observes] for slot, use in slots.uses.items()]
    return {"slots": uses, "calls": slots.calls}


def saved(layer: KernelWrapper | Quantizer) -> dict[str, Any]:
    if isinstance(layer, KernelWrapper):
        layer.saves_layer = False
    return {"class": keras.saving.get_registered_name(type(layer)), "settings": layer.get_config()}


def _restored(entry: dict[str, Any], **given: Any) -> Any:
    cls = keras.saving.get_registered_object(entry["class"])
    if not (isinstance(cls, type) and issubclass(cls, KernelWrapper | Quantizer)):
        raise QATError(f"The model holds the class {entry['class']!r}, which is unknown. Upgrade qat-plugin.")
    return cls.from_config(entry["settings"] | given)


def _make_calls_known(contents: Contents) -> None:
    """A model that is cut from a Functional one runs its calls without it, and must find the same quantizers."""
    nodes = (node for body in contents.bodies if body.signature is None for node in body.graph.nodes)
    for node in nodes:
        handler = contents.glue.get(node.key) or handler_of(node.op)
        if node.key in contents.glue or (handler is not None and _has_several_calls(node.op)):
            make_known(node, KnownCall(handler, path_inside((), contents.name, node.key, node.call_number)))


def _give_glue_to_its_neighbours(contents: Contents) -> None:
    for graph in (body.graph for body in contents.bodies if body.signature is None):
        for node in (node for node in graph.nodes if node.key in contents.glue):
            for backwards in True, False:
                if (handler := _nearest_handler(graph, node, backwards)) is not None:
                    handler.contents.beside[f"{contents.name}.{node.key}"] = contents.glue[node.key]


def _nearest_handler(graph: Graph, start: Node, backwards: bool) -> InPlace | None:
    reached = [start]
    for node in reached:
        if (handler := handler_of(node.op)) is not None:
            return handler
        sources = [graph.producer[x] for x in node.inputs if x in graph.producer]
        readers = [reader for x in node.outputs for reader in graph.consumers[x]]
        reached += [other for other in (sources if backwards else readers) if other not in reached]
    return None


def _has_several_calls(layer: keras.Layer) -> bool:
    """Or a layer inside it has."""
    return any(handler.contents.slots.calls for handler in layers_of(layer, InPlace))


class _Installer:
    def __init__(self, record: dict[str, Any]) -> None:
        self._record = record
        self._target = target_named(record["target"])
        self._read = BodyReader()
        self._quantizer = functools.cache(lambda name: _restored(record["quantizers"][name]))
        self._made: list[InPlace] = []
        self._split_ones: dict[InPlace, dict[str, Any]] = {}

    def run(self, call: Node) -> None:
        self._visit(call, self._record["layer"])
        for contents in (handler.contents for handler in self._made):
            if missing := set(contents.settings.get("inside", ())) - {*contents.layers, *contents.glue}:
                raise Untraceable(f"it no longer calls {', '.join(sorted(missing))}")
        for handler, entry in self._split_ones.items():
            if missing := entry["wrappers"].keys() - handler.contents.parts.keys():
                raise Untraceable(f"{entry['path']!r} has no part {min(missing)!r}")
        for handler in self._made:
            _make_calls_known(handler.contents)
            _give_glue_to_its_neighbours(handler.contents)

    def _visit(self, call: Node, entry: dict[str, Any], handler: InPlace | None = None) -> None:
        """`handler` is given for glue: an op between the block's layers, which has no layer to attach it to."""
        handler = handler or handler_of(call.op)
        if handler is None:
            handler = self._handler(entry)
            install_handler(call.op, handler)
            handler.contents.attributes = attributes_read_by(call.op)
        contents = handler.contents
        if any(body.signature is None or body.signature.is_that_of(call) for body in contents.bodies):
            return
        if contents.is_block:
            self._visit_inside(call, entry, contents)
        elif entry["policies"]:
            self._split(call, entry, handler)
        handler.track_contents()

    def _handler(self, entry: dict[str, Any]) -> InPlace:
        uses = {Slot(*slot): Use(self._quantizer(name), observes) for *slot, name, observes in entry.get("slots", ())}
        slots = Slots(uses, entry.get("calls", []))
        settings = {key: value for key, value in entry.items() if key not in ("slots", "calls", "wrappers", "names")}
        if "inside" in entry:
            settings["inside"] = sorted(entry["inside"])
        self._made.append(InPlace(Contents({**settings, "target": self._target.name}, slots)))
        return self._made[-1]

    def _visit_inside(self, call: Node, entry: dict[str, Any], contents: Contents) -> None:
        body = self._read(call)
        saved_names = entry.get("names", {})
        for node in body.graph.nodes:
            if node.key and not is_glue(node.key):
                contents.layers[node.key] = node.op
                node.op.name = saved_names.get(node.key, node.op.name)
        nodes = [replace(node, name=node.op.name) if node.key in contents.layers else node for node in body.graph.nodes]
        contents.bodies.append(replace(body, graph=body.graph.with_nodes(nodes)))
        for node in (node for node in nodes if node.key in entry["inside"]):
            if is_glue(node.key) and node.key not in contents.glue:
                contents.glue[node.key] = self._handler(entry["inside"][node.key])
            self._visit(node, entry["inside"][node.key], contents.glue.get(node.key))

    def _split(self, call: Node, entry: dict[str, Any], handler: InPlace) -> None:
        signature, parts = Signature.of(call), handler.contents.parts
        graph = parts_of(call.op, signature, entry, self._target)
        self._split_ones[handler] = entry

        def op_for(node: Node) -> Any:
            if node.name not in parts and node.name in entry["wrappers"]:
                parts[node.name] = _restored(entry["wrappers"][node.name], layer=node.op)
            first = parts.setdefault(node.name, node.op)
            # Other parts may depend on the shapes of the call.
            return first if isinstance(first, KernelWrapper | ScheduledBatchNorm) else node.op

        handler.contents.bodies.append(Body(signature, graph.with_ops(op_for)))
