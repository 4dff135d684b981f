"""MobileNetV2 at W8A8, to an INT8 TensorRT engine."""

import argparse
from pathlib import Path

import keras

import qat_plugin as qat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("imagenet", help="a folder of train and val class folders, or of TFRecords")
parser.add_argument("--output", type=Path, default=Path("mobilenet_v2"))
parser.add_argument("--weights", default="imagenet", help="or a file")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--first-label", type=int, help="1, for a part of the TFRecords")
options = parser.parse_args()

shape = (options.size, options.size, 3)
model = keras.applications.MobileNetV2(shape, weights=options.weights)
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

qmodel = qat.quantize(model, "w8a8", calibration_data=images.calibration)
rate = keras.optimizers.schedules.CosineDecay(1e-5, options.epochs * len(images.train))
qmodel.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [qat.callbacks.QuantizationSchedule(), keras.callbacks.BackupAndRestore(options.output / "backup")]
qmodel.fit(images.train, validation_data=images.validation, epochs=options.epochs, callbacks=callbacks, shuffle=False)
qmodel.save(options.output / "model.keras")

engine = options.output / "model.engine"
print(qat.export(qmodel, engine, format="tensorrt", batch_size=(1, 8, 32), validation_data=images.validation))
