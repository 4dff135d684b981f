"""Confirm the TF-TRT route on a machine with TensorFlow 2.17, TensorRT 8.6 and a GPU.

Builds each model into one static INT8 engine, runs the saved file with fallback forbidden, and compares it
with Keras. Exits with 1 unless all pass. Needs no data and no network.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# TensorFlow would take all of the GPU's memory, and leave none to the process that builds.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

import keras
import numpy as np
from keras import layers

import qat_plugin as qat
from qat_plugin.exporting.tftrt.engines import static_engines


def _small(*middle: keras.Layer) -> keras.Model:
    stem = [keras.Input((32, 32, 3)), layers.Conv2D(16, 3), layers.BatchNormalization(), layers.ReLU()]
    return keras.Sequential([*stem, *middle, layers.Flatten(), layers.Dense(10)])


def _application(name: str) -> keras.Model:
    options = {"input_shape": (96, 96, 3), "weights": None, "classes": 10, "classifier_activation": None}
    return getattr(keras.applications, name)(**options)


CASES: dict[str, tuple[str, Callable[[], keras.Model]]] = {
    "conv": ("w8a8", _small),
    "conv_w4a4": ("w4a4", _small),
    "depthwise": ("w8a8", lambda: _small(layers.DepthwiseConv2D(3))),
    "depthwise_x2": ("w8a8", lambda: _small(layers.DepthwiseConv2D(3, depth_multiplier=2))),
    "grouped": ("w8a8", lambda: _small(layers.Conv2D(16, 3, groups=2))),
    "transposed": ("w8a8", lambda: _small(layers.Conv2DTranspose(4, 3, strides=2))),
    "MobileNetV2": ("w8a8", lambda: _application("MobileNetV2")),
    "ResNet50": ("w8a8", lambda: _application("ResNet50")),
}


def confirm(name: str, path: Path) -> str:
    scheme, make = CASES[name]
    keras.utils.set_random_seed(0)
    model = make()
    data = np.random.default_rng(0).normal(size=(16, *model.input_shape[1:])).astype("float32")
    # On batch norm's initial statistics a deep network's signal dies out, and any engine would match.
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
            # Mostly above the ReLU's knee, or an untrained network would blow rounding up into noise.
            layer.beta.assign(layer.beta + 2)
    qmodel = qat.quantize(model, scheme)
    qmodel(data, training=True)
    report = qat.export(qmodel, path, format="tftrt", batch_size=(1, 8, 8), validation_data=data)
    (engine,) = static_engines(path)
    return f"one static engine of {len(engine):,} bytes, outputs {report.relative_error:.2%} from Keras"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES), help="the cases to run")
    failed = False
    for name in parser.parse_args().only:
        try:
            with tempfile.TemporaryDirectory() as folder:
                print(f"PASS {name}: {confirm(name, Path(folder, name))}", flush=True)
        except qat.QATError as error:
            print(f"FAIL {name}: {error}", flush=True)
            failed = True
            if "TF-TRT cannot run here" in str(error):
                break
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
