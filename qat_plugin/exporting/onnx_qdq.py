"""Replace the markers of `onnx_conversion` with int8 initializers and Q/DQ pairs."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Job
from qat_plugin.exporting.onnx_conversion import Marked
from qat_plugin.graph.ir import Node

WEIGHTED_OPS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum"}
_RESHAPES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast"}
_KEEP_GRID = {
    *_RESHAPES,
    "Transpose",
    "Pad",
    "MaxPool",
    "GlobalMaxPool",
    "ReduceMax",
    "Slice",
    "Resize",
    "Tile",
}
# The first with float16 scales.
_FLOAT16_OPSET = 19


@dataclass
class Lowered:
    model: onnx.ModelProto
    # The name of the ONNX node that does each weighted call's arithmetic.
    weighted: dict[Node, list[str]] = field(default_factory=dict)
    # The name of the tensor that holds each quantizer's codes.
    codes: dict[str, str] = field(default_factory=dict)


def lower(job: Job, marked: Marked) -> Lowered:
    model = ir.from_proto(onnx.shape_inference.infer_shapes(marked.model, data_prop=True))
    builder = _Builder(model.graph, np.float16 if job.float16 else np.float32)
    codes = builder.replace_markers(marked.quantizers)
    placeholders = list(model.graph.inputs[len(job.inputs) :])
    del model.graph.inputs[len(job.inputs) :]
    weighted = {
        node: builder.replace_kernel(node, value) for node, value in zip(marked.kernels, placeholders, strict=True)
    }
    passes.RemoveUnusedNodesPass()(model)
    _name_interface(model.graph, job)
    model.producer_name, model.producer_version = "qat_plugin", None
    model.opset_imports.pop("ai.onnx.ml", None)
    if job.float16:
        model.opset_imports[""], model.ir_version = _FLOAT16_OPSET, max(model.ir_version, 9)
    return Lowered(ir.to_proto(model), weighted, {name: str(value.name) for name, value in codes.items()})


def _name_interface(graph: ir.Graph, job: Job) -> None:
    names = [spec.name for spec in job.inputs] + job.output_names
    for value in (*graph.initializers.values(), *(value for node in graph for value in node.outputs)):
        if value.name in names:
            value.name = f"{value.name}:inner"
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name
    for value, spec in zip(graph.inputs, job.inputs, strict=True):
        free = ["batch", *(f"{spec.name}_{axis}" for axis in range(1, len(spec.shape)))]
        value.shape = ir.Shape([size or name for size, name in zip(spec.shape, free, strict=True)])


class _Builder:
    def __init__(self, graph: ir.Graph, dtype: type) -> None:
        self.graph, self.dtype = graph, dtype
        self.count = 0
        self.stored: dict[tuple[int, tuple[int, ...]], tuple[np.ndarray, list[ir.Value]]] = {}

    def replace_markers(self, quantizers: dict[float, Node]) -> dict[str, ir.Value]:
        codes = {}
        for marker in list(self.graph):
            slope = marker.attributes.get_float("alpha") if marker.op_type == "LeakyRelu" else None
            if slope not in quantizers:
                continue
            node, value = quantizers[slope], marker.inputs[0]
            grid, step = node.op.grid, self._storable(np.asarray(node.op.step()), node)
            if grid.bits < 8:
                bounds = [self._constant(np.asarray(step * end, self.dtype)) for end in (grid.low, grid.high)]
                value = self._insert(marker, "Clip", [value, *bounds])
            parameters = [self._constant(step), self._constant(np.zeros((), np.int8))]
            codes[node.name] = self._insert(marker, "QuantizeLinear", [value, *parameters])
            restored = self._insert(marker, "DequantizeLinear", [codes[node.name], *parameters])
            # The marker's output may be one of the graph's, so the marker stays, emptied, where it is.
            if marker.outputs[0].is_graph_output():
                marker.op_type = "Identity"
                marker.attributes.clear()
                marker.replace_input_with(0, restored)
            for reader, index in list(marker.outputs[0].uses()):
                reader.replace_input_with(index, restored)
        return codes

    def replace_kernel(self, node: Node, placeholder: ir.Value) -> list[str]:
        """Do to the codes what the graph does to the kernel's layout, and feed them straight to the op."""
        codes, steps = node.op.codes_and_steps()
        names = []
        pending = [(placeholder, codes, np.broadcast_to(steps, codes.shape))]
        while pending:
            value, codes, steps = pending.pop()
            for reader, index in list(value.uses()):
                output = reader.outputs[0]
                if reader.op_type == "Transpose":
                    order = reader.attributes.get_ints("perm")
                    pending.append((output, codes.transpose(order), steps.transpose(order)))
                elif reader.op_type in _RESHAPES and output.shape is not None and output.shape.is_static():
                    shape = output.shape.numpy()
                    pending.append((output, codes.reshape(shape), steps.reshape(shape)))
                elif reader.op_type in WEIGHTED_OPS and index == 1:
                    reader.replace_input_with(index, self._dequantized(reader, node, codes, steps))
                    _absorb_padding(reader)
                    self._requantize_input(reader)
                    reader.name = f"{self._name('weighted')}/{node.name}"
                    names.append(reader.name)
                else:
                    raise _no_integer_form(node, f"its kernel passes through {reader.op_type}")
        return names

    def _dequantized(self, reader: ir.Node, node: Node, codes: np.ndarray, steps: np.ndarray) -> ir.Value:
        axis = _output_axis(reader, codes.ndim)
        scale = steps[tuple(slice(None) if i == axis else slice(1) for i in range(codes.ndim))]
        if not (scale == steps).all():
            raise _no_integer_form(node, f"its channel axis is not the output axis of its {reader.op_type}")
        scale = scale.ravel() if node.op.per_channel and scale.size > 1 else scale.ravel()[0]
        key = id(node.op), codes.shape
        if key not in self.stored or not np.array_equal(self.stored[key][0], codes):
            stored = self._storable(np.asarray(scale), node)
            kept = codes
            if self.dtype is np.float16:
                # Below 6e-5 a float16 step is coarse, so such a channel's codes are rounded to it afresh.
                ratio = steps / stored.astype(np.float32).reshape([-1 if i == axis else 1 for i in range(codes.ndim)])
                kept = np.clip(np.round(codes * ratio), node.op.grid.low, node.op.grid.high).astype(np.int8)
            arrays = np.ascontiguousarray(kept), stored, np.zeros(stored.shape, np.int8)
            self.stored[key] = codes, [self._constant(array) for array in arrays]
        attributes = {"axis": axis} if np.ndim(scale) else {}
        return self._insert(reader, "DequantizeLinear", self.stored[key][1], attributes)

    def _requantize_input(self, reader: ir.Node) -> None:
        """Runtimes look for a DQ right at the op. Rounding again on the same grid changes no value."""
        source = direct = _source(reader)
        while source is not None and source.op_type in _KEEP_GRID:
            source = _source(source)
        if source is not direct and source is not None and source.op_type == "DequantizeLinear":
            codes = self._insert(reader, "QuantizeLinear", [reader.inputs[0], *source.inputs[1:]])
            reader.replace_input_with(0, self._insert(reader, "DequantizeLinear", [codes, *source.inputs[1:]]))

    def _storable(self, steps: np.ndarray, node: Node) -> np.ndarray:
        limits = np.finfo(self.dtype)
        if steps.max() * node.op.grid.high > limits.max:
            raise QATError(f"The range of {node.name!r} is too large for float16. Export without float16=True.")
        return np.asarray(np.maximum(steps, limits.smallest_subnormal), self.dtype)

    def _constant(self, array: np.ndarray) -> ir.Value:
        name = self._name("constant")
        tensor = ir.tensor(array, name=name)
        value = ir.Value(name=name, shape=ir.Shape(array.shape), type=ir.TensorType(tensor.dtype), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def _insert(self, before: ir.Node, op_type: str, inputs: list[Any], attributes: Any = None) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, name=self._name(op_type))
        node.outputs[0].name = f"{node.name}:0"
        self.graph.insert_before(before, node)
        return node.outputs[0]

    def _name(self, kind: str) -> str:
        self.count += 1
        return f"qat/{kind}_{self.count}"


