import numpy as np
import pytest

import qat_plugin as qat
from tests.files.test_tfmot import IMAGES, limit, outcomes, residual, tfmot, with_ranges

pytestmark = pytest.mark.once


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["litert", "onnxruntime"])
def test_asymmetric_ranges_come_over_exactly(target):
    original = with_ranges(tfmot.quantize_model(residual()), IMAGES)
    qmodel, report = qat.from_tfmot(original, target=target, calibration_data=IMAGES, validation_data=IMAGES)
    sites = {"relu": ("relu", "output"), "depthwise": ("depthwise", "post_activation"), "add": ("add", "output")}
    if target == "litert":
        sites["head"] = "head", "pre_activation"
        assert "head before softmax" not in outcomes(report)
    for ours, (layer, variable) in sites.items():
        low, high = (limit(original, f"quant_{layer}", f"{variable}_{end}") for end in ("min", "max"))
        quantizer, scale = qmodel.get_layer(f"{ours}.quant"), (high - low) / 255
        assert float(quantizer.scale()) == pytest.approx(scale, rel=1e-6)
        assert int(quantizer.zero_point()) == np.round(-low / scale)
    assert report.relative_error < 0.02
