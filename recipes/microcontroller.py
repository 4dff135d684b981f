"""Train a small GRU classifier, quantize it, fine-tune it, and write it as a C header for LiteRT Micro.

It reads the package's sample images one row at a time, as it would read a sensor, so it downloads nothing.
"""

import argparse
from pathlib import Path

import keras
from keras import layers

import qat_plugin as qat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default=Path("microcontroller"))
parser.add_argument("--units", type=int, default=32, help="the size of the GRU's state")
parser.add_argument("--float-epochs", type=int, default=15)
parser.add_argument("--epochs", type=int, default=2, help="of fine-tuning, when quantized")
options = parser.parse_args()

BATCH_SIZE = 64
# An image becomes 28 time steps of 28 values.
train, test = ((images[..., 0], labels) for images, labels in qat.data.load_sample())


def fit(trainee: keras.Model, rate: float, epochs: int, callbacks: list[keras.callbacks.Callback]) -> None:
    decay = keras.optimizers.schedules.CosineDecay(rate, epochs * len(train[0]) // BATCH_SIZE)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    trainee.compile(keras.optimizers.Adam(decay), loss, metrics=["accuracy"])
    trainee.fit(*train, batch_size=BATCH_SIZE, epochs=epochs, callbacks=callbacks, verbose=2)


rows = keras.Input((28, 28), name="rows")
model = keras.Model(rows, layers.Dense(10, name="logits")(layers.GRU(options.units, name="gru")(rows)))
fit(model, 2e-2, options.float_epochs, [])
_, float_accuracy = model.evaluate(*test, verbose=0)

# With a device, quantize tries an export, and warns before any fine-tuning if the device cannot run a layer.
qmodel = qat.quantize(model, "w8a8", calibration_data=train[0][:512], device="micro")
fit(qmodel, 2e-4, options.epochs, [qat.callbacks.QuantizationSchedule()])

# The file runs in LiteRT Micro's interpreter on this machine, which gives its accuracy and the memory it needs.
exported = qat.export(qmodel, options.output / "model.h", device="micro", validation_data=test)
print(exported)
print(f"Accuracy: {float_accuracy:.1%} in float, and {exported.accuracy:.1%} in LiteRT Micro")
print("Flash, for the model:", exported.details["Flash"])
print("Arena, in RAM:", exported.details["Arena"])
