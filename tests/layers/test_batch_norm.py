import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from qat_plugin.layers.batch_norm import ScheduledBatchNorm


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 1, 2, 3), {}),
        ((1, 1, 1, 3), {}),
        ((4, 3, 3, 3), {"scale": False, "center": False}),
        ((4, 3, 3, 3), {"dtype": "mixed_float16"}),
        ((4, 3, 3, 3), {"dtype": "mixed_bfloat16"}),
        ((4, 3, 3, 3), {"axis": 1}),
        ((6, 3), {}),
    ],
)
def test_it_trains_like_the_stock_layer(shape, options):
    rng = np.random.default_rng(0)
    x, upstream = (tf.constant(rng.normal(40, 90, shape), tf.float32) for _ in range(2))

    def results(cls):
        layer = cls(momentum=0.5, **options)
        layer(x, training=True)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cast(layer(x, training=True), tf.float32)
        return [y, *tape.gradient(y, [x, *layer.trainable_weights], upstream), *layer.get_weights()]

    tolerance = 2e-2 if "dtype" in options else 2e-3
    for ours, stock in zip(results(ScheduledBatchNorm), results(layers.BatchNormalization), strict=True):
        np.testing.assert_allclose(ours, stock, rtol=tolerance, atol=tolerance)


def test_a_lasting_change_gets_through_to_the_statistics():
    layer, x = ScheduledBatchNorm(momentum=0.9), np.random.default_rng(0).normal(size=(64, 2)).astype("float32")
    for batch in [x] * 5 + [x * 1000 + 1e5] * 80:
        layer(batch, training=True)
    np.testing.assert_allclose(layer.moving_variance, (x * 1000).var(0), rtol=0.01)
    np.testing.assert_allclose(layer.moving_mean, 1e5, rtol=0.01)
