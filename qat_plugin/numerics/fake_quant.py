"""Fake quantization: the real op going forward, and the gradients that training wants going back."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from qat_plugin.numerics.elementwise import snap_elementwise
from qat_plugin.numerics.qtype import QType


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


def _is_on_gpu_without_xla() -> bool:
    """Whether ops created here run on a GPU without XLA. With XLA, FakeQuant is fused and needs no replacement."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    if tf.__internal__.get_enclosing_xla_context() is not None:
        return False
    device = tf.DeviceSpec.from_string(tf.constant(0.0).device).device_type
    return device == "GPU" if device else bool(tf.config.list_logical_devices("GPU"))


def fake_quantize(
    x: Any,
    scale: Any,
    qtype: QType,
    *,
    clips: bool = True,
    latent_gradient: Callable[[Any, Any], Any] | None = None,
    log_scale: Any = None,
    learns: bool = True,
    zero_point: Any = 0,
) -> Any:
    """`snap`, with the straight-through gradient for `x`.

    `log_scale`, whose value is not used, gets LSQ's gradient for the scale's logarithm, or zeros unless it `learns`.
    `clips=False` promises that the range covers `x`, which makes the backward pass free. `latent_gradient` is for a
    kernel: it makes the gradient of `x`, beyond the range too, from the upstream one and the rounding error in levels.
    """
    fixed = [ops.stop_gradient(zero_point)] if qtype.asymmetric else []
    # Every range includes zero, so a ReLU's output can be clipped only at the upper end.
    is_rectified = _comes_from_a_relu(x)
    learned: list[Any] = []
    if log_scale is not None and learns:
        learned.append(log_scale)
    elif log_scale is not None:
        fixed.append(log_scale)

    @ops.custom_gradient
    def quantize(x: Any, scale: Any, *others: Any) -> Any:
        zero = others[0] if qtype.asymmetric else 0
        avoids_fake_quant_op = not qtype.is_float and _is_on_gpu_without_xla()
        rounding = snap_on_device if avoids_fake_quant_op else snap
        snapped = rounding(x, scale, qtype, zero)

        def gradient(*args: Any, upstream: Any = None) -> Any:
            upstream = args[0] if upstream is None else upstream
            passed = upstream
            if clips and (learned or not latent_gradient):
                inside = x <= scale * (qtype.high - zero)
                if not is_rectified:
                    inside = inside & (x >= scale * (qtype.low - zero))
                passed = ops.where(inside, upstream, 0.0)
            # Esser et al. 2020, eq. 3, times the scale: the rounding error inside the range, the bound outside it.
            by_log_scale = [_dot(upstream, snapped, scale) - _dot(passed, x, scale)] if learned else []
            if latent_gradient:
                passed = latent_gradient(upstream, (x - snapped) / scale)
            return passed, ops.zeros_like(scale), *map(ops.zeros_like, fixed), *by_log_scale

        return snapped, gradient

    return quantize(x, ops.stop_gradient(scale), *fixed, *learned)


def _comes_from_a_relu(x: Any) -> bool:
    """Always False outside a TensorFlow graph, where a tensor does not know its op."""
    while (op := getattr(x, "op", None)) is not None and getattr(op, "type", None) in ("Cast", "Identity"):
        x = op.inputs[0]
    return getattr(op, "type", None) in ("Relu", "Relu6")


def _dot(a: Any, b: Any, scale: Any) -> Any:
    """The sum of `a * b` over the values that share a scale."""
    if len(scale.shape):
        return ops.sum(a * b, axis=0)
    if keras.backend.backend() != "tensorflow":
        return ops.sum(a * b)
    import tensorflow as tf

    # One pass, with no product as large as the activations. Row by row is twice as fast as row by column.
    return tf.matmul(tf.reshape(a, (1, -1)), tf.reshape(b, (1, -1)), transpose_b=True)[0, 0]
