"""Batch norm on TensorFlow in one op forward and one back. Keras uses a dozen; the saving pays for the quantizers."""

import functools
from typing import Any

from qat_plugin.numerics.compiling import computed_once, is_traced_for_xla
from qat_plugin.numerics.origins import note_highest
from qat_plugin.numerics.shared_trace import NOT_INLINED, traced_once


def normalize(x: Any, gamma: Any, beta: Any, moving: tuple[Any, ...], epsilon: float, by_batch: Any) -> Any:
    """The result, and the batch's mean and variance. Unless `by_batch`, which may be a tensor, they are `moving`."""
    import tensorflow as tf

    if is_traced_for_xla():
        return _normalize_for_xla(x, gamma, beta, moving, epsilon, by_batch)
    if by_batch is True:
        y, mean, variance = tf.compat.v1.nn.fused_batch_norm(x, gamma, beta, epsilon=epsilon)
        return y, tf.stop_gradient(mean), _biased(tf.stop_gradient(variance), tf.stop_gradient(x))
    forward, backward = _branching(x.dtype, epsilon)

    @tf.custom_gradient
    def switched(x: Any, gamma: Any, beta: Any) -> Any:
        y, mean, variance, *kept = forward(by_batch, x, gamma, beta, *moving)

        def gradient(upstream: Any, *_: Any) -> Any:
            return _shaped(backward(by_batch, upstream, x, gamma, *kept), (x, gamma, beta))

        return _shaped((y, mean, variance), (x, gamma, gamma)), gradient

    y, mean, variance = switched(x, gamma, beta)
    return y, tf.stop_gradient(mean), tf.stop_gradient(variance)


def _normalize_for_xla(
    x: Any, gamma: Any, beta: Any, moving: tuple[Any, ...], epsilon: float, by_batch: Any
) -> tuple[Any, Any, Any]:
    """One pass for both moments, and one for both gradients. XLA cannot fuse across a branch, so this has none."""
    import tensorflow as tf

    count = tf.cast(tf.reduce_prod(tf.shape(x, tf.int64)[:3]), tf.float32)
    exact = tf.cast(x, tf.float32)
    batch_mean, mean_square = (total / count for total in _channel_sums(exact, tf.square(exact)))
    batch_variance = tf.nn.relu(mean_square - tf.square(batch_mean))
    mean = tf.where(by_batch, batch_mean, moving[0])
    inverse_spread = tf.math.rsqrt(tf.where(by_batch, batch_variance, moving[1]) + epsilon)

    factor = gamma * inverse_spread
    scale, shift = computed_once((tf.stop_gradient(factor), tf.stop_gradient(beta - mean * factor)))

    @tf.custom_gradient
    def normalized(x: Any, gamma: Any, beta: Any) -> Any:

        def gradient(upstream: Any) -> Any:
            passed = tf.cast(upstream, tf.float32)
            centred = tf.cast(x, tf.float32) - mean
            along, by_beta = _channel_sums(passed * centred, passed)
            by_gamma = along * inverse_spread
            share = tf.where(by_batch, 1 / count, 0.0)
            by_x = (passed - by_beta * share - centred * (by_gamma * inverse_spread * share)) * factor
            return tf.cast(by_x, x.dtype), by_gamma, by_beta

        return tf.cast(tf.cast(x, tf.float32) * scale + shift, x.dtype), gradient

    y = normalized(x, gamma, beta)
    # The kernel of the moments has room for one more figure. XLA drops it unless a quantizer asks for it.
    furthest = tf.reduce_max(tf.where(gamma < 0, -x, x), (1, 2))
    note_highest(y, tf.cast(tf.cast(furthest, tf.float32) * tf.abs(scale) + shift, x.dtype))
    return y, tf.stop_gradient(batch_mean), tf.stop_gradient(batch_variance)


def _channel_sums(*images: Any) -> Any:
    """XLA sums a large tensor in two kernels, and by itself would share only the first."""
    import tensorflow as tf

    by_example = tf.stack([tf.reduce_sum(each, (1, 2)) for each in images])
    return tf.unstack(tf.reduce_sum(by_example, 1))


@traced_once
def _biased(variance: Any, x: Any) -> Any:
    """The op reports the unbiased variance, and Keras tracks the biased one."""
    import tensorflow as tf

    count = tf.cast(tf.reduce_prod(tf.shape(x, tf.int64)[:3]), tf.float32)
    return variance * (count - 1) / count


def _shaped(tensors: Any, like: Any) -> tuple[Any, ...]:
    for tensor, other in zip(tensors, like, strict=True):
        tensor.set_shape(other.shape)
    return tuple(tensors)


@functools.cache
def _branching(dtype: Any, epsilon: float) -> tuple[Any, Any]:
    """The forward and the backward function, each with a branch on `by_batch`, and traced once for all layers.

    The gradient is written by hand, as TensorFlow's gradient of `tf.cond` would keep every tensor inside the branch.
    """
    import tensorflow as tf

    flag = tf.TensorSpec((), tf.bool)
    images = tf.TensorSpec([None] * 4, dtype)
    vector = tf.TensorSpec([None])

    @tf.function(input_signature=[flag, images, *[vector] * 4], autograph=False, experimental_attributes=NOT_INLINED)
    def forward(by_batch: Any, x: Any, gamma: Any, beta: Any, mean: Any, variance: Any) -> Any:
        def run(is_training: bool) -> Any:
            given = ([], []) if is_training else (mean, variance)
            y, *moments, first, second, third = tf.raw_ops.FusedBatchNormV3(
                x=x,
                scale=gamma,
                offset=beta,
                mean=given[0],
                variance=given[1],
                epsilon=epsilon,
                is_training=is_training,
            )
            if is_training:
                return y, moments[0], _biased(moments[1], x), first, second, third
            return y, mean, variance, mean, variance, tf.zeros(())

        return tf.cond(by_batch, lambda: run(True), lambda: run(False))

    @tf.function(
        input_signature=[flag, images, images, vector, *[tf.TensorSpec(None)] * 3],
        autograph=False,
        experimental_attributes=NOT_INLINED,
    )
    def backward(by_batch: Any, upstream: Any, x: Any, gamma: Any, first: Any, second: Any, third: Any) -> Any:
        def of_the_batch() -> Any:
            kept = {"reserve_space_1": first, "reserve_space_2": second, "reserve_space_3": third}
            return tf.raw_ops.FusedBatchNormGradV3(y_backprop=upstream, x=x, scale=gamma, epsilon=epsilon, **kept)[:3]

        def of_fixed_moments() -> Any:
            # A GPU's own op for this refuses to run once determinism is enabled.
            passed = tf.cast(upstream, tf.float32)
            factor = tf.math.rsqrt(second + epsilon)
            by_gamma = tf.reduce_sum(passed * (tf.cast(x, tf.float32) - first), (0, 1, 2)) * factor
            return tf.cast(passed * (gamma * factor), dtype), by_gamma, tf.reduce_sum(passed, (0, 1, 2))

        return tf.cond(by_batch, lambda: tuple(of_the_batch()), of_fixed_moments)

    return forward, backward
