"""Lay out Q/DQ pairs so that ONNX Runtime fuses every op between them into an integer kernel."""

import math

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from qat_plugin.exporting.integer_kernel import IntegerKernel
from qat_plugin.exporting.onnx.editor import KEEP_GRID, WEIGHTED_OPS, Editor, attribute, captures
from qat_plugin.layers.activation import Quantizer

# Of its input's step to its result's. Beyond these, the runtime's integer mean may refuse to run.
_MEAN_RATIOS = 2.0**-12, 2.0**8


def _keeps_grid(node: NodeProto) -> bool:
    """Some ops do so only in their plainest use."""
    if node.op_type == "Resize":
        return attribute(node, "mode", "nearest") == "nearest"
    return node.op_type in KEEP_GRID and node.op_type != "Cast" and (node.op_type != "Pad" or len(node.input) == 2)


class IntegerLayout:
    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self._read_elsewhere = {value.name for value in editor.graph.output} | editor.captured
        self._steps: dict[str, float] = {}

    def replace_marker(self, marker: NodeProto, quantizer: Quantizer) -> str:
        """Turn the marker into a DQ of uint8 codes, and give the name of those."""
        step, zero_point = float(quantizer.step()), int(quantizer.zero_point())
        codes = self._codes(marker, marker.input[0], step, zero_point, quantizer.grid.high)
        inputs = [codes, *self._grid(step, zero_point)]
        marker.CopyFrom(helper.make_node("DequantizeLinear", inputs, marker.output, self.editor.name("Dequantize")))
        return codes

    def _grid(self, step: float, zero_point: int) -> list[str]:
        names = [self.editor.constant(np.asarray(*pair)) for pair in ((step, np.float32), (zero_point, np.uint8))]
        self._steps[names[0]] = step
        return names

    def _codes(self, before: NodeProto, value: str, step: float, zero_point: int, top: int = 255) -> str:
        """Q goes right behind the op that does the arithmetic, and clipping is done on the codes, if at all."""
        editor, ends = self.editor, np.array([0, top])
        while source := self._private_source(value):
            if bounds := self._bounds(source):
                ends = np.clip(np.round(np.divide(bounds, step)) + zero_point, *ends)
            elif factor := self._factor_of_gate(source):
                step /= factor
            else:
                break
            value = source.input[0]
        # Without a Clip, the runtime would merge two Q/DQ pairs in a row into one on a grid of its own choice.
        needs_clip = ends.tolist() != [0, 255] or self._dequantizer_above(value)
        # The table of an embedding is not rounded as a whole.
        is_table = source and source.op_type == "Gather" and source.input[0] in editor.initializers
        if source and (source.op_type == "Concat" or (_keeps_grid(source) and not is_table)):
            for index, part in enumerate(source.input if source.op_type == "Concat" else source.input[:1]):
                if not self._dequantizer_above(part):
                    inputs = [self._codes(source, part, step, zero_point), *self._grid(step, zero_point)]
                    source.input[index] = editor.insert(source, "DequantizeLinear", inputs)
        elif source and (number := self._scalar_operand(source)) and self._dequantizer_above(source.input[0]):
            inputs = [editor.constant(np.asarray(1 + np.sign(number), np.uint8)), *self._grid(abs(number), 1)]
            source.input[1] = editor.insert(source, "DequantizeLinear", inputs)
        elif source and source.op_type == "GlobalAveragePool" and not self._is_in_reach(source.input[0], step):
            source.input[0] = self._in_float(source, source.input[0])
        codes = editor.insert(before, "QuantizeLinear", [value, *self._grid(step, zero_point)])
        if not needs_clip:
            return codes
        return editor.insert(before, "Clip", [codes, *(editor.constant(np.asarray(end, np.uint8)) for end in ends)])

    def _is_in_reach(self, value: str, step: float) -> bool:
        above = self._dequantizer_above(value)
        return above is None or _MEAN_RATIOS[0] < self._steps.get(above.input[1], step) / step < _MEAN_RATIOS[1]

    def _factor_of_gate(self, node: NodeProto) -> float | None:
        """The last op of a hard sigmoid can go into the step, which leaves one integer Add."""
        factor = self._scalar_operand(node) if node.op_type == "Mul" else None
        clip = self._private_source(node.input[0]) if factor and factor > 0 else None
        add = self._private_source(clip.input[0]) if clip and self._bounds(clip) else None
        return factor if add and add.op_type == "Add" else None

    def _scalar_operand(self, node: NodeProto) -> float | None:
        constant = self.editor.initializers.get(node.input[1]) if node.op_type in ("Add", "Mul") else None
        return numpy_helper.to_array(constant).item() if constant and math.prod(constant.dims) == 1 else None

    def _private_source(self, value: str) -> NodeProto | None:
        readers = sum(op.op_type != "Shape" for op, _ in self.editor.readers[value])
        return None if readers > 1 or value in self._read_elsewhere else self.editor.producer.get(value)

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
        editor = self.editor
        for node in editor.nodes:
            self._keep_codes_through_moves(node)
            if node.name in biases:
                self._add_bias(node, biases[node.name])
            # The runtime would quantize a float kernel. Its integer softmax is a step off, and no faster.
            elif node.op_type == "Softmax" or (node.op_type in WEIGHTED_OPS and node.input[1] in editor.initializers):
                node.input[0] = self._in_float(node, node.input[0])
            # It aborts when it moves a DQ up to a loop that reads the tensor by name.
            for inner, index in captures(node):
                inner.input[index] = self._in_float(node, inner.input[index])

    def _in_float(self, before: NodeProto, value: str) -> str:
        """`value`, behind an op that changes nothing but hides a DQ from the runtime's fusions."""
        if not self._dequantizer_above(value):
            return value
        return self.editor.insert(before, "Min", [value, self.editor.constant(np.asarray(np.finfo(np.float32).max))])

    def _add_bias(self, op: NodeProto, kernel: IntegerKernel) -> None:
        steps = kernel.bias_steps if np.ptp(kernel.bias_steps) else np.asarray(kernel.bias_steps[0])
        constants = [self.editor.constant(array) for array in (kernel.bias, steps, np.zeros(steps.shape, np.int32))]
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
