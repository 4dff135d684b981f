"""The models that the TF-TRT tests send through each route."""

import functools
import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import keras
import numpy as np
from keras import layers

import qat_plugin as qat
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import layers_of

RELEASED = Path(__file__).parents[2] / "released"
TOPOLOGIES = ["conv", "matmul", "two_convs_add", "two_inputs_add", "conv_pool", "conv_pool_conv"]
LAYOUTS = ["channels_last", "channels_first"]


@dataclass(frozen=True)
class Variant:
    bias: bool
    epilogue: str
    quantizers: str
    final: bool

    def __str__(self):
        bias, end = "bias" if self.bias else "nobias", "final" if self.final else "open"
        return f"{bias}_{self.epilogue}_{self.quantizers}_{end}"


VARIANTS = [
    Variant(*values)
    for values in itertools.product([True, False], ["plain", "relu", "norm"], ["inputs", "outputs"], [False, True])
]


def data_for(model, count=4):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(count, *tensor.shape[1:])).astype("float32") for tensor in model.inputs]
    return arrays[0] if len(arrays) == 1 else arrays


def with_random_statistics(model):
    """As trained models have: biases, and channels of very different scale and of either sign."""
    rng = np.random.default_rng(1)
    for variable in model.weights:
        if variable.name in ("bias", "beta", "moving_mean"):
            variable.assign(rng.normal(0, 0.2, variable.shape))
        elif variable.name == "gamma":
            variable.assign(rng.uniform(0.3, 1.5, variable.shape) * rng.choice([-1, 1], variable.shape))
        elif variable.name == "kernel":
            variable.assign(variable.numpy() * rng.uniform(0.1, 2, variable.shape[-1]))
    return model


def _branch(topology, layout, variant, inputs):
    names = (f"{variant}.{i}" for i in itertools.count())

    def weighted(x):
        options = {"use_bias": variant.bias, "name": next(names)}
        if topology == "matmul":
            x = layers.Dense(4, **options)(x)
        else:
            x = layers.Conv2D(4, 3, padding="same", data_format=layout, **options)(x)
        if variant.epilogue == "norm":
            x = layers.BatchNormalization(1 if layout == "channels_first" else -1, name=f"{next(names)}.norm")(x)
        return x if variant.epilogue == "plain" else layers.ReLU(name=f"{next(names)}.relu")(x)

    x = weighted(inputs[0])
    if topology.endswith("add"):
        x = layers.Add(name=f"add.{variant}")([x, weighted(inputs[-1])])
    if "pool" in topology:
        x = layers.MaxPooling2D(data_format=layout, name=f"pool.{variant}")(x)
    return weighted(x) if topology == "conv_pool_conv" else x


def _crossed(topology, layout):
    shape = (3, 6, 6) if layout == "channels_first" else (6, 6, 3)
    inputs = [keras.Input(shape[1:] if topology == "matmul" else shape) for _ in range(1 + ("inputs" in topology))]
    outputs = {}
    for variant in VARIANTS:
        if variant.final:
            outputs[str(variant)] = layers.Identity(name=f"final.{variant}")(
                outputs[str(replace(variant, final=False))]
            )
        else:
            outputs[str(variant)] = _branch(topology, layout, variant, inputs)
    return keras.Model(inputs if len(inputs) > 1 else inputs[0], outputs)


_OUTPUT_RULES = [qat.Rule("final.*", quantize_output=True), qat.Rule("*_outputs_*.?", quantize_output=True)]


@functools.cache
def crossed(topology, layout):
    """Every variant of one case as a branch of one quantized model, which is far quicker than a model each."""
    if layout == "channels_last" or topology == "matmul":
        keras.utils.set_random_seed(0)
        qmodel = qat.quantize(with_random_statistics(_crossed(topology, layout)), rules=_OUTPUT_RULES)
        # Far quicker than calibrating, and some of these ranges clip.
        for index, quantizer in enumerate(layers_of(qmodel, Quantizer)):
            quantizer.set_scale(0.021 / (1.1 + index % 5) ** 0.5)
        return qmodel
    return twin_of(crossed(topology, "channels_last"), _crossed(topology, layout), _OUTPUT_RULES)


def twin_of(qmodel, model, rules=()):
    """`model` on the weights and ranges of its channels-last form, as a CPU may be unable to calibrate it."""
    twin = qat.quantize(model, rules=rules)
    twin.set_weights(qmodel.get_weights())
    return twin


def channels_first(arrays):
    return keras.tree.map_structure(lambda x: np.moveaxis(x, -1, 1), arrays)


def _stack(shape, *stack):
    return lambda: keras.Sequential([keras.Input(shape), *(make() for make in stack)])


def _fan(shape, *makers):
    """The layers side by side on one input."""

    def build():
        x = keras.Input(shape)
        return keras.Model(x, [make()(x) for make in makers])

    return build


def _attention():
    x = keras.Input((5, 8))
    return keras.Model(x, layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x)))


def _reversed():
    """The first is how RGB becomes BGR."""
    x = keras.Input((6, 7, 3))
    y = layers.Conv2D(4, 1)(x[..., ::-1])
    views = y[:, 2::-1, :1:-2], y[:, ::-2, 1:, ::-1]
    return keras.Model(x, [layers.Conv2D(2, 2)(view) for view in views])


