"""Insert nodes into an ONNX graph, and tidy it afterwards."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

WEIGHTED_OPS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum"}
RESHAPES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast"}
_MOVES = {"Transpose", "Pad", "Slice", "Gather", "Tile", "SpaceToDepth"}
KEEP_GRID = {*RESHAPES, *_MOVES, "MaxPool", "GlobalMaxPool", "ReduceMax", "Resize"}


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    value = next((helper.get_attribute_value(found) for found in node.attribute if found.name == name), default)
    return value.decode() if isinstance(value, bytes) else value


def _walk(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those in the bodies of their loops and branches."""
    for node in nodes:
        yield node
        for found in node.attribute:
            yield from _walk(found.g.node)


def captures(node: onnx.NodeProto) -> Iterator[tuple[onnx.NodeProto, int]]:
    """The inputs of the nodes in its bodies, which may read the tensors around it by name."""
    return ((inner, index) for inner in list(_walk([node]))[1:] for index in range(len(inner.input)))


class Editor:
    """`readers`, `captured` and `shapes` describe the graph as it came; `producer` follows the edits."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.nodes = list(graph.node)
        self.producer = {name: node for node in self.nodes for name in node.output}
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in self.nodes:
            for index, name in enumerate(node.input):
                self.readers[name].append((node, index))
        self.captured = {inner.input[index] for node in self.nodes for inner, index in captures(node)}
        self.shapes = {v.name: [size.dim_value for size in v.type.tensor_type.shape.dim] for v in graph.value_info}
        self._inserted: dict[int, list[onnx.NodeProto]] = defaultdict(list)
        self._count = 0

    def name(self, kind: str) -> str:
        self._count += 1
        return f"qat/{kind}_{self._count}"

    def source(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        return self.producer.get(node.input[0])

    def constant(self, array: np.ndarray) -> str:
        name = self.name("constant")
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def insert(self, before: onnx.NodeProto, op_type: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = self.name(op_type)
        self.producer[f"{name}:0"] = node = helper.make_node(op_type, inputs, [f"{name}:0"], name, **attributes)
        self._inserted[id(before)].append(node)
        return node.output[0]

    def finish(self, renamed: dict[str, str]) -> None:
        """Put the new nodes in place, drop what no output needs, and rename tensors."""
        needed = {value.name for value in self.graph.output}
        kept = []
        for node in reversed([part for old in self.nodes for part in (*self._inserted[id(old)], old)]):
            if needed.intersection(node.output):
                needed.update(name for inner in _walk([node]) for name in inner.input)
                kept.append(node)
        del self.graph.node[:]
        self.graph.node.extend(reversed(kept))
        for index in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[index].name not in needed:
                del self.graph.initializer[index]
        del self.graph.value_info[:]
        for node in _walk(self.graph.node):
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        for value in (*self.graph.input, *self.graph.output):
            value.name = renamed.get(value.name, value.name)
