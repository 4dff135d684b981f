"""The wrapper that feeds a quantized kernel to a stock layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.ir.ops import KernelLayout, Op, Weighted
from qat_plugin.layers.mends import Change, Mendable
from qat_plugin.numerics.channels import as_columns, in_layout_of, map_columns
from qat_plugin.numerics.elementwise import nearest
from qat_plugin.numerics.fake_quant import snap
from qat_plugin.numerics.formats import NumberFormat, QuantizedArray, spread
from qat_plugin.numerics.qtype import QType
from qat_plugin.planning.schemes import NormScale
from qat_plugin.tracing.adapters import adapters_of, merged_kernel, stored_kernel
from qat_plugin.tracing.call import Call, OwnLayer
from qat_plugin.tracing.graph import Part
from qat_plugin.tracing.history import calls_reading
from qat_plugin.tracing.importing import op_of
from qat_plugin.tracing.modes import LayerWrapper
from qat_plugin.tracing.parts import read_part
from qat_plugin.tracing.recurrent import states_of
from qat_plugin.versioning import serializable

_OF_A_STATEFUL_LAYER = "reset_state", "reset_states", "stateful", "states"


class KernelWrapper(OwnLayer, LayerWrapper):
    """`layer` keeps its float kernel, with its regularizer and constraint, but computes with a rounded one."""

    # The number of scales, or None for one scale in all.
    channels: int | None
    block_size: int | None = None

    def __init__(
        self,
        layer: keras.Layer,
        kernel_name: str,
        channel_axes: Sequence[int],
        qtype: QType | dict[str, Any],
        **kwargs: Any,
    ) -> None:
        super().__init__(layer, **kwargs)
        self.kernel_name = kernel_name
        self.channel_axes = tuple(channel_axes)
        self.qtype = QType(**qtype) if isinstance(qtype, dict) else qtype

    def __getattr__(self, name: str) -> Any:
        if name in _OF_A_STATEFUL_LAYER and hasattr(self, "layer"):
            return getattr(self.layer, name)
        # On torch, sublayers are found through `Module.__getattr__`.
        if inherited := getattr(super(), "__getattr__", None):
            return inherited(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @property
    def output(self) -> Any:
        """What the float layer gave. Its activation may have been split off."""
        return _with_activation(super().output, self.name.removesuffix(".inner"))

    @property
    def kernel(self) -> keras.Variable:
        return stored_kernel(self.layer, self.kernel_name)

    @property
    def per_channel(self) -> bool:
        return self.channels is not None or self._has_mended_scales()

    @property
    def unmended_qtype(self) -> QType:
        return self.qtype

    def _has_mended_scales(self) -> bool:
        return isinstance(self, Mendable) and self.is_mended_with(Change.PER_CHANNEL)

    @property
    def norm_scale(self) -> NormScale:
        if self._has_mended_scales():
            return NormScale.APART
        return NormScale(self.record.get("norm_scale", NormScale.APART))

    @property
    def format(self) -> NumberFormat:
        per_channel = NumberFormat.per_channel(self.qtype, self.kernel.ndim, self.channel_axes, self.block_size)
        return per_channel if self.per_channel else NumberFormat(self.qtype)

    def as_op(self, call: Call) -> Op:
        """The wrapper's config names the kernel, so a model of format 2 needs no `register_layer` call either."""
        op = op_of(dataclasses.replace(call.node, op=self.layer), call.reads_weights)
        layout = KernelLayout(self.kernel_name, tuple(self.kernel.shape), self.channel_axes)
        if not isinstance(op, Weighted):
            op = Weighted(layout=layout, origin=op.origin, exact=False)
        kernel = self.quantized_kernel() if call.reads_weights else None
        return dataclasses.replace(op, layout=layout, format=self.format, kernel=kernel)

    def scales(self, columns: Any) -> Any:
        """The scales, which broadcast against `columns`, the kernel as a matrix."""
        raise NotImplementedError

    def exact_kernel(self) -> Any:
        """The layer's kernel in float32, with any LoRA update added."""
        return merged_kernel(self.layer, self.kernel_name)

    def latent_kernel(self) -> Any:
        """What is rounded, in float32."""
        return self.exact_kernel()

    def float_kernel(self) -> Any:
        """The float32 kernel that the quantized values stand for."""
        return self.exact_kernel()

    def qvalues_and_scales(self) -> tuple[np.ndarray, np.ndarray]:
        """The quantized values that the real op gives, and scales that broadcast against them."""
        # One name for all stages, so that each copy of a large kernel is freed as the next is made.
        columns = as_columns(self.latent_kernel(), self.channel_axes)
        scales = ops.convert_to_tensor(self.scales(columns))
        columns = snap(columns, scales, self.qtype)
        columns = columns / scales
        columns = nearest(columns, self.qtype)
        columns = ops.cast(columns, "float32" if self.qtype.is_float else "int8")
        qvalues = in_layout_of(self.kernel, columns, self.channel_axes)
        return self.as_stored(qvalues), spread(ops.convert_to_numpy(scales), qvalues.shape, self.channel_axes)

    def as_stored(self, qvalues: Any) -> np.ndarray:
        return ops.convert_to_numpy(qvalues).astype(np.float32 if self.qtype.is_float else np.int8)

    def quantized_kernel(self) -> QuantizedArray:
        return QuantizedArray(*self.qvalues_and_scales(), self.format)

    def call_with_kernel(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        # A StatelessScope does not inherit values from an enclosing one, so it gets all of the layer's variables.
        given = {id(v): ops.zeros(v.shape, v.dtype) for v in adapters_of(self.layer, self.kernel_name)}
        given[id(self.kernel)] = kernel
        state = [(v, given.get(id(v), v)) for v in (*self.layer.variables, *states_of(self.layer))]
        with keras.StatelessScope(state, collect_losses=True, initialize_variables=False) as scope:
            before = [scope.get_current_value(variable) for variable, _ in state]
            outputs = self.layer(*args, **kwargs)
        for (variable, _), value in zip(state, before, strict=True):
            if scope.get_current_value(variable) is not value:
                variable.assign(scope.get_current_value(variable))
        for loss in scope.losses:
            # A new tensor, or Keras would count it for both layers.
            self.add_loss(loss + 0.0)
        return outputs

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "kernel_name": self.kernel_name,
            "channel_axes": self.channel_axes,
            "grid": dataclasses.asdict(self.qtype),
        }


def _with_activation(result: Any, name: str) -> Any:
    """The result of the layer's activation, if only quantizers and that activation's parts lie between."""
    pending = [result] if isinstance(result, keras.KerasTensor) else []
    while pending:
        for call in calls_reading(pending.pop()):
            op, (output, *_) = call.operation, call.outputs
            if read_part(op) == Part(name, "activation"):
                return output
            if read_part(op) or (isinstance(op, OwnLayer) and not isinstance(op, KernelWrapper)):
                pending.append(output)
    return result


def unwrapped(op: Any) -> Any:
    return op.layer if isinstance(op, KernelWrapper) else op


@serializable
class FrozenLayer(KernelWrapper):
    """Its scales are constants."""

    def __init__(self, *args: Any, scales: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scales = np.asarray(scales, np.float32)
        self.channels = self._scales.size if self._scales.ndim else None

    def scales(self, columns: Any) -> np.ndarray:
        return self._scales

    def call(self, *args: Any, **kwargs: Any) -> Any:
        kernel = map_columns(
            lambda columns: snap(columns, self._scales, self.qtype), self.exact_kernel(), self.channel_axes
        )
        return self.call_with_kernel(kernel, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "steps": self._scales.tolist()}
