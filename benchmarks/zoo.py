"""Take each of twelve keras.applications models through the whole job, and print a table.

Exits with 1 if any step fails for any model.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

import qat_plugin as qat
from qat_plugin.tables import text_table

MODELS = [
    "MobileNet",
    "MobileNetV2",
    "MobileNetV3Small",
    "ResNet50",
    "ResNet50V2",
    "EfficientNetB0",
    "EfficientNetV2B0",
    "DenseNet121",
    "InceptionV3",
    "Xception",
    "NASNetMobile",
    "ConvNeXtTiny",
]
HEADER = ["Model", "Kernels", "Off float", "Reloads", "ONNX off Keras", "Int8 in engine"]


def smooth_images(count: int, size: int) -> np.ndarray:
    coarse = np.random.default_rng(0).uniform(0, 255, (count, 4, 4, 3)).astype("float32")
    return np.asarray(keras.ops.image.resize(coarse, (size, size)))


def stand_in_for_trained(name: str, images: np.ndarray, classes: int = 100) -> keras.Model:
    """Random kernels with fitted batch-norm statistics: fresh ones would let the signal die out."""
    model = getattr(keras.applications, name)(weights=None, input_shape=images.shape[1:], classes=classes)
    model.layers[-1].activation = keras.activations.linear
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            # At zero, a deep random ReLU net amplifies any disturbance, as no trained one does.
            layer.beta.assign(layer.beta + 1.5)
        elif type(layer).__name__ == "LayerScale":
            layer.gamma.assign(layer.gamma + 0.2)
    model(images, training=True)
    return model


def take(name: str, size: int, folder: Path) -> list[str]:
    keras.utils.set_random_seed(0)
    images = smooth_images(32, size)
    model = stand_in_for_trained(name, images)
    qmodel = qat.quantize(model, calibration_data=images)
    expected = np.asarray(model(images))
    error = np.linalg.norm(qmodel(images) - expected) / np.linalg.norm(expected)

    qmodel.compile(keras.optimizers.SGD(1e-6), "mse", run_eagerly=True)
    if not np.isfinite(qmodel.train_on_batch(images, expected)):
        raise ValueError("the training step's loss is not finite")
    qmodel.save(folder / "model.keras")
    np.testing.assert_array_equal(qat.load_model(folder / "model.keras")(images), qmodel(images))

    kernels = sum(row.weight_bits is not None for row in qat.summary(qmodel).rows)
    report = qat.export(qmodel, folder / "model.engine", format="tensorrt", validation_data=images)
    if left := [
        layer for layer in qmodel.layers if hasattr(layer, "kernel") and layer.name not in report.integer_layers
    ]:
        raise ValueError(f"{left[0].name} is in float")
    figures = f"{error:.1%}", "exactly", f"{report.relative_error:.1%}"
    return [name, str(kernels), *figures, str(len(report.integer_layers))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="names in keras.applications")
    parser.add_argument("--size", type=int, default=75, help="of the images (default: 75)")
    options = parser.parse_args()
    keras.config.disable_interactive_logging()
    rows = []
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            try:
                rows.append(take(name, options.size, Path(folder)))
            except Exception as error:
                print(f"{name} failed: {error}", file=sys.stderr)
        keras.backend.clear_session()
    print(text_table(HEADER, rows))
    return int(len(rows) < len(options.models))


if __name__ == "__main__":
    sys.exit(main())
