"""From the TensorFlow graph of a block to a graph of Keras calls: its layers, and glue between them."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree

from qat_plugin.process_settings import deep_recursion
from qat_plugin.tracing.blocks import Untraceable, output_paths
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.glue.fragments import Fragment
from qat_plugin.tracing.glue.layers import Glue, MaskOf, Remasked
from qat_plugin.tracing.glue.lifting import SIZES, VALUES, WEIGHTS, Lifted, lift
from qat_plugin.tracing.glue.recording import Marked, Recording, is_traced, record
from qat_plugin.tracing.graph import Graph, Node, Tensor, like, with_results
from qat_plugin.tracing.keras_private import sublayers


class Opened(NamedTuple):
    """A block's graph at inference."""

    graph: Graph
    # Whether running that graph is all that the block does, in training too.
    is_complete: bool
    # The layers that it calls more or less often in training.
    irregular: Collection[keras.Layer] = ()


def cut_block(node: Node) -> Opened:
    """Quantizers can go inside the glue only if the graph is complete, so only then is it said in known ops."""
    if keras.backend.backend() != "tensorflow":
        raise Untraceable("only the TensorFlow back end can follow its call()")
    copier = Copier(dtype="float32", share_weights=True, in_float=True)
    scratch = replace(node, op=copier(node.op))
    layers = [layer for layer in copier.layers() if layer is not scratch.op]
    with deep_recursion():
        inference = record(scratch, layers, False)
        graph = _Cutter(inference, lifts=False).run()
        try:
            training = record(scratch, layers, True)
            is_complete = _is_side_effect_free(graph, inference, training)
        except Untraceable:
            training, is_complete = inference, False
        if is_complete:
            graph = _Cutter(inference, lifts=True).run()
    # A layer follows the model's mode unless it gets the same `training` in both traces.
    fixed = {id(a.layer) for a, b in zip(inference.calls, training.calls, strict=False) if b.training is False}
    originals = copier.originals()
    nodes = [
        replace(
            call,
            op=originals.get(id(call.op), call.op),
            training=call.training or (False if id(call.op) in fixed else None),
        )
        for call in graph.nodes
    ]
    at_inference = _call_counts(inference)
    in_training = _call_counts(training)
    irregular = [originals[id(layer)] for layer in layers if at_inference[layer] != in_training[layer]]
    return Opened(graph.with_nodes(nodes), is_complete, irregular)


def _call_counts(recording: Recording) -> Counter[keras.Layer]:
    return Counter(layer for call in recording.calls for layer in sublayers(call.layer))


def _is_side_effect_free(graph: Graph, inference: Recording, training: Recording) -> bool:
    if inference.has_effects or training.has_effects or len(inference.calls) != len(training.calls):
        return False
    modes: dict[int, set[tuple[Any, Any]]] = {}
    for a, b in zip(inference.calls, training.calls, strict=True):
        modes.setdefault(id(a.layer), set()).add((a.training, b.training))
    plain: list[set[Any]] = [{(False, True), (None, None)}, {(False, False)}, {(True, True)}]
    # A layer whose result nothing reads is called for its loss or its state.
    all_are_read = sum(id(call.op) in modes for call in graph.nodes) == len(inference.calls)
    is_plain = all(any(pairs <= allowed for allowed in plain) for pairs in modes.values())
    return all_are_read and is_plain and _described(graph) == _described(_Cutter(training, lifts=False).run())


def _described(graph: Graph) -> list[Any]:
    numbers = {tensor: index for index, tensor in enumerate([*graph.inputs, *graph.producer])}

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return "tensor", numbers[value]
        return value.tolist() if isinstance(value, np.ndarray) else value

    def identity(op: Any) -> Any:
        if isinstance(op, Glue):
            return op.fragment.serialized, op.fragment.outputs, str(op.operands), list(map(id, op.held))
        return type(op) if isinstance(op, MaskOf | Remasked) else id(op)

    calls = [(identity(node.op), list(map(plain, tree.flatten((node.args, node.kwargs))))) for node in graph.nodes]
    return [*calls, list(map(plain, graph.outputs)), output_paths(graph)]


