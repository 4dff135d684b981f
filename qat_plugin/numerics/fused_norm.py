"""Batch norm on TensorFlow in one op forward and one back. Keras uses a dozen; the saving pays for the quantizers."""

import functools
from typing import Any

from qat_plugin.numerics.shared_trace import NOT_INLINED


def normalize(x: Any, gamma: Any, beta: Any, moving: tuple[Any, ...], epsilon: float, by_batch: Any) -> Any:
    """The result, and the batch's mean and variance. Unless `by_batch`, which may be a tensor, they are `moving`."""
    import tensorflow as tf

    if by_batch is True:
        y, mean, variance = tf.compat.v1.nn.fused_batch_norm(x, gamma, beta, epsilon=epsilon)
        return y, tf.stop_gradient(mean), _biased(tf.stop_gradient(variance), x)
    forward, backward = _branching(x.dtype, epsilon)

    @tf.custom_gradient
    def switched(x: Any, gamma: Any, beta: Any) -> Any:
        y, mean, variance, *kept = forward(by_batch, x, gamma, beta, *moving)

        def gradient(upstream: Any, *_: Any) -> Any:
            return _shaped(backward(by_batch, upstream, x, gamma, *kept), (x, gamma, beta))

        return _shaped((y, mean, variance), (x, gamma, gamma)), gradient

    y, mean, variance = switched(x, gamma, beta)
    return y, tf.stop_gradient(mean), tf.stop_gradient(variance)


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
