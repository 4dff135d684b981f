"""Fine-tune on every GPU of this machine or, with TF_CONFIG set, on several machines.

Start the same command on each worker. Only the chief writes to the output folder.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import qat_plugin as qat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a trained classifier, as .keras or .h5")
parser.add_argument("data", type=Path, help="an .npz file of preprocessed inputs x and class numbers y")
parser.add_argument("output", type=Path)
parser.add_argument("--scheme", default="w8a8")
parser.add_argument("--dtype-policy", help="mixed_float16 on most GPUs")
parser.add_argument("--logits", action="store_true", help="the model has no softmax at its end")
parser.add_argument("--batch-size", type=int, default=256, help="over all workers")
parser.add_argument("--epochs", type=int, default=3)
options = parser.parse_args()

strategy = qat.distribute.strategy()
with np.load(options.data) as arrays:
    x, y = arrays["x"], arrays["y"]
# Every worker shuffles alike and takes its own part of each batch.
train = (
    tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), seed=0).batch(options.batch_size, drop_remainder=True)
)
model = qat.load_model(options.model, compile=False)

with strategy.scope():
    qmodel = qat.quantize(model, options.scheme, calibration_data=x, dtype_policy=options.dtype_policy)
    rate = keras.optimizers.schedules.CosineDecay(1e-4, options.epochs * len(train))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=options.logits)
    qmodel.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"], jit_compile=False)
qmodel.fit(train, epochs=options.epochs, callbacks=[qat.callbacks.QuantizationSchedule()], shuffle=False, verbose=2)

if qat.distribute.is_chief():
    print(qat.export(qmodel, options.output / "saved_model", format="saved_model", validation_data=(x[:512], y[:512])))
    qmodel.save(options.output / "model.keras")
