"""From a frozen graph to int8 ops. Each quantizer asks for the ops that compute its codes."""

import contextlib
import math
from collections.abc import Iterator

import keras
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from keras import ops

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Job
from qat_plugin.exporting.litert import kernels, layout, pointwise
from qat_plugin.exporting.litert.flatbuffer import Builder, Scale, Value
from qat_plugin.exporting.litert.layout import Unsupported
from qat_plugin.exporting.signature import Shape
from qat_plugin.exporting.worker import Worker
from qat_plugin.frontend.graph import Graph, Node, Tensor, substitute
from qat_plugin.frontend.inference import infer
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.batch_norm import ChannelAffine
from qat_plugin.layers.lookup import input_quantizer
from qat_plugin.layers.wrapper import unwrapped
from qat_plugin.numerics.padding import same_padding
from qat_plugin.planning.forms import Form, clamp_of, form_of, stock_name
from qat_plugin.planning.roles import Role, role_of

_UNBOUNDED = -math.inf, math.inf
_FUSED = {(0.0, math.inf): schema.ActivationFunctionType.RELU, (0.0, 6.0): schema.ActivationFunctionType.RELU6}
_BINARY = {"Add": "ADD", "Subtract": "SUB", "Multiply": "MUL"}
# Large enough that an offset does not blur the factor measured beside it.
_FAR = 2.0**30
# In steps: fixed-point arithmetic may pick either code beside the exact value.
_FIXED_POINT_ERROR = 1.0