def _source(node: ir.Node) -> ir.Node | None:
    return node.inputs[0].producer() if node.inputs[0] is not None else None


def _absorb_padding(conv: ir.Node) -> None:
    pad = _source(conv)
    if conv.op_type != "Conv" or pad is None or pad.op_type != "Pad" or len(pad.inputs) != 2:
        return
    plain = pad.attributes.get_string("mode", "constant") == "constant"
    explicit = conv.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    if plain and explicit and pad.inputs[1] is not None and (constant := pad.inputs[1].const_value) is not None:
        widths = constant.numpy().reshape(2, -1)
        if not widths[:, :2].any() and widths.min() >= 0:
            total = widths[:, 2:].ravel() + np.asarray(conv.attributes.get_ints("pads", 0))
            conv.attributes["pads"] = ir.AttrInt64s("pads", total.tolist())
            conv.replace_input_with(0, pad.inputs[0])


def _output_axis(op: ir.Node, rank: int) -> int:
    if op.op_type == "Gemm":
        return 1 - op.attributes.get_int("transB", 0)
    if op.op_type == "Einsum":
        given, own, _ = op.attributes.get_string("equation").replace("->", ",").split(",")
        return next((i for i, axis in enumerate(own) if axis not in given), rank - 1)
    return {"Conv": 0, "ConvTranspose": 1, "MatMul": rank - 1}[op.op_type]


def _no_integer_form(node: Node, reason: str) -> QATError:
    return QATError(
        f"Layer {node.name!r} has no integer form in ONNX, because {reason}. Check its register_layer call, "
        f"or keep it in float with Rule({node.name!r}, skip=True)."
    )
