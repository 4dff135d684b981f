from pathlib import Path

import numpy as np
import pytest

import qat_plugin as qat
from qat_plugin.versioning import FORMAT_VERSION
from tests.support import error, outputs


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_files_of_every_format_version_open_whole(version):
    stem = Path(__file__).with_name(f"format_{version}")
    with np.load(f"{stem}.npz") as arrays:
        x, expected = arrays["x"], [arrays["y"]]
    qmodel = qat.load_model(f"{stem}.keras")
    assert error(expected, outputs(qat.freeze(qmodel), x)) < 1e-5
    assert error(expected, outputs(qat.load_model(f"{stem}_frozen.keras"), x)) < 1e-5
    assert (int(qmodel.optimizer.iterations), float(qmodel.optimizer.dynamic_scale)) == (1, 8)
    assert np.isfinite(qmodel.train_on_batch(x, x[..., :2]))
