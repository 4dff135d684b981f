"""Lay out Q/DQ pairs so that ONNX Runtime fuses every op between them into an integer kernel."""

import math

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from qat_plugin.exporting.integer_kernel import IntegerKernel
from qat_plugin.exporting.onnx_editor import KEEP_GRID, Editor, attribute
from qat_plugin.layers.activation import Quantizer


def _keeps_grid(node: NodeProto) -> bool:
    """Some ops do so only in their plainest use."""
    if node.op_type == "Resize":
        return attribute(node, "mode", "nearest") == "nearest"
    return node.op_type in KEEP_GRID and node.op_type != "Cast" and (node.op_type != "Pad" or len(node.input) == 2)


class IntegerLayout:
    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self._returned = {value.name for value in editor.graph.output}

    def replace_marker(self, marker: NodeProto, quantizer: Quantizer) -> str:
        """Turn the marker into a DQ of uint8 codes, and give the name of those."""
        arrays = np.asarray(quantizer.step(), np.float32), np.asarray(quantizer.zero_point(), np.uint8)
        grid = [self.editor.constant(array) for array in arrays]
        codes = self._codes(marker, marker.input[0], quantizer, grid, quantizer.grid.high)
        marker.CopyFrom(helper.make_node("DequantizeLinear", [codes, *grid], marker.output, self.editor.name("DQ")))
        return codes

    def _codes(self, before: NodeProto, value: str, quantizer: Quantizer, grid: list[str], top: int = 255) -> str:
        """Q goes right behind the op that does the arithmetic, and clipping is done on the codes, if at all."""
        editor, ends = self.editor, np.array([0, top])
        while (source := self._private_source(value)) and (bounds := self._bounds(source)):
            own = np.round(np.divide(bounds, quantizer.step())) + quantizer.zero_point()
            value, ends = source.input[0], np.clip(own, *ends)
        if source and (source.op_type == "Concat" or _keeps_grid(source)):
            for index, part in enumerate(source.input if source.op_type == "Concat" else source.input[:1]):
                if not self._dequantizer_above(part):
                    codes = self._codes(source, part, quantizer, grid)
                    source.input[index] = editor.insert(source, "DequantizeLinear", [codes, *grid])
        codes = editor.insert(before, "QuantizeLinear", [value, *grid])
        if ends.tolist() == [0, 255]:
            return codes
        return editor.insert(before, "Clip", [codes, *(editor.constant(np.asarray(end, np.uint8)) for end in ends)])

    def _private_source(self, value: str) -> NodeProto | None:
        shared = value in self._returned or sum(op.op_type != "Shape" for op, _ in self.editor.readers[value]) > 1
        return None if shared else self.editor.producer.get(value)

    def _bounds(self, node: NodeProto) -> list[float] | None:
        if node.op_type == "Relu":
            return [0.0, math.inf]
        constants = [self.editor.initializers.get(name) for name in node.input[1:]]
        if node.op_type != "Clip" or len(constants) != 2 or None in constants:
            return None
        return [numpy_helper.to_array(constant).item() for constant in constants if constant]

    def _dequantizer_above(self, value: str) -> NodeProto | None:
        source = self.editor.producer.get(value)
        while source is not None and _keeps_grid(source):
            source = self.editor.source(source)
        return source if source is not None and source.op_type == "DequantizeLinear" else None

    def finish(self, biases: dict[str, IntegerKernel]) -> None:
        """`biases` go by the names of their ops."""
        for node in self.editor.nodes:
            self._keep_codes_through_moves(node)
            if node.name in biases:
                self._add_bias(node, biases[node.name])

    def _add_bias(self, op: NodeProto, kernel: IntegerKernel) -> None:
        arrays = kernel.bias, kernel.bias_steps, np.zeros_like(kernel.bias)
        constants = [
            self.editor.constant(array if len(array) > 1 or i == 0 else array[0]) for i, array in enumerate(arrays)
        ]
        op.input[2:] = [self.editor.insert(op, "DequantizeLinear", constants, axis=0)]
        if op.op_type == "MatMul":
            op.op_type = "Gemm"

    def _keep_codes_through_moves(self, node: NodeProto) -> None:
        """A pool or a reshape between a DQ and a Q on the same grid runs on the codes."""
        editor = self.editor
        for index, value in enumerate(node.input if node.op_type != "Shape" else ()):
            if (above := self._dequantizer_above(value)) and above is not editor.producer[value]:
                codes = editor.insert(node, "QuantizeLinear", [value, *above.input[1:]])
                node.input[index] = editor.insert(node, "DequantizeLinear", [codes, *above.input[1:]])
