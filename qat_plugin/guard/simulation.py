"""Run a quantized model with other rounding than its own.

An override takes the place of one layer's rounding. That of a quantizer gets the call and its input, and gives the
result. That of a kernel wrapper gets the call, and gives the kernel. A layer without an override computes as in the
model.

`unrounded` defines the float reference, and `rounded` rounds as the layer itself does, ties included. Both read the
layer when they are made, so make them outside any trace.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.layers.activation import FrozenQuantizer, Quantizer
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.channels import map_columns
from qat_plugin.numerics.elementwise import snap_elementwise
from qat_plugin.numerics.fake_quant import snap, snap_on_device
from qat_plugin.numerics.kernel_scales import covering_scales
from qat_plugin.numerics.qtype import QType
from qat_plugin.tracing.graph import Graph, Node, Visit
from qat_plugin.tracing.inference import as_tensor, infer, true_float32
from qat_plugin.tracing.masks import in_place_of

# A layer that rounds: activations, or a kernel.
Rounder = Quantizer | KernelWrapper
Override = Callable[..., Any]
Overrides = Mapping[Any, Override]
Outputs = list[np.ndarray]


def run(graph: Graph, inputs: Sequence[Any], overrides: Overrides, compute: Visit = infer) -> list[Any]:
    """The flat outputs, as tensors. It can be traced. `compute` runs the calls that have no override."""
    return graph.run(inputs, visitor(overrides, compute))


def run_eagerly(graph: Graph, inputs: Sequence[np.ndarray], overrides: Overrides) -> Outputs:
    """`run` in true float32, from and to NumPy."""
    tensors = list(map(as_tensor, inputs))
    # The scope drops what a run assigns, such as a stateful layer's state.
    with true_float32(), np.errstate(all="ignore"), keras.StatelessScope(initialize_variables=False):
        return [ops.convert_to_numpy(output) for output in run(graph, tensors, overrides)]


def visitor(overrides: Overrides, compute: Visit = infer) -> Visit:
    """One call of `run`, for a caller that walks the graph itself."""

    def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(node.op, Rounder) or node.op not in overrides:
            return compute(node, args, kwargs)
        override = overrides[node.op]
        if isinstance(node.op, KernelWrapper):
            return node.op.call_with_kernel(override(node), *args, **kwargs)
        x = args[0]
        if x.dtype == "float32":
            return in_place_of(x, override(node, x))
        # A Lambda may hand on another dtype than its policy's.
        result = override(node, ops.cast(x, "float32"))
        return in_place_of(x, ops.cast(result, x.dtype))

    return visit


def kernel_nodes(graph: Graph) -> list[Node]:
    """The first call of each kernel wrapper."""
    return [node for node in graph.layers() if isinstance(node.op, KernelWrapper)]


def quantizer_nodes(graph: Graph) -> list[Node]:
    """The first call of each quantizer."""
    return [node for node in graph.layers() if isinstance(node.op, Quantizer)]


def rounder_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.layers() if isinstance(node.op, Rounder)]


def is_trained(layer: Rounder) -> bool:
    """Whether training has adapted to this rounding: its learned scale, or the integers from calibration, moved."""
    if isinstance(layer, FrozenQuantizer):
        # It no longer shows how its scale came about.
        return layer.qtype.is_coarse
    gain = getattr(layer, "gain", None)
    if gain is not None and ops.convert_to_numpy(gain).any():
        return True
    return isinstance(layer, QuantizedLayer) and layer.has_left_its_chosen_qvalues()


def float_reference(graph: Graph) -> dict[Rounder, Override]:
    """The overrides with which nothing rounds."""
    return {node.op: unrounded(node.op) for node in rounder_nodes(graph)}


def unrounded(layer: Rounder) -> Override:
    if isinstance(layer, Quantizer):
        return _unchanged
    # Training lets weights drift between levels, where the loss does not see them. `float_kernel` takes that drift
    # out, but without the offsets of adaptive rounding it is the rounded kernel, which would show no error.
    has_offsets = isinstance(layer, QuantizedLayer) and layer.adaptive and bool(ops.any(layer.offset != 0))
    if has_offsets and is_trained(layer):
        return lambda _: layer.float_kernel()
    return lambda _: layer.exact_kernel()


def rounded(layer: Rounder) -> Override:
    """Faster than the layer's own call, since a kernel is rounded once for all runs. A bias stays unrounded."""
    if isinstance(layer, KernelWrapper):
        return RoundedKernel(layer)
    return _unchanged if layer.idle else RoundedValues.of(layer)


class RoundedKernel:
    """The override that gives a wrapper its own rounded kernel, or the one that it would have `per_channel`."""

    def __init__(self, wrapper: KernelWrapper, per_channel: bool = False) -> None:
        self._wrapper = wrapper
        self._per_channel = per_channel
        self.kernel = map_columns(self._round, wrapper.latent_kernel(), wrapper.channel_axes)

    def _round(self, columns: Any) -> Any:
        qtype = self._wrapper.qtype
        scales = covering_scales(columns, qtype, True) if self._per_channel else self._wrapper.scales(columns)
        self.scales = ops.convert_to_numpy(scales)
        if self._wrapper.block_size or qtype.is_float:
            return snap_elementwise(columns, self.scales, qtype)
        if keras.backend.backend() == "tensorflow":
            # The same bits as the real op, which on a CPU takes longer for large kernels than all of the guard's runs.
            return snap_on_device(columns, ops.convert_to_tensor(self.scales), qtype)
        return snap(columns, self.scales, qtype)

    def __call__(self, _: Node) -> Any:
        return self.kernel


@dataclass(frozen=True)
class RoundedValues:
    """The override that gives a quantizer this range."""

    qtype: QType
    scale: float
    zero_point: float

    @classmethod
    def of(cls, quantizer: Quantizer) -> "RoundedValues":
        return cls(quantizer.qtype, float(quantizer.scale()), float(quantizer.zero_point()))

    def __call__(self, _: Node, x: Any) -> Any:
        return snap(x, np.asarray(self.scale, np.float32), self.qtype, np.float32(self.zero_point))


def _unchanged(_: Node, x: Any) -> Any:
    return x
