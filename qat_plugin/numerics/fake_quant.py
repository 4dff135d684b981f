"""Fake quantization: the real op going forward, and the gradients that training wants going back."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from qat_plugin.numerics import origins
from qat_plugin.numerics.compiling import is_traced_for_xla, ops_are_fused
from qat_plugin.numerics.elementwise import snap_elementwise
from qat_plugin.numerics.learned_step import Clipping, is_inside, lsq_gradients
from qat_plugin.numerics.qtype import QType

_SLOW_ROW_LENGTH = 128
_WORTH_PADDING = 2**16
# One cache line.
_SPARE_CHANNELS = 16


def snap(x: Any, scale: Any, qtype: QType, zero_point: Any = 0) -> Any:
    """Quantize float32 `x` and dequantize it. A vector `scale` runs along the last axis; other shapes broadcast."""
    if len(scale.shape) > 1 and not qtype.is_float and keras.backend.backend() == "tensorflow":
        return snap_on_device(x, scale, qtype)
    if qtype.is_float or len(scale.shape) > 1:
        return snap_elementwise(x, scale, qtype)
    # Bounds that are whole multiples of the scale leave the op nothing to nudge.
    bounds = scale * (qtype.low - zero_point), scale * (qtype.high - zero_point)
    options = {"num_bits": qtype.bits, "narrow_range": qtype.narrow}
    if keras.backend.backend() != "tensorflow":
        return keras.quantizers.fake_quant_with_min_max_vars(
            x, *bounds, **options, axis=-1 if len(scale.shape) else None
        )
    # Keras emits the same ops, but behind reshapes and transposes that hide a constant range from converters.
    import tensorflow as tf

    if len(scale.shape):
        return tf.quantization.fake_quant_with_min_max_vars_per_channel(x, *bounds, **options)
    return tf.quantization.fake_quant_with_min_max_vars(x, *bounds, **options)


def snap_on_device(x: Any, scale: Any, qtype: QType, zero_point: Any = 0) -> Any:
    """`snap`, bit for bit, in a fixed number of elementwise ops.

    A GPU's FakeQuant kernels copy their bounds to the host, and the per-channel one is launched once for each channel.
    """
    import tensorflow as tf

    below = qtype.low - zero_point
    above = qtype.high - zero_point
    levels = float(qtype.high - qtype.low)
    span = scale * above - scale * below
    # These are FakeQuant's own float operations, in its order, and written so that TensorFlow cannot change them: it
    # turns a plain division by a constant into a product, and merges two additions that no clip stands between.
    nudged = tf.math.divide_no_nan(span, levels)
    shifted = x - nudged * below
    scaled = shifted * (levels / span) if len(scale.shape) else shifted / nudged
    exact = scaled + below
    return tf.floor(tf.raw_ops.ClipByValue(t=exact, clip_value_min=below, clip_value_max=above) + 0.5) * nudged


def _snap_in_levels(x: Any, scale: Any, qtype: QType, zero_point: Any = 0) -> Any:
    """`snap`, but for ties. With constant bounds, XLA needs no kernels of its own for FakeQuant's scalar arithmetic."""
    levels = snap(x / scale + zero_point, ops.ones(()), qtype)
    return (levels - zero_point) * scale


def _snap_padded(x: Any, scales: Any, qtype: QType, zero_point: Any = 0) -> Any:
    """`snap`, bit for bit. A CPU's op goes down one channel at a time, and rows of such a length share cache sets."""
    spare = [(0, 0)] * (len(x.shape) - 1) + [(0, _SPARE_CHANNELS)]
    padded_scales = ops.pad(scales, spare[-1:], constant_values=1.0)
    return snap(ops.pad(x, spare), padded_scales, qtype)[..., :-_SPARE_CHANNELS]


def _fastest_snap(x: Any, scale: Any, qtype: QType, is_exact: bool) -> Callable[..., Any]:
    if qtype.is_float:
        return snap
    if ops_are_fused():
        return snap if is_exact else _snap_in_levels
    if _is_on_gpu_without_xla():
        return snap_on_device
    has_channels = keras.backend.backend() == "tensorflow" and len(scale.shape) == 1 and None not in x.shape
    is_slow = has_channels and x.shape[-1] % _SLOW_ROW_LENGTH == 0 and math.prod(x.shape) >= _WORTH_PADDING
    return _snap_padded if is_slow else snap


def _is_on_gpu_without_xla() -> bool:
    """Whether ops created here run on a GPU without XLA. With XLA, FakeQuant is fused and needs no replacement."""
    if keras.backend.backend() != "tensorflow" or is_traced_for_xla():
        return False
    import tensorflow as tf

    device = tf.DeviceSpec.from_string(tf.constant(0.0).device).device_type
    return device == "GPU" if device else bool(tf.config.list_logical_devices("GPU"))


def fake_quantize(
    x: Any,
    scale: Any,
    qtype: QType,
    *,
    clips: bool = True,
    latent_gradient: Callable[..., Any] | None = None,
    log_scale: Any = None,
    learns: bool = True,
    zero_point: Any = 0,
    is_exact: bool = True,
) -> Any:
    """`snap`, with the straight-through gradient for `x`. Unless it `is_exact`, a tie may go the other way.

    `log_scale`, whose value is not used, gets LSQ's gradient for the scale's logarithm, or zeros unless it `learns`.
    `clips=False` promises that the range covers `x`, which makes the backward pass free. `latent_gradient` is for a
    kernel: it makes the gradient of `x`, beyond the range too, from the upstream one, `x`, its result and `scale`.
    """
    zero_points = [ops.stop_gradient(zero_point)] if qtype.asymmetric else []
    log_scales = [] if log_scale is None else [log_scale]
    learns = learns and log_scale is not None
    rounding = _fastest_snap(x, scale, qtype, is_exact)
    axes = tuple(range(len(x.shape) - 1)) if len(scale.shape) else None
    clipping = Clipping(qtype, below=clips and not origins.is_rectified(x), above=clips, is_fused=ops_are_fused())

    @ops.custom_gradient
    def quantize(x: Any, scale: Any, *others: Any) -> Any:
        zero = others[0] if qtype.asymmetric else 0
        snapped = rounding(x, scale, qtype, zero)

        def gradient(*args: Any, upstream: Any = None) -> Any:
            upstream = args[0] if upstream is None else upstream
            passed = upstream
            if learns:
                passed, *by_log_scale = lsq_gradients(upstream, x, snapped, scale, zero, clipping, axes)
            else:
                by_log_scale = list(map(ops.zeros_like, others[len(zero_points) :]))
                if clips and not latent_gradient:
                    passed = ops.where(is_inside(x, scale, zero, clipping), upstream, 0.0)
            if latent_gradient:
                passed = latent_gradient(upstream, x, snapped, scale)
            return passed, None, *[None] * len(zero_points), *by_log_scale

        return snapped, gradient

    return quantize(x, ops.stop_gradient(scale), *zero_points, *log_scales)
