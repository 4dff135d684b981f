import pytest
from keras import optimizers

import qat_plugin as qat
from tests.support import dense_net, inputs_for, needs_multi, quantizers


def mapped(averaging):
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(), {".*kernel": averaging}))


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda averaging: averaging, id="alone"),
        pytest.param(qat.LossScaleOptimizer, id="scaled"),
        pytest.param(mapped, id="mapped", marks=needs_multi),
        pytest.param(lambda averaging: qat.LossScaleOptimizer(mapped(averaging)), id="both", marks=needs_multi),
        pytest.param(lambda averaging: optimizers.MultiOptimizer(lambda _: averaging), id="chosen", marks=needs_multi),
    ],
)
def test_ranges_know_of_an_average_inside_any_wrapper(wrap):
    model = dense_net()
    qmodel = qat.quantize(model, calibration_data=inputs_for(model))
    for use_ema, expected in (True, 0.98), (False, 0.0):
        qmodel.compile(wrap(optimizers.SGD(use_ema=use_ema, ema_momentum=0.98)), "mse")
        qmodel.make_train_function()
        assert {quantizer.ema_momentum for quantizer in quantizers(qmodel).values()} == {expected}
