"""Models that 8 bits ruin, each with its data and with the model that a remedy in words asks for."""

import contextlib
import warnings

import keras
import numpy as np
from keras import layers

import qat_plugin as qat

SPREADS, MEANS = np.float32([400, 12, 0.3]), np.float32([1200, 40, 0.5])


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


@contextlib.contextmanager
def alarms():
    """Collects the text of each warning of damage."""
    found = []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in seen if each.category is qat.QATWarning and "damages" in str(each.message)]


def quantized(model, x, scheme="w8a8", **options):
    """The model, and its one alarm or None."""
    with alarms() as found:
        qmodel = qat.quantize(model, scheme, calibration_data=x, **options)
    assert len(found) <= 1
    return qmodel, next(iter(found), None)


def alarm_of_int8_ends(model, x, folder, scheme="w8a8"):
    """The ends stay in float and raise no alarm, until `int8_io` rounds them."""
    qmodel, alarm = quantized(model, x, scheme, target="litert")
    assert alarm is None
    with alarms() as found:
        qat.export(qmodel, folder / "model.tflite", format="litert", validation_data=x, int8_io=True, allow_damage=True)
    assert len(found) == 1
    return found[0]


def off(expected, actual):
    """The error of the worst channel, against that channel's spread."""
    expected, actual = (np.reshape(values, (-1, values.shape[-1])) for values in (expected, actual))
    return float(np.max(np.sqrt(np.square(expected - actual).mean(0)) / expected.std(0)))


def mends(qmodel):
    return {row.name: row.mend.change for row in qat.summary(qmodel).rows if row.mend}


def outlier_token(factor=200):
    """One position of a hidden tensor is so many times the rest, and the output leaves it out."""
    gamma = keras.initializers.Constant(np.where(np.arange(8) == 0, factor, 1))
    gain = layers.BatchNormalization(axis=1, gamma_initializer=gamma, name="gain", trainable=False)
    stack = keras.Input((8, 6)), layers.Dense(16), gain, layers.Dense(3, name="last"), layers.Cropping1D((1, 0))
    return keras.Sequential(stack), normal(64, 8, 6)


def detector():
    """Returns the model, the one with separate outputs, and data."""
    images = keras.Input((8, 8, 3))
    boxes = layers.Rescaling(640.0, name="pixels")(layers.Conv2D(4, 1, activation="sigmoid", name="boxes")(images))
    scores = layers.Conv2D(3, 1, activation="sigmoid", name="scores")(images)
    joined = layers.Concatenate(name="detections")([boxes, scores])
    return keras.Model(images, joined), keras.Model(images, [boxes, scores]), normal(16, 8, 8, 3)


def with_a_kernel_behind(model):
    """No end that could stay in float then holds the damage."""
    each = layers.DepthwiseConv2D(1, depthwise_initializer="ones", use_bias=False, name="each")
    return keras.Model(model.input, each(model.output))


def tabular():
    """Returns the model, the one without its Normalization layer, and raw data."""
    head = [layers.Dense(32, activation="relu", name="hidden"), layers.Dense(1, name="price")]
    scale = layers.Normalization(mean=MEANS, variance=SPREADS**2)
    model = keras.Sequential([keras.Input((3,), name="raw"), scale, *head])
    return model, keras.Sequential([keras.Input((3,)), *head]), normal(512, 3) * SPREADS + MEANS


def pre_norm_transformer():
    """Two channels of the stream are 300 times the others, and each norm's gamma mutes them."""
    outliers = np.float32([300, -300] + [0] * 30)

    def norm(x):
        return layers.LayerNormalization(gamma_initializer=keras.initializers.Constant(75.0 * (outliers == 0)))(x)

    tokens = keras.Input((6, 8))
    x = layers.Dense(32, bias_initializer=keras.initializers.Constant(outliers), name="embedding")(tokens)
    for block in range(2):
        y = norm(x)
        x = layers.Add(name=f"attended_{block}")([x, layers.MultiHeadAttention(2, 8, name=f"attention_{block}")(y, y)])
        y = layers.Dense(32)(layers.Dense(32, activation="gelu")(norm(x)))
        x = layers.Add(name=f"mixed_{block}")([x, y])
    return keras.Model(tokens, layers.Dense(4)(norm(x)[:, 0])), normal(64, 6, 8)
