"""Replace the markers of `conversion` with int8 initializers and Q/DQ pairs."""

import hashlib
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Job
from qat_plugin.exporting.onnx.conversion import Marked
from qat_plugin.exporting.onnx.editor import KEEP_GRID, RESHAPES, WEIGHTED_OPS, Editor, attribute
from qat_plugin.exporting.onnx.integer import IntegerLayout
from qat_plugin.frontend.graph import Node
from qat_plugin.layers.lookup import integer_nodes

# The first with float16 scales.
_FLOAT16_OPSET = 19


@dataclass(frozen=True)
class Lowered:
    model: onnx.ModelProto
    # The names of the ONNX nodes that do each weighted call's arithmetic.
    weighted: dict[Node, list[str]]
    # The name of the tensor that holds each quantizer's codes.
    codes: dict[str, str]


def lower(job: Job, marked: Marked) -> Lowered:
    model = onnx.shape_inference.infer_shapes(marked.model, data_prop=True)
    graph = model.graph
    builder = _Builder(Editor(graph), np.float16 if job.float16 else np.float32, job.target.quantizes_results)
    layout = IntegerLayout(builder.editor) if job.target.quantizes_results else None
    codes = builder.replace_markers(marked.quantizers, layout)
    placeholders = [value.name for value in graph.input[len(job.inputs) :]]
    # By their results, as the float16 graph has nodes of its own.
    integer = {node.outputs[0] for node in integer_nodes(job.graph)}
    weighted = {
        node: builder.replace_kernel(node, name, reads_codes=node.outputs[0] in integer)
        for node, name in zip(marked.kernels, placeholders, strict=True)
    }
    if layout:
        layout.finish({name: kernel for node, kernel in marked.biases.items() for name in weighted[node]})
    del graph.input[len(job.inputs) :]
    names = [spec.name for spec in job.inputs] + job.output_names
    builder.editor.finish({value.name: name for value, name in zip((*graph.input, *graph.output), names, strict=True)})
    for value, spec in zip(graph.input, job.inputs, strict=True):
        for axis, size in enumerate(value.type.tensor_type.shape.dim):
            if spec.shape[axis] is None:
                size.dim_param = f"{spec.name}_{axis}" if axis else "batch"

    model.producer_name, model.producer_version = "qat_plugin", ""
    if job.float16:
        model.opset_import[0].version, model.ir_version = _FLOAT16_OPSET, max(model.ir_version, 9)
    return Lowered(model, weighted, codes)