class Lowering:
    def __init__(self, job: Job, graph: Graph, worker: Worker) -> None:
        self.graph, self.builder, self._worker = graph, Builder(), worker
        self.shapes = _shapes(job, graph)
        self.values: dict[Tensor, Value] = {}
        # Each quantizer's tensor, and how far the runtime's fixed-point arithmetic may take its codes, in steps.
        self.codes: dict[str, Value] = {}
        self.errors: dict[str, float] = {}
        self._error = 0.0
        self.packed: dict[str, bool] = {}
        self._int8_io, self._int8_weights = job.int8_io, job.int8_weights
        self._inputs = {} if job.int8_io else {t: self.builder.tensor(self.shapes[t], "float32") for t in graph.inputs}
        self.forms = {node: self._form(node) for node in graph.nodes if not isinstance(node.op, Quantizer)}
        for node in graph.nodes:
            with _blaming(node):
                if isinstance(node.op, Quantizer):
                    self._quantize(node)
                elif self.forms[node] is Form.MOVE and not self._merges_into_convolution(node):
                    x, result = self._read(node.inputs[0]), node.outputs[0]
                    self.values[result] = layout.on_same_grid(self.builder, node, x, self.shapes[result])
        if unused := [spec.name for spec, t in zip(job.inputs, graph.inputs, strict=True) if t not in self._inputs]:
            raise QATError(f"No layer reads the inputs {unused}, so they have no int8 grid. Leave out int8_io.")
        self.inputs = {spec.name: self._inputs[t] for spec, t in zip(job.inputs, graph.inputs, strict=True)}
        self.outputs = {name: self._output(t) for name, t in zip(job.output_names, graph.outputs, strict=True)}

    def _form(self, node: Node) -> Form:
        layer = unwrapped(node.op)
        with _blaming(node):
            if getattr(layer, "data_format", "") == "channels_first":
                raise Unsupported('LiteRT has only data_format="channels_last"')
            if isinstance(layer, ChannelAffine):
                return Form.AFFINE
            if role_of(layer) is Role.WEIGHTED and stock_name(layer) in kernels.OPS:
                if layer is node.op or not input_quantizer(self.graph, node):
                    raise Unsupported("its scheme or a rule leaves it in float")
                return Form.KERNEL
            if (form := form_of(node)) in (None, Form.KERNEL) or not stock_name(layer):
                raise Unsupported(f"there is no int8 op for this {type(layer).__name__}")
            return form

    def _read(self, tensor: Tensor) -> Value:
        if tensor not in self.values:
            raise Unsupported("a rule leaves it, or the layer before it, in float")
        return self.values[tensor]

    def _quantize(self, node: Node) -> None:
        scale, self._error = Scale(float(node.op.step()), node.op.zero_point()), 0.0
        # Fewer bits take the lowest codes, where int8 saturates by itself.
        value = pointwise.clip(self.builder, self._compute(node.inputs[0], scale), 0, node.op.grid.high)
        self.values[node.outputs[0]] = self.codes[node.name] = self.builder.name(value, node.name)
        self.errors[node.name] = self._error

    def _compute(self, tensor: Tensor, scale: Scale) -> Value:
        if tensor not in self.graph.producer:
            if not self._int8_io:
                return self.builder.op("QUANTIZE", [self._inputs[tensor]], self.shapes[tensor], scale)
            if tensor in self._inputs:
                raise Unsupported("the input is read at two bit widths; leave out int8_io")
            self._inputs[tensor] = self.builder.tensor(self.shapes[tensor], scale)
            return self._inputs[tensor]
        if tensor in self.values and self.values[tensor].scale == scale:
            return self.values[tensor]
        if (origin := self._origin(tensor)) in self.values:
            x = self.values[origin]
            probe = pointwise.values_of(x.scale).reshape(-1, *[1] * (len(x.shape) - 1))
            results = self._evaluate(tensor, origin, probe).ravel()
            return pointwise.apply(self._worker, self.builder, x, results, scale)
        node, bounds = self.graph.producer[tensor], _UNBOUNDED
        if self.forms[node] is Form.POINTWISE and clamp_of(node.op) and node.inputs[0] in self.graph.producer:
            node, bounds = self.graph.producer[node.inputs[0]], clamp_of(node.op) or bounds
        with _blaming(node):
            value = self._op(node, scale, _FUSED.get(bounds, 0))
        return value if bounds in _FUSED else pointwise.clip(self.builder, value, *scale.code(bounds))

    def _origin(self, tensor: Tensor) -> Tensor:
        """Where the chain of pointwise ops that computes `tensor` starts."""
        while (node := self.graph.producer.get(tensor)) and self.forms.get(node) is Form.POINTWISE:
            tensor = node.inputs[0]
        return tensor

    def _evaluate(self, tensor: Tensor, origin: Tensor, values: np.ndarray) -> np.ndarray:
        """What a chain of one-input calls makes of `values` in the place of `origin`."""
        if tensor is origin:
            return values
        node = self.graph.producer[tensor]
        x = ops.convert_to_tensor(self._evaluate(node.inputs[0], origin, values), "float32")
        return ops.convert_to_numpy(infer(node, *substitute((node.args, node.kwargs), {node.inputs[0]: x}))).astype(
            float
        )

    def _op(self, node: Node, scale: Scale, fused: int) -> Value:
        builder, form, shape = self.builder, self.forms[node], self.shapes[node.outputs[0]]
        if form is Form.CONCATENATE:
            parts = [self._compute(tensor, scale) for tensor in node.inputs]
            return builder.op("CONCATENATION", parts, shape, scale, axis=node.op.axis % len(shape))
        if form is Form.KERNEL:
            return self._kernel(node, shape, scale, fused)
        x, *others = map(self._read, node.inputs)
        if form is Form.BINARY:
            both = [self._broadcastable(node, value, len(shape)) for value in (x, *others)]
            return self._binary(_BINARY[stock_name(node.op)], both, shape, scale, fused)
        if form is Form.AFFINE:
            probes = (np.full([size or 1 for size in (1, *x.shape[1:])], level) for level in (0.0, _FAR))
            offsets, far = (self._evaluate(node.outputs[0], node.inputs[0], probe)[0] for probe in probes)
            return kernels.affine(builder, x, (far - offsets) / _FAR, offsets, scale, fused)
        self._error = _FIXED_POINT_ERROR
        if form is Form.MEAN:
            return layout.mean(builder, node, x, shape, scale)
        if form is Form.BLEND and x.scale == scale:
            return layout.on_same_grid(builder, node, x, shape)
        if form is Form.SOFTMAX and np.ravel(getattr(node.op, "axis", -1)).tolist() in ([-1], [len(shape) - 1]):
            return builder.op("SOFTMAX", [x], shape, scale, beta=1.0)
        raise Unsupported("SOFTMAX works on the last axis only" if form is Form.SOFTMAX else "a rule splits its grid")

    def _binary(self, name: str, both: list[Value], shape: Shape, scale: Scale, fused: int) -> Value:
        unit = both[0].scale.step * both[1].scale.step
        if name != "MUL" or 127 * unit < 255 * scale.step:
            return self.builder.op(name, both, shape, scale, fusedActivationFunction=fused)
        # MUL would overflow. So few products are in range that a grid with a code for each loses nothing.
        x = self.builder.op(name, both, shape, Scale(unit, 128), fusedActivationFunction=fused)
        return pointwise.apply(self._worker, self.builder, x, pointwise.values_of(x.scale), scale)

    def _broadcastable(self, node: Node, x: Value, rank: int) -> Value:
        """Keras's merging layers add missing axes after the batch axis, and its operations before."""
        missing = (1,) * (rank - len(x.shape)) if isinstance(node.op, keras.Layer) else ()
        return self.builder.reshape(x, (*x.shape[:1], *missing, *x.shape[1:]))

    def _kernel(self, node: Node, shape: Shape, scale: Scale, fused: int) -> Value:
        tensor, padding = node.inputs[0], getattr(node.op.layer, "padding", "valid")
        if tensor not in self.values:
            tensor, padding = self.graph.producer[tensor].inputs[0], "same"
        x, pack = self._read(tensor), kernels.can_pack(node.op) and not self._int8_weights
        self.packed[node.name] = pack
        self._allow_double_rounding(x.scale.step * node.op.steps(None).max() / scale.step)
        return kernels.weighted(self.builder, node, x, shape, scale, fused=fused, padding=padding, pack=pack)

    def _allow_double_rounding(self, multiplier: float) -> None:
        """Outside XNNPACK, a sum is rounded once when it is multiplied and again when it is shifted."""
        self._error = max(self._error, min(0.5 + multiplier, _FIXED_POINT_ERROR))

    def _merges_into_convolution(self, node: Node) -> bool:
        """Whether the call adds just what `padding="same"` would, which spares a copy of the tensor."""
        reader = self.graph.sole_consumer(node.outputs[0])
        if reader is None or self.forms.get(reader) is not Form.KERNEL or not layout.pad_widths(node):
            return False
        layer = reader.op.layer
        slides = kernels.OPS[stock_name(layer)] in ("CONV_2D", "DEPTHWISE_CONV_2D") and layer.padding == "valid"
        return slides and layout.pad_widths(node) == same_padding(layer, self.shapes[node.inputs[0]])

    def _output(self, tensor: Tensor) -> Value:
        if tensor not in self.graph.producer:
            raise QATError("The model returns one of its inputs, which has no int8 grid. Take that output away.")
        with _blaming(self.graph.producer[tensor]):
            x = self._read(tensor)
        return x if self._int8_io else self.builder.op("DEQUANTIZE", [x], x.shape, "float32")


def _shapes(job: Job, graph: Graph) -> dict[Tensor, Shape]:
    specs = {t: Tensor(spec.shape, spec.dtype) for t, spec in zip(graph.inputs, job.inputs, strict=True)}
    for node in graph.nodes:
        args, kwargs = substitute((node.args, node.kwargs), specs)
        specs.update(zip(node.outputs, keras.tree.flatten(node.op.compute_output_spec(*args, **kwargs)), strict=True))
    return {tensor: tuple(spec.shape) for tensor, spec in specs.items()}


@contextlib.contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        raise QATError(
            f"A litert file is all integer, but {node.name!r} cannot be: {reason}. Change that layer, or use "
            'target="onnxruntime", which allows float layers.'
        ) from None
