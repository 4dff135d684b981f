"""Run `qat-plugin demo`."""

import argparse
import importlib.util
from pathlib import Path

import keras
import numpy as np
from keras import layers
from rich.filesize import decimal

import qat_plugin as qat
from qat_plugin.cli.activity import doing, stage
from qat_plugin.cli.exports import FILE_NAMES
from qat_plugin.cli.training.folder import save_model
from qat_plugin.data.sample import Split, load_sample
from qat_plugin.errors import QATError, how_to_install
from qat_plugin.exporting.earlier_export import mentions
from qat_plugin.exporting.formats import FORMATS
from qat_plugin.exporting.staging import check_destination
from qat_plugin.tables import text_table

_BATCH_SIZE = 64
_NAME = "qat_plugin_demo"
# Each with the packages of which it needs one.
_FORMATS = {"saved_model": [], "onnx": ["tf2onnx"], "tensorrt": ["tensorrt_rtx", "tensorrt"]}


def small_mobilenet() -> keras.Model:
    def normalized(x: keras.KerasTensor, conv: layers.Layer, relu: bool = True) -> keras.KerasTensor:
        x = layers.BatchNormalization(momentum=0.9)(conv(x))
        return layers.ReLU(6.0)(x) if relu else x

    images = keras.Input((28, 28, 1), name="images")
    x = normalized(images, layers.Conv2D(16, 3, strides=2, padding="same", use_bias=False))
    for filters, stride in [(24, 2), (24, 1), (48, 2)]:
        y = normalized(x, layers.Conv2D(3 * x.shape[-1], 1, use_bias=False))
        y = normalized(y, layers.DepthwiseConv2D(3, strides=stride, padding="same", use_bias=False))
        y = normalized(y, layers.Conv2D(filters, 1, use_bias=False), relu=False)
        x = x + y if stride == 1 else y
    x = normalized(x, layers.Conv2D(192, 1, use_bias=False))
    return keras.Model(images, layers.Dense(10, name="logits")(layers.GlobalAveragePooling2D()(x)), name=_NAME)


def _train(
    model: keras.Model, data: Split, epochs: int, rate: float, callbacks: list[keras.callbacks.Callback]
) -> None:
    decay = keras.optimizers.schedules.CosineDecay(rate, epochs * len(data[0]) // _BATCH_SIZE)
    model.compile(keras.optimizers.Adam(decay), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(*data, batch_size=_BATCH_SIZE, epochs=epochs, callbacks=callbacks, verbose=2)


def _accuracy(model: keras.Model, data: Split) -> str:
    return f"{np.mean(model.predict(data[0], batch_size=250, verbose=0).argmax(-1) == data[1]):.1%}"


def _check_output(folder: Path) -> None:
    for format in _FORMATS:
        check_destination(folder / FILE_NAMES[format], FORMATS[format].is_folder)
    file = folder / "model.keras"
    # Keras stores a model's config uncompressed.
    if file.exists() and not mentions(file, f'"name": "{_NAME}"'.encode()):
        raise QATError(f"{file} exists, and is not known to be the demo's. Choose another --output, or delete it.")


def run(options: argparse.Namespace) -> None:
    folder = options.output.expanduser()
    _check_output(folder)
    keras.utils.set_random_seed(0)
    train, test = load_sample()

    stage(f"Training a float model on {len(train[0]):,} images")
    model = small_mobilenet()
    _train(model, train, options.epochs, 5e-3, [])

    stage(f"Quantizing to {options.scheme}")
    qmodel = qat.quantize(model, options.scheme, calibration_data=train[0][:512])
    sizes = qat.summary(qmodel)
    packed = f"{decimal(sizes.size_bytes)} of weights"
    rows = [
        ["float", _accuracy(model, test), f"{decimal(sizes.float_bytes)} of weights"],
        [f"{options.scheme}, calibrated", _accuracy(qmodel, test), packed],
    ]

    stage("Fine-tuning")
    _train(qmodel, train, max(options.epochs // 4, 1), 1e-3, [qat.callbacks.QuantizationSchedule()])
    rows.append([f"{options.scheme}, after QAT", _accuracy(qmodel, test), packed])

    notes = []
    for format, packages in _FORMATS.items():
        if packages and not any(map(importlib.util.find_spec, packages)):
            notes.append(f"No {format} export. {how_to_install(FORMATS[format].extra)}")
            continue
        doing(f"Exporting {format}")
        report = qat.export(qmodel, folder / FILE_NAMES[format], format=format, validation_data=test)
        print(f"\n{report}")
        accuracy = "not run: no GPU for it" if report.not_checked else f"{report.accuracy:.1%}"
        rows.append([f"exported {format}", accuracy, f"{decimal(report.size_bytes)} on disk"])
    save_model(qmodel, folder / "model.keras")

    print(f"\n{text_table(['Model', 'Accuracy', 'Size'], rows)}")
    print(*notes, f"Accuracy is on {len(test[0]):,} test images. The files are in {folder}.", sep="\n")
