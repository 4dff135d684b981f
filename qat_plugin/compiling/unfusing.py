"""Calls that an integer runtime does in several ops: split so that quantizers fit between, and joined again."""

import functools
from dataclasses import replace
from typing import Any

import keras
from keras import activations, layers

from qat_plugin.frontend.copying import Copier
from qat_plugin.frontend.graph import Graph, Node, Part, Tensor, fresh_name, like, mask_of
from qat_plugin.frontend.importing import op_of
from qat_plugin.frontend.parts import stock_class
from qat_plugin.frontend.rows.arithmetic import activation_name
from qat_plugin.frontend.spelling import spell_out, with_calls_put_back
from qat_plugin.frontend.spellings import is_attention
from qat_plugin.frontend.steps import Step
from qat_plugin.frontend.unknown_calls import OnlyInTraining, with_unknown_calls_opened
from qat_plugin.ir.ops import Pointwise, Weighted
from qat_plugin.planning.settings import Settings
from qat_plugin.planning.support import Target

# Each of these is its input times a gate. Both runtimes have fast and exact integer kernels for the two parts.
_GATES = {"silu": "sigmoid", "hard_silu": "hard_sigmoid"}
_GATED = {"sigmoid": "silu", "hard_sigmoid": "hard_silu"}


def unfuse(graph: Graph, settings: Settings, target: Target) -> Graph:
    """Take activations out of their layers, split swish into a gate and a product, and merge tensors two at a time.

    For an integer-only target, unknown calls, normalizations, attention and the like are split into single ops too.
    TensorRT needs only attention split, for the quantizers inside it.
    """

    def has_codes(node: Node) -> bool:
        scheme = settings.scheme_for(node)
        return bool(scheme and scheme.activation_bits)

    if not any(map(has_codes, graph.nodes)):
        return graph
    if not target.quantizes_results:
        return spell_out(graph, lambda node: is_attention(node) and has_codes(node))
    graph = with_unknown_calls_opened(graph, has_codes) if target.integer_only else graph
    splitter = _Splitter(graph.names())
    graph = graph.with_nodes(
        [part for node in graph.nodes for part in (splitter.parts(node) if settings.scheme_for(node) else [node])]
    )
    return spell_out(graph, has_codes) if target.integer_only else graph


class _Splitter:
    def __init__(self, taken: set[str]) -> None:
        self._taken = taken
        # All calls of a layer share its parts.
        self._copier = Copier(share_weights=True)
        self._made: dict[tuple[str, str], keras.Layer] = {}

    def parts(self, node: Node) -> list[Node]:
        op, described, x = node.op, op_of(node), node.inputs[0]
        if isinstance(described, Weighted) and described.activation is not None:
            first = replace(node, op=self._copier(op), outputs=[like(node.outputs[0])])
            first.op.activation, first.op.activity_regularizer = activations.linear, None
            last = self._call(node, "activation", layers.Activation, first.outputs[0], activation=op.activation)
            return [first, *self.parts(_ending(last, node))]
        if isinstance(described, Pointwise) and described.function in _GATES:
            gate = self._call(node, "gate", layers.Activation, x, activation=_GATES[described.function])
            # Keras's layer would put zeros where there is a mask.
            product = layers.Multiply if mask_of(x) is None else functools.partial(Step, "multiply", {}, ends=True)
            return [gate, _ending(self._call(node, "", product, [x, gate.outputs[0]]), node)]
        if type(op) in (layers.Add, layers.Multiply) and len(node.inputs) > 2:
            calls: list[Node] = []
            for index, tensor in enumerate(node.inputs[1:], 2):
                suffix = f"partial_{index}" if index < len(node.inputs) else ""
                calls.append(self._call(node, suffix, type(op), [calls[-1].outputs[0] if calls else x, tensor]))
            return [*calls[:-1], _ending(calls[-1], node)]
        return [node]

    def _call(self, whole: Node, suffix: str, cls: Any, inputs: Tensor | list[Tensor], **options: Any) -> Node:
        """Without a `suffix`, the call takes the place of the whole."""
        if (whole.name, suffix) not in self._made:
            name = fresh_name(f"{whole.name}.{suffix}", self._taken) if suffix else whole.name
            policy = getattr(whole.op, "dtype_policy", whole.outputs[0].dtype)
            self._made[whole.name, suffix] = cls(name=name, dtype=policy, **options)
        op = self._made[whole.name, suffix]
        part = Part(whole.name, suffix.partition("_")[0]) if suffix else whole.part
        shapes = keras.tree.map_structure(lambda tensor: tensor.shape, inputs)
        shape = op.compute_output_shape(shapes) if suffix else whole.outputs[0].shape
        result = like(Tensor(shape, whole.outputs[0].dtype), mask_of(whole.outputs[0]) is not None)
        return Node(op.name, op, (inputs,), {}, [result], parents=(*whole.parents, whole), part=part)


def _ending(part: Node, whole: Node) -> Node:
    part.op.activity_regularizer = getattr(whole.op, "activity_regularizer", None)
    return replace(part, outputs=whole.outputs)


def fuse(graph: Graph) -> Graph:
    """Undo `unfuse` in a graph without quantizers and wrappers, but for the unknown calls that it opened."""
    graph = graph.with_ops(lambda node: node.op.layer if isinstance(node.op, OnlyInTraining) else node.op)
    graph, copier = with_calls_put_back(graph), Copier(share_weights=True)
    made: dict[str, keras.Layer] = {}
    # By the tensor that each computes.
    nodes: dict[Tensor, Node] = {}

    def part(tensor: Tensor, role: str, cls: type) -> Node | None:
        found = nodes.get(tensor)
        fits = found and found.whole_if(role) is not None and stock_class(found.op) is cls
        return found if fits and graph.sole_consumer(tensor) else None

    for node in graph.nodes:
        name, op, cls, first, last = node.name, node.op, stock_class(node.op), node.inputs[0], node.inputs[-1]
        gate = (
            part(last, "gate", layers.Activation) if cls in (layers.Multiply, Step) and len(node.inputs) == 2 else None
        )
        if gate and gate.inputs[0] is first and activation_name(gate.op) in _GATED:
            whole = layers.Activation(_GATED[activation_name(gate.op)], name=name, dtype=op.dtype_policy)
            node = _ending(replace(node, op=made.setdefault(name, whole), args=(first,)), node)
        elif cls in (layers.Add, layers.Multiply) and (earlier := part(first, "partial", cls)):
            whole, operands = cls(name=name, dtype=op.dtype_policy), [*earlier.inputs, *node.inputs[1:]]
            node = _ending(replace(node, op=made.setdefault(name, whole), args=(operands,)), node)
        readers = [reader for reader in graph.consumers[first] if reader.whole_if("gate") != name]
        source = nodes.get(first) if len(readers) == 1 and first not in set(graph.outputs) else None
        is_split = node.whole_if("activation") is not None and stock_class(node.op) is layers.Activation
        if source and is_split and getattr(source.op, "activation", None) is activations.linear:
            whole = copier(source.op)
            whole.activation = node.op.activation
            node = _ending(replace(source, op=whole), node)
        nodes[node.outputs[0]] = node
    return graph.with_nodes(list(nodes.values()))
