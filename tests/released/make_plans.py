"""Write the samples of what format 3 records or plans otherwise. It was run with format version 2."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

import qat_plugin as qat
from tests.released.samples import samples_in

FOLDER = Path(__file__).with_name("plans_2")
X = np.random.default_rng(0).normal(size=(8, 3, 4)).astype("float32")


def composite():
    """With each kind of layer that is split, and an output whose name needs a carrier."""
    inputs = keras.Input((3, 4), name="x")
    x = layers.SeparableConv1D(4, 1, activation="swish", name="separable")(inputs)
    x = layers.Add(name="sum")([x, inputs, layers.MultiHeadAttention(1, 2, name="attention")(x, x)])
    return keras.Model(inputs, layers.Conv1D(2, 1, activation="relu", name="out")(x))


def pre_norm():
    """With a kernel that reads the stream too."""
    inputs = keras.Input((3, 4), name="x")
    x, sums = layers.Dense(4, name="embedding")(inputs), []
    for block in "ab":
        y = layers.Dense(4, name=f"{block}_dense")(layers.LayerNormalization(name=f"{block}_norm")(x))
        x = layers.Add(name=f"{block}_sum")([x, y])
        sums.append(x)
    side = layers.Dense(4, name="side")(sums[0])
    x = layers.Concatenate(name="both")([side, layers.LayerNormalization(name="norm")(x)])
    return keras.Model(inputs, layers.Dense(4, name="out")(x))


def normalized():
    stack = layers.Conv1D(4, 1), layers.BatchNormalization(momentum=0.1), layers.Dense(4)
    return keras.Sequential([keras.Input((3, 4)), *stack])


def gated():
    """It has as many quantizers with weights for litert as for onnxruntime."""
    return keras.Sequential([keras.Input((3, 4)), layers.Dense(4, "sigmoid"), layers.Dense(4)])


CALLS = {
    "stream_tensorrt": (pre_norm, qat.Scheme(weight_bits=7, activation_bits=7), "tensorrt"),
    "stream_onnxruntime": (pre_norm, "w8a8", "onnxruntime"),
    "one_step": (normalized, qat.Scheme(weight_bits=4, per_channel=False), "litert"),
}


def compiled(name):
    build, scheme, target = CALLS[name]
    qmodel = qat.quantize(build(), scheme, target=target)
    qmodel.compile(keras.optimizers.Adam(1e-2), "mse")
    return qmodel


def expected(name):
    with np.load(FOLDER / "outputs.npz") as arrays:
        return arrays[name]


if __name__ == "__main__":
    with samples_in(FOLDER, X) as samples:
        model = composite()
        qat.quantize(model, target="onnxruntime", calibration_data=X).save(FOLDER / "composite.keras")
        samples.outputs["float"] = model(X)
        for name in CALLS:
            qmodel = compiled(name)
            qmodel.fit(X, X, epochs=3, verbose=0)
            samples.add(name, qmodel, whole=True)
            if name.startswith("stream"):
                qmodel.optimizer = None
                keras.Sequential([keras.Input((3, 4)), qmodel]).save_weights(FOLDER / f"{name}_nested.weights.h5")
        for target in "litert", "onnxruntime":
            qmodel = qat.quantize(gated(), target=target, calibration_data=X)
            qmodel.save_weights(FOLDER / f"gated_{target}.weights.h5")