class _Cutter:
    def __init__(self, recording: Recording, *, lifts: bool) -> None:
        self._recording, self._lifts = recording, lifts
        self._nodes: list[Node] = []
        # By the references of TensorFlow's tensors.
        self._tensors: dict[Any, Tensor] = {}
        self._origins = dict.fromkeys(recording.variables, frozenset({WEIGHTS}))
        # For each tensor of our graph, the traced mask that Keras passes along with it.
        self._masks: dict[Tensor, Any] = {}
        self._lifted: dict[Any, Lifted | None] = {}

    def run(self) -> Graph:
        self._inputs = list(map(self._source, self._recording.inputs))
        self._read_masks(self._inputs)
        counts = Counter[keras.Layer]()
        for call in self._recording.calls:
            given = iter(list(map(self._with_its_mask, call.inputs)))
            args, kwargs = tree.map_structure(lambda x, given=given: next(given) if is_traced(x) else x, call.arguments)
            if not call.inputs:
                raise Untraceable(f"it calls {call.layer.name!r} without a tensor")
            outputs = list(map(self._source, call.outputs))
            node = Node(call.layer.name, call.layer, tuple(args), dict(kwargs), outputs, call.training)
            # A call whose result nothing reads drops out of the graph, but the running block counts it.
            self._nodes.append(replace(node, call_number=counts[call.layer]))
            counts[call.layer] += 1
            self._read_masks(outputs)
        outputs = list(map(self._with_its_mask, self._recording.outputs))
        structure = with_results(self._recording.output_structure, outputs)
        return Graph("", self._inputs, structure, None, self._nodes)

    def _source(self, marked: Marked) -> Tensor:
        if not is_traced(marked.tensor):
            return Tensor((), "float32")
        tensor = like(_stand_in(marked.tensor), marked.mask is not None)
        self._tensors[marked.tensor.ref()] = tensor
        self._masks[tensor] = marked.mask
        self._origins[marked.tensor.ref()] = frozenset({VALUES})
        return tensor

    def _read_masks(self, tensors: list[Tensor]) -> None:
        """Read the masks right away, as attention strips them from its inputs. Unused ones drop out of the graph."""
        for tensor in tensors:
            if (mask := self._masks.get(tensor)) is not None:
                self._tensors[mask.ref()] = self._call(MaskOf(), tensor, _stand_in(mask))
                self._origins[mask.ref()] = frozenset({VALUES})

    def _with_its_mask(self, marked: Marked) -> Tensor:
        tensor = self._tensor(marked.tensor)
        if self._masks.get(tensor) is marked.mask:
            return tensor
        mask = [] if marked.mask is None else [self._tensor(marked.mask)]
        result = like(Tensor(tensor.shape, tensor.dtype), masked=bool(mask))
        return self._call(Remasked(), [tensor, *mask], result)

    def _call(self, layer: keras.Layer, inputs: Any, result: Tensor) -> Tensor:
        self._nodes.append(Node(layer.name, layer, (inputs,), {}, [result]))
        return result

    def _tensor(self, traced: Any) -> Tensor:
        if traced.ref() in self._tensors:
            return self._tensors[traced.ref()]
        if (lifted := self._lift(traced)) is None:
            return self._tensors.setdefault(traced.ref(), self._glue(traced))
        operands = dict(zip(lifted.graph.inputs, map(self._tensor, lifted.operands), strict=True))
        self._nodes += [node.reading(operands) for node in lifted.graph.nodes]
        for output, result in zip(traced.op.outputs, lifted.graph.outputs, strict=False):
            self._tensors[output.ref()] = operands.get(result, result)
        return self._tensors[traced.ref()]

    def _lift(self, traced: Any) -> Lifted | None:
        if not (VALUES in self._origins_of(traced) and self._lifts):
            return None
        if traced.op not in self._lifted:
            self._lifted[traced.op] = lift(traced.op, self._origins, self._recording.variables)
        lifted = self._lifted[traced.op]
        return lifted if lifted and traced.value_index < len(lifted.graph.outputs) else None

    def _origins_of(self, traced: Any) -> frozenset[str]:
        if traced.ref() not in self._origins:
            if traced.dtype.name == "resource":
                raise Untraceable("its call() reads a table or a variable that is not among its weights")
            found = frozenset[str]().union(*map(self._origins_of, traced.op.inputs))
            self._origins[traced.ref()] = frozenset({SIZES}) if traced.op.type in ("Shape", "Size") else found
        return self._origins[traced.ref()]

    def _glue(self, result: Any) -> Tensor:
        variables, assigned = self._recording.variables, self._recording.assigned

        def is_source(traced: Any) -> bool:
            is_own_call = traced.ref() in self._tensors or traced.op._is_stateful or self._lift(traced) is not None
            return traced.ref() in variables or (traced is not result and is_own_call)

        fragment, sources = Fragment.computing([result], is_source)
        seeds = [x.ref() for x in sources if x.ref() in assigned and not x.dtype.is_floating]
        seeds = [seed for seed in seeds if self._origins_of(assigned[seed]) == {WEIGHTS}]
        if seeds:
            fragment, sources = Fragment.computing([result, *map(assigned.get, seeds)], is_source)
        keys = [source.ref() for source in sources]
        held = [key for key in keys if key in variables]
        read = [key for key in keys if key not in variables]
        operands = [("weight", held.index(key)) if key in held else ("input", read.index(key)) for key in keys]
        stand_in = _stand_in(result)
        weights = [variables[key] for key in held]
        updates = [held.index(seed) for seed in seeds]
        layer = Glue(fragment, operands, weights, stand_in.shape, updates)
        inputs = [self._tensor(key.deref()) for key in read]
        # Every call in a graph needs an input, so glue that reads none gets the block's first.
        return self._call(layer, inputs or self._inputs[:1], stand_in)


def _stand_in(traced: Any) -> Tensor:
    if traced.shape.rank is None:
        raise Untraceable("it makes a tensor whose rank TensorFlow does not know")
    return Tensor(tuple(traced.shape), traced.dtype.name)
