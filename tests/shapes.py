"""Tiny models of every shape that `quantize` has to take, with the number of kernels in each."""

import keras
from keras import layers, ops

from tests.support import skip_unless_channels_first_runs

SHAPES = {}
serializable = keras.saving.register_keras_serializable(package="tests")


def shape(kernels):
    def register(build):
        SHAPES[build.__name__] = build, kernels
        return build

    return register


def chain(input_shape, *stack, **options):
    x = inputs = keras.Input(input_shape, **options)
    for layer in stack:
        x = layer(x)
    return keras.Model(inputs, x)


def backbone(name="backbone"):
    x = inputs = keras.Input((None, None, 3))
    x = layers.ReLU()(layers.BatchNormalization(name="bn")(layers.Conv2D(8, 3, name="conv")(x)))
    return keras.Model(inputs, layers.Dropout(0.1)(x), name=name)


@shape(3)
def nested_twice_and_frozen():
    base = backbone()
    base.trainable = False
    middle = keras.Sequential([keras.Input((8, 8, 3)), base, layers.Conv2D(4, 1, name="conv")], name="middle")
    inputs = keras.Input((8, 8, 3))
    x = layers.BatchNormalization(name="bn")(layers.GlobalMaxPooling2D()(middle(inputs, training=False)))
    return keras.Model(inputs, keras.Sequential([layers.Dense(3, name="conv")], name="head")(x))


@shape(3)
def called_twice_on_different_ranges():
    inputs, shared = keras.Input((8,)), layers.Dense(8)
    small = layers.BatchNormalization()(shared(inputs * 0.01))
    large = layers.BatchNormalization()(shared(layers.Dense(8)(inputs) * 100.0))
    return keras.Model(inputs, [layers.Dense(2)(small), large])


@shape(2)
def siamese():
    a, b, base = keras.Input((6, 6, 3)), keras.Input((6, 6, 3)), backbone()
    return keras.Model([a, b], layers.Dense(2)(layers.Flatten()(base(a) - base(b, training=False))))


@shape(2)
def layer_shared_with_a_nested_model():
    shared, inputs = layers.Dense(4), keras.Input((4,))
    return keras.Model(inputs, layers.Dense(2)(chain((4,), shared)(shared(inputs))))


@shape(4)
def dicts_in_and_out():
    inputs = {"image": keras.Input((6, 6, 3), name="image"), "extra": keras.Input((4,), name="extra")}
    pooled = layers.GlobalAveragePooling2D()(layers.Conv2D(4, 3)(inputs["image"]))
    x = layers.Concatenate()([pooled, layers.Dense(4)(inputs["extra"])])
    return keras.Model(inputs, {"kind": layers.Dense(3)(x), "box": layers.Dense(4)(x)})


@shape(4)
def hard_swish_and_squeeze_excite():
    inputs = keras.Input((8, 8, 3))
    x = layers.Conv2D(8, 3)(layers.Rescaling(0.5, 0.1)(inputs))
    x = x * ops.relu6(x + 3) / 6
    gate = layers.Conv2D(4, 1, activation="relu")(layers.GlobalAveragePooling2D(keepdims=True)(x))
    x = x * layers.Conv2D(8, 1, activation="hard_sigmoid")(gate)
    return keras.Model(inputs, layers.Dense(3)(ops.mean(x[:, 1:], axis=(1, 2))))


@serializable
def squash(x):
    return ops.tanh(x) * 2


@shape(2)
def with_lambda():
    return chain((6,), layers.Dense(8), layers.Lambda(squash), layers.Dense(3))


@shape(3)
def free_height_and_width():
    return chain(
        (None, None, 3),
        layers.Conv2D(8, 3, strides=2, padding="same"),
        layers.MaxPooling2D(),
        layers.DepthwiseConv2D(3, padding="same", dilation_rate=2),
        layers.Conv2DTranspose(4, 3, strides=2, padding="same"),
    )


@shape(3)
def channels_first():
    skip_unless_channels_first_runs()
    first = {"data_format": "channels_first"}
    return chain(
        (3, 8, 8),
        layers.Conv2D(8, 3, **first),
        layers.BatchNormalization(axis=1),
        layers.ReLU(),
        layers.ZeroPadding2D(**first),
        layers.Conv2D(4, 3, **first),
        layers.GlobalAveragePooling2D(**first),
        layers.Dense(3),
    )


@shape(3)
def masked_sequence():
    embedding = layers.Embedding(5, 8, mask_zero=True)
    return chain((7,), embedding, layers.Dense(8), layers.GlobalAveragePooling1D(), layers.Dense(3), dtype="int32")


@shape(6)
def masked_attention():
    tokens = keras.Input((7,), dtype="int32")
    x = layers.Embedding(5, 8, mask_zero=True, embeddings_initializer="he_normal")(tokens)
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)]))
    return keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))


@shape(4)
def cross_attention_with_scores():
    query, value = keras.Input((5, 8)), keras.Input((6, 4))
    attention = layers.MultiHeadAttention(2, 4, value_dim=6, dropout=0.1, output_shape=(3,))
    return keras.Model([query, value], list(attention(query=query, value=value, return_attention_scores=True)))


