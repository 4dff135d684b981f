"""Write the two tftrt_graph folders of this directory. Run it with the release that they stand for."""

import shutil
import sys
from pathlib import Path

import keras
import numpy as np

import qat_plugin as qat

keras.utils.set_random_seed(0)
for name, middle in {"depthwise": keras.layers.DepthwiseConv2D(3), "plain": keras.layers.Conv2D(4, 3)}.items():
    model = keras.Sequential([keras.Input((6, 6, 3)), keras.layers.Conv2D(4, 1), middle])
    qmodel = qat.quantize(model, calibration_data=np.random.normal(size=(8, 6, 6, 3)))
    path = qat.export(qmodel, Path(sys.argv[1], f"tftrt_graph_{name}"), format="tftrt_graph").path
    shutil.rmtree(path / "debug", ignore_errors=True)
