"""Fine-tune on every GPU of this machine or, with TF_CONFIG set, on several machines.

Start the same command on each worker. Only the chief writes to the output folder.
"""

import argparse
from pathlib import Path

import keras

import qat_plugin as qat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a trained classifier, as .keras or .h5")
parser.add_argument("data", type=Path, help="a folder of class folders or of TFRecords, or an .npz file of x and y")
parser.add_argument("output", type=Path)
parser.add_argument("--preprocessing", help="raw, unit, tf, torch or caffe; an .npz file is raw unless you say")
parser.add_argument("--scheme", default="w8a8")
parser.add_argument("--dtype-policy", help="mixed_float16 on most GPUs")
parser.add_argument("--logits", action="store_true", help="the model has no softmax at its end")
parser.add_argument("--batch-size", type=int, default=256, help="over all workers")
parser.add_argument("--epochs", type=int, default=3)
options = parser.parse_args()

strategy = qat.distribute.strategy()
model = qat.load_model(options.model, compile=False)
# An .npz file is ready for the model, and none of it is held out. Images are cropped as for ImageNet.
as_stored = {"preprocessing": options.preprocessing or "raw", "first_label": 0, "validation_data": options.data}
cropped = {"preprocessing": options.preprocessing, "resize": "crop", "augment": "crop"}
# With one seed, every worker shuffles alike, and takes its own part of each batch.
images = qat.data.load_images(
    options.data,
    model.inputs[0].shape[1:],
    batch_size=options.batch_size,
    classes=model.outputs[0].shape[-1],
    **(cropped if options.data.is_dir() else as_stored),
)

with strategy.scope():
    qmodel = qat.quantize(model, options.scheme, calibration_data=images.calibration, dtype_policy=options.dtype_policy)
    rate = keras.optimizers.schedules.CosineDecay(1e-4, options.epochs * len(images.train))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=options.logits)
    qmodel.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"], jit_compile=False)
schedule = qat.callbacks.QuantizationSchedule()
qmodel.fit(images.train, epochs=options.epochs, callbacks=[schedule], shuffle=False, verbose=2)

if qat.distribute.is_chief():
    print(qat.export(qmodel, options.output / "saved_model", format="saved_model", validation_data=images.validation))
    qmodel.save(options.output / "model.keras")
