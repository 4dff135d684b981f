import numpy as np
import pytest

import qat_plugin as qat
from qat_plugin.analysis.distributions import Distribution
from qat_plugin.analysis.findings import examine
from qat_plugin.numerics.qtype import QType
from tests.support import calibrated, dense_net, quantizers, randomize, throughout, wrappers


@pytest.mark.parametrize(
    ("qtype", "zero_point"), [(QType(4, narrow=True), 0), (QType(2), 0), (QType(8, unsigned=True, asymmetric=True), 37)]
)
def test_counts_and_clipping_against_numpy(qtype, zero_point):
    in_scales = np.random.default_rng(0).laplace(size=300_000) * qtype.high / 2
    distribution = Distribution(qtype, zero_point)
    distribution.add(in_scales[:100])
    distribution.add(in_scales[100:].reshape(-1, 4))
    values, edges = in_scales + zero_point, distribution.edges
    beyond = (values < qtype.low - 0.5) | (values > qtype.high + 0.5)
    squares = (np.clip(values.round(), qtype.low, qtype.high) - values) ** 2
    np.testing.assert_array_equal(distribution.counts, np.histogram(values.clip(edges[0], edges[-1]), edges)[0])
    assert np.split(distribution.counts, 3)[1].sum() == np.sum(~beyond)
    assert distribution.clipped == pytest.approx(beyond.mean())
    assert distribution.error_from_clipping == pytest.approx(squares[beyond].sum() / squares.sum())
    assert (distribution.lowest, distribution.highest) == (values.min(), values.max())


@pytest.mark.once
@pytest.mark.parametrize("target", ["tensorrt", "litert"])
def test_a_layers_clipping_rates_against_numpy(target):
    model = randomize(dense_net(64))
    qmodel, x = calibrated(model, throughout("w4a4"), target=target)
    wrapper, (low, high) = wrappers(qmodel)["a"], quantizers(qmodel)["x.quant"].ends()
    wrapper.base_scale.assign(wrapper.base_scale * 0.7)
    half, x = (high - low) / 30, 2 * x
    first = examine(qmodel, iter([x[:5], x[5:]]), None, None).layers[0]
    weights = np.mean(np.abs(model.get_layer("a").get_weights()[0]) > 7.5 * wrapper.base_scale.numpy())
    assert first.kernel.distribution.clipped == pytest.approx(weights)
    assert first.inputs[0].distribution.clipped == pytest.approx(np.mean((x < low - half) | (x > high + half)))
    assert min(weights, first.inputs[0].distribution.clipped) > 0.05
    assert first.row.size_bytes == qat.summary(qmodel).rows[1].size_bytes
