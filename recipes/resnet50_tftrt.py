"""ResNet-50 at W8A8, fine-tuned in loss-scaled float16, to a static INT8 TF-TRT engine.

The engine needs TensorFlow 2.17, TensorRT 8.6.1 and a GPU. Elsewhere pass --format tftrt_graph, and
run `qat-plugin build` on the result where you deploy it.
"""

import argparse
import os
from pathlib import Path

import keras

import qat_plugin as qat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("imagenet", help="a folder of train and val class folders, or of TFRecords")
parser.add_argument("--output", type=Path, default=Path("resnet50"))
parser.add_argument("--format", default="tftrt", choices=["tftrt", "tftrt_graph"])
parser.add_argument("--weights", default="imagenet", help="or a file")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--first-label", type=int, help="1, for a part of the TFRecords")
options = parser.parse_args()
# The engine is built in a second process, which needs GPU memory of its own.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

shape = (options.size, options.size, 3)
model = keras.applications.ResNet50(input_shape=shape, weights=options.weights)
images = qat.data.load_images(
    options.imagenet,
    shape,
    preprocessing="caffe",
    resize="crop",
    augment="crop",
    batch_size=options.batch_size,
    classes=1000,
    first_label=options.first_label,
)

qmodel = qat.quantize(model, "w8a8", calibration_data=images.calibration, dtype_policy="mixed_float16")
rate = keras.optimizers.schedules.CosineDecay(1e-3, options.epochs * len(images.train))
optimizer = qat.LossScaleOptimizer(keras.optimizers.SGD(rate, momentum=0.9))
qmodel.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [
    qat.callbacks.QuantizationSchedule(),
    qat.callbacks.LossScaleMonitor(),
    keras.callbacks.BackupAndRestore(options.output / "backup"),
    keras.callbacks.ModelCheckpoint(options.output / "model.keras"),
    # As a callback, it finds out before the first step whether this machine can build the engine.
    qat.callbacks.ExportModel(
        options.output / options.format, format=options.format, batch_size=(1, 8, 8), validation_data=images.validation
    ),
]
qmodel.fit(images.train, validation_data=images.validation, epochs=options.epochs, callbacks=callbacks, shuffle=False)
