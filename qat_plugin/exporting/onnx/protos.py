"""Read, order and rename the nodes of an ONNX graph."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import NodeProto, helper

WEIGHTED_OPS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum"}
RESHAPES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast"}
_MOVES = {"Transpose", "Pad", "Slice", "Gather", "Tile", "SpaceToDepth", "MaxPool", "GlobalMaxPool", "ReduceMax"}


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    value = next((helper.get_attribute_value(found) for found in node.attribute if found.name == name), default)
    return value.decode() if isinstance(value, bytes) else value


def walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those in the bodies of their loops and branches, which may read the tensors around them."""
    for node in nodes:
        yield node
        for found in node.attribute:
            yield from walk(found.g.node)


def dequantizer_above(producers: Mapping[str, NodeProto], name: str) -> NodeProto | None:
    """The DQ whose values the tensor holds, if they were only moved since."""
    while (node := producers.get(name)) and node.op_type != "DequantizeLinear":
        is_nearest = node.op_type == "Resize" and attribute(node, "mode", "nearest") == "nearest"
        if not (is_nearest or node.op_type in RESHAPES | _MOVES):
            return None
        name = node.input[0]
    return node


def in_order(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    """The nodes that the outputs need, sorted topologically and otherwise in their given order."""
    index_of = {name: index for index, node in enumerate(nodes) for name in node.output if name}

    def sources(index: int) -> set[int]:
        return {index_of[name] for inner in walk([nodes[index]]) for name in inner.input if name in index_of}

    done: dict[int, None] = {}
    pending = sorted({index_of[name] for name in outputs if name in index_of}, reverse=True)
    while pending:
        if missing := {index for index in sources(pending[-1]) if index not in done}:
            pending += sorted(missing, reverse=True)
        else:
            done[pending.pop()] = None
    return [nodes[index] for index in done]


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for node in walk(graph.node):
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