class _Builder:
    def __init__(self, editor: Editor, dtype: type, own_names: bool) -> None:
        self.editor, self.dtype, self.own_names = editor, dtype, own_names
        # The names of constants by their content, so that the calls of a shared layer store them once.
        self.stored: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def replace_markers(self, quantizers: dict[float, Node], layout: IntegerLayout | None) -> dict[str, str]:
        editor, codes = self.editor, {}
        for marker in editor.nodes:
            if marker.op_type != "LeakyRelu" or (node := quantizers.get(attribute(marker, "alpha"))) is None:
                continue
            if layout:
                codes[node.name] = layout.replace_marker(marker, node.op)
                continue
            value, grid, step = marker.input[0], node.op.grid, self._storable(np.asarray(node.op.step()), node)
            if grid.bits < 8:
                bounds = [editor.constant(np.asarray(step * end, self.dtype)) for end in (grid.low, grid.high)]
                value = editor.insert(marker, "Clip", [value, *bounds])
            parameters = [editor.constant(step), editor.constant(np.zeros((), np.int8))]
            codes[node.name] = editor.insert(marker, "QuantizeLinear", [value, *parameters])
            inputs = [codes[node.name], *parameters]
            marker.CopyFrom(helper.make_node("DequantizeLinear", inputs, marker.output, editor.name("Dequantize")))
        return codes

    def replace_kernel(self, node: Node, placeholder: str, *, reads_codes: bool) -> list[str]:
        """Do to the codes what the graph does to the kernel's layout, and feed them straight to the op."""
        codes, steps = node.op.codes_and_steps()
        names = []
        pending = [(placeholder, codes, np.broadcast_to(steps, codes.shape))]
        while pending:
            value, codes, steps = pending.pop()
            for reader, index in self.editor.readers[value]:
                shape = self.editor.shapes.get(reader.output[0], [0])
                if reader.op_type == "Transpose":
                    order = attribute(reader, "perm")
                    pending.append((reader.output[0], codes.transpose(order), steps.transpose(order)))
                elif reader.op_type in RESHAPES and all(shape):
                    pending.append((reader.output[0], codes.reshape(shape), steps.reshape(shape)))
                elif reader.op_type in WEIGHTED_OPS and index == 1:
                    reader.input[1] = self._dequantized(reader, node, codes, steps)
                    self._absorb_padding(reader)
                    if reads_codes:
                        self._requantize_input(reader)
                    reader.name = f"{self.editor.name('weighted')}/{node.name}"
                    names.append(reader.name)
                else:
                    raise _no_integer_form(node, f"its kernel passes through {reader.op_type}")
        return names

    def _dequantized(self, reader: NodeProto, node: Node, codes: np.ndarray, steps: np.ndarray) -> str:
        axis = _output_axis(reader, codes.ndim)
        along_axis = steps[tuple(slice(None) if i == axis else slice(1) for i in range(codes.ndim))]
        if not (along_axis == steps).all():
            raise _no_integer_form(node, f"its channel axis is not the output axis of its {reader.op_type}")
        per_axis = node.op.per_channel and along_axis.size > 1
        stored = self._storable(along_axis, node)
        if self.dtype is np.float16:
            # Below 6e-5 a float16 step is coarse, so such a channel's codes are rounded to it afresh.
            codes = np.clip(np.round(codes * (along_axis / stored)), node.op.grid.low, node.op.grid.high)
        scale = stored.ravel() if per_axis else np.asarray(stored.flat[0])
        zero_point = self.editor.constant(np.zeros(scale.shape, np.int8))
        inputs = [self._shared(reader, codes.astype(np.int8)), self._shared(reader, scale), zero_point]
        return self.editor.insert(reader, "DequantizeLinear", inputs, axis=axis if per_axis else None)

    def _shared(self, reader: NodeProto, array: np.ndarray) -> str:
        key = array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self.stored:
            self.stored[key] = self.editor.constant(array)
        elif self.own_names and array.dtype == np.int8:
            # With its precise kernels, ONNX Runtime fails on codes that two ops read. It folds this chain of copies.
            shape = self.editor.constant(np.array(array.shape, np.int64))
            self.stored[key] = self.editor.insert(self.editor.nodes[0], "Reshape", [self.stored[key], shape])
        return self.stored[key]

    def _absorb_padding(self, conv: NodeProto) -> None:
        pad = self.editor.source(conv)
        if conv.op_type != "Conv" or pad is None or pad.op_type != "Pad" or len(pad.input) != 2:
            return
        plain = attribute(pad, "mode", "constant") == "constant" and attribute(conv, "auto_pad", "NOTSET") == "NOTSET"
        if plain and pad.input[1] in self.editor.initializers:
            widths = numpy_helper.to_array(self.editor.initializers[pad.input[1]]).reshape(2, -1)
            if not widths[:, :2].any() and widths.min() >= 0:
                total = (widths[:, 2:].ravel() + attribute(conv, "pads", 0)).tolist()
                others = [found for found in conv.attribute if found.name != "pads"]
                del conv.attribute[:]
                conv.attribute.extend([*others, helper.make_attribute("pads", total)])
                conv.input[0] = pad.input[0]

    def _requantize_input(self, reader: NodeProto) -> None:
        """Runtimes look for a DQ right at the op. Rounding again on the same grid changes no value."""
        source = direct = self.editor.source(reader)
        while source is not None and source.op_type in KEEP_GRID:
            source = self.editor.source(source)
        if source is not direct and source is not None and source.op_type == "DequantizeLinear":
            codes = self.editor.insert(reader, "QuantizeLinear", [reader.input[0], *source.input[1:]])
            reader.input[0] = self.editor.insert(reader, "DequantizeLinear", [codes, *source.input[1:]])

    def _storable(self, steps: np.ndarray, node: Node) -> np.ndarray:
        limits = np.finfo(self.dtype)
        if steps.max() * node.op.grid.high > limits.max:
            raise QATError(f"The range of {node.name!r} is too large for float16. Export without float16=True.")
        return np.asarray(np.maximum(steps, limits.smallest_subnormal), self.dtype)


def _output_axis(op: NodeProto, rank: int) -> int:
    if op.op_type == "Gemm":
        return 1 - attribute(op, "transB", 0)
    if op.op_type == "Einsum":
        given, own, _ = attribute(op, "equation").replace("->", ",").split(",")
        return next((i for i, axis in enumerate(own) if axis not in given), rank - 1)
    return {"Conv": 0, "ConvTranspose": 1, "MatMul": rank - 1}[op.op_type]


def _no_integer_form(node: Node, reason: str) -> QATError:
    return QATError(
        f"Layer {node.name!r} has no integer form in ONNX, because {reason}. Check its register_layer call, "
        f"or keep it in float with Rule({node.name!r}, skip=True)."
    )