LAYER_KINDS = {
    "conv1d": _fan(
        (9, 4),
        lambda: layers.Conv1D(3, 3, strides=2, padding="same", activation="relu"),
        lambda: layers.Conv1D(3, 3, dilation_rate=2, padding="causal"),
        lambda: layers.Conv1D(6, 2, groups=2),
        lambda: layers.DepthwiseConv1D(3, strides=2, depth_multiplier=2),
        lambda: layers.Conv1DTranspose(3, 3, strides=2),
    ),
    "conv2d": _fan(
        (7, 8, 4),
        lambda: layers.Conv2D(3, (3, 2), strides=(2, 1), activation="hard_swish"),
        lambda: layers.Conv2D(3, 3, dilation_rate=2, padding="same", activation="softmax"),
        lambda: layers.Conv2D(6, 3, groups=2, padding="same"),
        lambda: layers.Conv2D(8, 3, groups=4),
        lambda: layers.SeparableConv2D(3, 3),
    ),
    "depthwise": _fan(
        (7, 8, 4),
        lambda: layers.DepthwiseConv2D(3, depth_multiplier=2, padding="same", activation="relu6"),
        lambda: layers.DepthwiseConv2D(3, strides=2, padding="same"),
        lambda: layers.DepthwiseConv2D(3, dilation_rate=2, padding="same"),
    ),
    # More channels than one slice takes, and not a multiple of it.
    "wide_groups": _fan(
        (4, 4, 70),
        lambda: layers.DepthwiseConv2D(3, depth_multiplier=2, padding="same", activation="relu"),
        lambda: layers.Conv2D(28, 3, strides=(2, 1), groups=14),
        lambda: keras.Sequential([layers.Dense(132), layers.Conv2D(4, 1, groups=2)]),
    ),
    "transposed": _fan(
        (4, 5, 3),
        lambda: layers.Conv2DTranspose(2, 3, strides=2, padding="same", activation="relu"),
        lambda: layers.Conv2DTranspose(2, (4, 1), strides=(2, 3)),
        lambda: layers.Conv2DTranspose(2, 3, strides=2, padding="same", output_padding=1),
        lambda: layers.Conv2DTranspose(2, 3, strides=2, output_padding=1),
    ),
    "conv3d": _fan(
        (5, 4, 4, 4),
        lambda: layers.Conv3D(3, 3, padding="same"),
        lambda: layers.Conv3D(4, (2, 3, 1), strides=2, padding="same", groups=2),
        lambda: layers.Conv3D(3, (1, 2, 2)),
        lambda: layers.Conv3DTranspose(2, 3, strides=2, padding="same"),
    ),
    "dense": _stack(
        (2, 3, 2, 4),
        lambda: layers.Dense(4, activation="tanh"),
        lambda: layers.Reshape((3, 4, 4)),
        lambda: layers.Dense(4, activation="gelu"),
        lambda: layers.BatchNormalization(),
        lambda: layers.Reshape((6, 8)),
        lambda: layers.Dense(3),
        lambda: layers.Flatten(),
        lambda: layers.Dense(5, activation="softmax"),
    ),
    "einsum": _fan(
        (3, 4),
        lambda: layers.EinsumDense("abc,dce->abed", (3, 2, 5), bias_axes="ed", activation="relu"),
        lambda: layers.EinsumDense("abc,cbd->abd", (3, 5), bias_axes="bd"),
        lambda: layers.EinsumDense("...c,cd->...d", 5),
    ),
    "attention": _attention,
    "reversed": _reversed,
}


def small_net():
    stack = _stack(
        (8, 8, 3),
        lambda: layers.Conv2D(8, 3, name="stem"),
        lambda: layers.BatchNormalization(),
        lambda: layers.ReLU(),
        lambda: layers.ZeroPadding2D(),
        lambda: layers.DepthwiseConv2D(3, depth_multiplier=2, name="depthwise"),
        lambda: layers.GlobalAveragePooling2D(),
        lambda: layers.Dense(5, name="head"),
    )
    return with_random_statistics(stack())


SCHEMES = {
    **{name: name for name in ("w8a8", "w4a8", "w4a4", "w8", "w4")},
    "per_tensor": qat.Scheme(per_channel=False),
    "full_range": qat.Scheme(narrow_range=False),
}


def quantized(model, scheme="w8a8", rules=()):
    return qat.quantize(model, scheme, rules=rules, calibration_data=data_for(model))


def bare_add():
    """Two quantized inputs into an add, and no weights at all."""
    inputs = [keras.Input((4, 4, 3)) for _ in range(2)]
    model = keras.Model(inputs, layers.Add()([layers.Identity()(x) for x in inputs]))
    return quantized(model, rules=[qat.Rule("*", quantize_output=True)])


APPLICATIONS = {
    "MobileNet": {"alpha": 0.25},
    "MobileNetV2": {"alpha": 0.35},
    "MobileNetV3Small": {"include_preprocessing": False},
    "ResNet50": {},
}


def application(name, last_layer=None):
    """With batch norm fitted to the data: on its initial statistics the signal dies out, and any graph matches."""
    model = getattr(keras.applications, name)(
        input_shape=(32, 32, 3), weights=None, classes=10, classifier_activation=None, **APPLICATIONS[name]
    )
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
            # Mostly above the ReLU's knee, or an untrained network would blow rounding up into noise.
            layer.beta.assign(layer.beta + 2)
    if last_layer:
        pooled = layers.GlobalAveragePooling2D()(model.get_layer(last_layer).output)
        model = keras.Model(model.input, layers.Dense(10)(pooled))
    qmodel = qat.quantize(model)
    qmodel(data_for(model), training=True)
    return qmodel
