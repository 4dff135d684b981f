"""What the backward pass keeps of a sum's ReLU, as at the end of a residual block, under TensorFlow's XLA.

The next layer keeps the rounded tensor. After a batch norm, XLA works out the unrounded one again, but after a sum it
would keep that too, which is a quarter more memory for a ResNet. So these take over the ReLU's gradient, and need less.
`total` is the sum before the ReLU. Of `rounded`, only the value is used.
"""

from typing import Any

from qat_plugin.numerics.compiling import computed_once

_KEPT = "qat_rounding_errors"
# A byte holds a rounding error, in so many parts of a level, or one of two marks.
_PARTS = 250.0
_RECTIFIED, _CLIPPED = -128, 127


def after_covering(total: Any, rounded: Any) -> Any:
    """For a range that clips nothing. The ReLU's mask is kept as the sign of the zeros in `rounded`."""
    import tensorflow as tf

    rounded = tf.stop_gradient(rounded)

    @tf.custom_gradient
    def marked(x: Any) -> Any:
        result = tf.where(x <= 0, tf.constant(-0.0, x.dtype), rounded)

        def gradient(upstream: Any) -> Any:
            # If `after_clipping` has the same sum, its bytes are kept anyway, and `result` need not be.
            kept = getattr(total, _KEPT, None)
            passes = tf.bitcast(result, f"int{8 * x.dtype.size}") >= 0 if kept is None else kept != _RECTIFIED
            return tf.where(passes, upstream, tf.zeros((), x.dtype))

        return result, gradient

    return marked(total)


def after_clipping(total: Any, rounded: Any, scale: Any, highest_level: Any, log_scale: Any) -> Any:
    """For a learned scale, with the gradients of `fake_quantize`. One byte for each value serves both of them."""
    import tensorflow as tf

    levels = tf.cast(total, tf.float32) / scale
    errors = tf.round((tf.floor(levels + 0.5) - levels) * _PARTS)
    errors = tf.where(levels > highest_level, float(_CLIPPED), errors)
    errors = tf.cast(tf.where(total <= 0, float(_RECTIFIED), errors), tf.int8)
    # Together, so that the bytes are made in the forward pass.
    rounded, kept = computed_once((tf.stop_gradient(rounded), tf.stop_gradient(errors)))
    setattr(total, _KEPT, kept)

    @tf.custom_gradient
    def learning(x: Any, log_scale: Any) -> Any:
        def gradient(upstream: Any) -> Any:
            inside = (kept != _RECTIFIED) & (kept != _CLIPPED)
            outside = tf.where(kept == _CLIPPED, tf.cast(highest_level, tf.float32), 0.0)
            by_scale = tf.where(inside, tf.cast(kept, tf.float32) / _PARTS, outside)
            by_log_scale = tf.reduce_sum(tf.cast(upstream, tf.float32) * by_scale) * scale
            return tf.where(inside, upstream, tf.zeros((), x.dtype)), by_log_scale

        return rounded, gradient

    return learning(total, log_scale)
