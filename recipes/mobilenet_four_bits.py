"""MobileNet at W4A8 or W4A4, taught by its float model, to a LiteRT file with packed 4-bit weights."""

import argparse
from pathlib import Path

import keras

import qat_plugin as qat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("imagenet", help="a folder of train and val class folders, or of TFRecords")
parser.add_argument("--scheme", default="w4a8", choices=["w4a8", "w4a4"])
parser.add_argument("--output", type=Path, default=Path("mobilenet"))
parser.add_argument("--weights", default="imagenet", help="or a file")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--first-label", type=int, help="1, for a part of the TFRecords")
options = parser.parse_args()

shape = (options.size, options.size, 3)
model = keras.applications.MobileNet(shape, weights=options.weights)
images = qat.data.load_images(
    options.imagenet,
    shape,
    preprocessing="tf",
    resize="crop",
    augment="crop",
    batch_size=options.batch_size,
    classes=1000,
    first_label=options.first_label,
)

# Depthwise kernels hold 1% of the weights and nine values a channel, so 8 bits there cost next to nothing.
rules = [qat.Rule(keras.layers.DepthwiseConv2D, weight_bits=8)]
qmodel = qat.quantize(model, options.scheme, rules=rules, calibration_data=images.calibration, target="litert")
rate = keras.optimizers.schedules.CosineDecay(1e-4, options.epochs * len(images.train))
qmodel.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [
    qat.callbacks.Distillation(model),
    qat.callbacks.QuantizationSchedule(),
    keras.callbacks.BackupAndRestore(options.output / "backup"),
]
qmodel.fit(images.train, validation_data=images.validation, epochs=options.epochs, callbacks=callbacks, shuffle=False)
qmodel.save(options.output / "model.keras")

print(qat.export(qmodel, options.output / "model.tflite", format="litert", validation_data=images.validation))