@shape(7)
def one_dimensional():
    return chain(
        (24, 4),
        layers.Conv1D(8, 3, padding="causal", dilation_rate=2, activation="relu"),
        layers.Conv1D(8, 3, groups=2),
        layers.BatchNormalization(),
        layers.DepthwiseConv1D(3, depth_multiplier=2),
        layers.AveragePooling1D(2),
        layers.SeparableConv1D(8, 3),
        layers.Conv1DTranspose(4, 3, strides=2),
        layers.Dense(3),
    )


@shape(6)
def two_dimensional():
    return chain(
        (14, 14, 4),
        layers.BatchNormalization(),
        layers.Conv2D(8, 3, groups=2, activation="relu"),
        layers.BatchNormalization(),
        layers.Conv2D(8, 3, dilation_rate=2, padding="same"),
        layers.ZeroPadding2D(((0, 1), (0, 1))),
        layers.SeparableConv2D(8, 3, strides=2, depth_multiplier=2, name="separable"),
        layers.BatchNormalization(),
        layers.Cropping2D(1),
        layers.Conv2DTranspose(6, 2, strides=2),
        layers.BatchNormalization(),
        layers.Dense(3),
    )


@shape(2)
def three_dimensional():
    stack = layers.Conv3D(4, 2), layers.BatchNormalization(), layers.MaxPooling3D(), layers.Conv3DTranspose(3, 2)
    return chain((5, 5, 5, 2), *stack)


@shape(4)
def einsum():
    return chain(
        (5, 8),
        layers.EinsumDense("abc,cde->abde", (5, 2, 4), bias_axes="de", activation="relu"),
        layers.EinsumDense("abcd,ecd->aeb", (6, 5)),
        layers.EinsumDense("...x,xy->...y", 8, bias_axes="y"),
        layers.EinsumDense("abc,bcd->abd", (6, 4)),
    )


@shape(9)
def segmentation_decoder():
    images = keras.Input((16, 16, 3))
    skips, x = [], images
    for filters in (4, 8):
        skips.append(x := layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
        x = layers.MaxPooling2D()(x)
    x = layers.Conv2D(8, 3, padding="same", activation="relu")(x)
    x = layers.Concatenate()([layers.Conv2DTranspose(8, 2, strides=2)(x), skips[1]])
    x = layers.UpSampling2D(interpolation="bilinear")(layers.SeparableConv2D(8, 3, padding="same")(x))
    x = layers.Conv2D(8, 3, padding="same")(layers.Concatenate()([x, skips[0]]))
    x = layers.Add()([x, layers.UpSampling2D()(layers.Conv2D(8, 1)(skips[1]))])
    return keras.Model(images, layers.Conv2D(3, 1, activation="softmax")(x))


@shape(3)
def convnext_block():
    stack = layers.Conv2D(8, 3, groups=8), layers.LayerNormalization(), layers.Dense(16, activation="gelu")
    return chain((6, 6, 8), *stack, layers.Dense(8))


@shape(4)
def recurrent():
    return chain((5, 4), layers.Conv1D(4, 2), layers.LSTM(4), layers.Dense(3))


@serializable
class Residual(keras.Layer):
    def __init__(self, filters, **kwargs):
        super().__init__(**kwargs)
        self.convs = [layers.Conv2D(filters, 3, padding="same", name=f"conv{i}") for i in range(2)]
        self.norm, self.dropout = layers.BatchNormalization(name="bn"), layers.Dropout(0.2)

    def call(self, x, training=None):
        y = self.dropout(ops.relu(self.norm(self.convs[0](x), training=training)))
        return layers.Add()([x, self.convs[1](y)])


@serializable
class Stage(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stem = keras.Sequential([layers.Conv2D(4, 1, name="conv")], name="stem")
        self.block = Residual(4, name="block")

    def call(self, x):
        return self.block(self.block(self.stem(x)))


@shape(4)
def subclassed_blocks():
    return chain((6, 6, 3), Stage(name="stage"), layers.Flatten(), layers.Dense(3))


@serializable
class Transposed(keras.Layer):
    """Decodes with another layer's kernel."""

    def __init__(self, tied, **kwargs):
        super().__init__(**kwargs)
        self.tied = tied

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.tied.kernel))

    def get_config(self):
        return {**super().get_config(), "tied": keras.saving.serialize_keras_object(self.tied)}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config.pop("tied")), **config)


@shape(1)
def tied_autoencoder():
    encoder = layers.Dense(4, activation="tanh", name="encoder")
    return chain((8,), encoder, Transposed(encoder, name="decoder"))


def detector():
    """SSD-style: box and class heads on three scales of a MobileNet."""
    base = keras.applications.MobileNet((32, 32, 3), alpha=0.25, include_top=False, weights=None)
    scales = keras.Model(base.input, [base.get_layer(f"conv_pw_{i}_relu").output for i in (1, 3, 5)], name="base")
    images = keras.Input((32, 32, 3))
    features = scales(images)

    def head(name, width):
        maps = [layers.Conv2D(2 * width, 3, padding="same", name=f"{name}{i}")(x) for i, x in enumerate(features)]
        return layers.Concatenate(axis=1, name=f"{name}es")([layers.Reshape((-1, width))(x) for x in maps])

    return keras.Model(images, [head("box", 4), head("class", 3)])
