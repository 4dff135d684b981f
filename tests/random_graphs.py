"""Seeded float models with odd strides, paddings and value ranges, and the error that 8 bits should cost in them."""

import math
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

ACTIVATIONS = "relu", "relu6", "swish", "hard_swish", "tanh", "sigmoid", "gelu", "leaky_relu", "softmax"
# A step that rounding moves by more than this is drawn again, or a wrong file could hide in the noise.
_MOST_NOISE = 0.03
_MOST_VALUES = 4000


class Value(NamedTuple):
    """A tensor, its values on the data, and its values if every layer's result has 8 bits."""

    tensor: keras.KerasTensor
    exact: np.ndarray
    rounded: np.ndarray

    @property
    def shape(self):
        return self.exact.shape[1:]

    @property
    def size(self):
        return float(np.sqrt(np.mean(self.exact**2))) or 1.0

    @property
    def noise(self):
        """Never less than rounding would cost if the values did not happen to lie on their grid."""
        return max(np.linalg.norm(self.rounded - self.exact), 0.002 * np.linalg.norm(self.exact))


def rounded(values):
    step = np.abs(values).max() / 127 or 1.0
    return (np.round(values / step) * step).astype("float32")


class RandomGraph:
    """`integer_only` leaves out the layers that have no integer form. `then` names the last steps."""

    def __init__(self, seed, *, integer_only, steps=6, then=()):
        keras.utils.set_random_seed(seed)
        self.rng = np.random.default_rng(seed)
        shape = (*self.sizes(5, 12), self.size(1, 5))
        self.x = ((self.rng.normal(size=(16, *shape)) + self.pick(0, 0, 1, -2)) * self.magnitude()).astype("float32")
        self.values = [Value(keras.Input(shape), self.x, rounded(self.x))]
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        kinds += [] if integer_only else [self.recurrent, self.normalized]
        self.grow(self.step_convolution)
        for _ in range(steps):
            self.grow(self.pick(*kinds))
        for name in then:
            self.grow(getattr(self, name))
        self.grow(self.head)
        self.outputs = [self.values[-1], self.values[len(self.values) // 2]]
        self.model = keras.Model(self.values[0].tensor, [value.tensor for value in self.outputs])

    def grow(self, kind):
        for _ in range(20):
            y = kind(self.values[-1])
            if y.exact[0].size <= _MOST_VALUES and y.noise < _MOST_NOISE * np.linalg.norm(y.exact - y.exact.mean()):
                self.values.append(y)
                return

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def sizes(self, low, high):
        return self.size(low, high), self.size(low, high)

    def magnitude(self):
        return self.pick(1.0, 10 ** self.rng.uniform(-3, 4))

    def call(self, function, *inputs):
        tensors, exact, rough = zip(*inputs, strict=True)
        tensor = function(*tensors)
        exact, rough = (ops.convert_to_numpy(function(*map(ops.convert_to_tensor, xs))) for xs in (exact, rough))
        return Value(tensor, exact, rounded(rough))

    def weighted(self, kind, x, *args, gain=None, **options):
        """Its result is near 1 before a curved activation, and otherwise of any magnitude."""
        activation = self.pick(None, "relu", self.pick(*ACTIVATIONS))
        gain = gain or (self.magnitude() if activation in (None, "relu") else 1.0)
        layer = kind(*args, activation=activation, use_bias=self.pick(True, True, False), **options)
        layer.build(x.tensor.shape)
        for weight in layer.weights:
            values = self.rng.normal(size=weight.shape)
            if weight.name == "bias":
                weight.assign(0.3 * gain * values)
            elif weight.name != "depthwise_kernel":
                weight.assign(gain / x.size * values / math.sqrt(values.size / values.shape[-1]))
        return layer

    def window(self, x, *, square_strides=False):
        """A kernel size, and the options to go with it."""
        strides = (self.size(1, 3),) * 2 if square_strides else self.sizes(1, 3)
        strides, gaps = self.pick((strides, (1, 1)), (strides, (1, 1)), ((1, 1), self.sizes(1, 3)))
        kernel = self.sizes(1, 4)
        fits = all((taps - 1) * gap < size for taps, gap, size in zip(kernel, gaps, x.shape, strict=False))
        padding = self.pick("same", "valid") if fits else "same"
        return kernel, {"strides": strides, "dilation_rate": gaps, "padding": padding}

    def step_convolution(self, x):
        kernel, options = self.window(x)
        groups = self.pick(1, 1, 2) if x.shape[-1] % 2 == 0 else 1
        return self.call(self.weighted(layers.Conv2D, x, groups * self.size(1, 5), kernel, groups=groups, **options), x)

    def step_depthwise(self, x):
        kernel, options = self.window(x, square_strides=True)
        kind, *args = self.pick((layers.DepthwiseConv2D,), (layers.SeparableConv2D, self.size(1, 5)))
        return self.call(self.weighted(kind, x, *args, kernel, depth_multiplier=self.size(1, 2), **options), x)

    def step_transposed(self, x):
        options = {"strides": self.sizes(1, 3), "padding": self.pick("same", "valid")}
        return self.call(self.weighted(layers.Conv2DTranspose, x, self.size(1, 4), self.sizes(1, 4), **options), x)

    def step_dense(self, x):
        return self.call(self.weighted(layers.Dense, x, self.size(2, 8)), x)

    def step_batch_norm(self, x):
        x, norm = self.pick(self.step_convolution(x), x), layers.BatchNormalization(epsilon=1e-12)
        norm.build(x.tensor.shape)
        depth = x.shape[-1]
        gamma = self.rng.uniform(0.5, 1.5, depth) * self.rng.choice([1, 1, 1, -1, 0], depth)
        norm.set_weights([gamma, self.rng.normal(0, 0.3, depth), x.exact.mean((0, 1, 2)), np.full(depth, x.size**2)])
        return self.call(norm, x)

    def step_pool(self, x):
        window = [self.size(1, min(size, 4)) for size in x.shape[:2]]
        kind = self.pick(layers.MaxPooling2D, layers.AveragePooling2D)
        return self.call(kind(window, self.sizes(1, 3), self.pick("same", "valid")), x)

    def step_padding(self, x):
        x = self.call(layers.ZeroPadding2D((self.sizes(0, 2), self.sizes(0, 2))), x)
        return self.pick(self.step_convolution, self.step_depthwise, self.step_pool)(x)

    def step_move(self, x):
        height, width, depth = x.shape
        stride = self.pick(-1, 2, -2)
        moves = (
            layers.Cropping2D([self.sizes(0, (size - 1) // 2) for size in (height, width)]),
            layers.Permute([int(axis) + 1 for axis in self.rng.permutation(3)]),
            layers.Reshape((height, width * depth, 1)),
            lambda x: x[:, ::stride, width // 2 :],
        )
        return self.call(self.pick(*moves), x)

    def step_resize(self, x):
        kind, size = self.pick((layers.UpSampling2D, [self.sizes(1, 3)]), (layers.Resizing, self.sizes(3, 11)))
        return self.call(kind(*size, interpolation=self.pick("nearest", "bilinear")), x)

    def step_arithmetic(self, x):
        factor = self.pick(1, -1) * self.magnitude() / x.size
        offset = self.pick(0.0, factor * x.size * self.rng.normal())
        factors = (factor * self.rng.uniform(0.5, 1.5, x.shape[-1])).astype("float32")
        functions = (
            layers.Rescaling(factor, offset),
            lambda x: x * factors + offset,
            layers.ReLU(x.size, negative_slope=self.pick(0.0, 0.2)),
            layers.Activation(self.pick(*ACTIVATIONS)),
        )
        return self.call(self.pick(*functions), x)

    def step_merge(self, x):
        twins = [value for value in self.values[:-1] if value.shape == x.shape]
        other = self.pick(*twins, self.call(self.weighted(layers.Conv2D, x, x.shape[-1], 1), x))
        kind = self.pick(layers.Add, layers.Subtract, layers.Multiply, lambda: layers.Concatenate(self.size(1, 3)))
        merge = kind()
        return self.call(lambda *both: merge(list(both)), x, other)

    def step_gate(self, x):
        mean = self.call(layers.GlobalAveragePooling2D(keepdims=True), x)
        return self.call(ops.multiply, x, self.call(self.weighted(layers.Dense, mean, x.shape[-1], gain=1.0), mean))

    def step_shared(self, x):
        layer = self.weighted(layers.Conv2D, x, x.shape[-1], self.sizes(1, 3), padding="same", gain=x.size)
        return self.call(layer, self.call(layer, x))

    def step_dead_branch(self, x):
        """A ReLU that never fires, behind a layer, a sum or a product of any magnitude."""
        factor = -self.magnitude() / x.size
        positive = self.call(lambda x: ops.relu(x), x)
        negative = self.call(layers.Rescaling(factor), positive)
        below_zero = (
            (layers.Dense(x.shape[-1], kernel_initializer="ones"), negative),
            (layers.Conv2D(x.shape[-1], 2, padding="same", kernel_initializer="ones"), negative),
            (ops.subtract, negative, positive),
            (ops.multiply, negative, positive),
        )
        return self.call(ops.add, x, self.call(layers.ReLU(), self.call(*self.pick(*below_zero))))

    def as_sequence(self, x, step):
        y = step(self.call(layers.Reshape((x.shape[0], -1)), x))
        return self.call(layers.Reshape((*y.shape, 1)), y)

    def step_sequence(self, x):
        def convolve(x):
            kind, padding = self.pick(
                (layers.Conv1D, "causal"), (layers.Conv1D, "same"), (layers.Conv1DTranspose, "valid")
            )
            layer = self.weighted(kind, x, self.size(2, 8), self.size(1, 4), self.size(1, 3), padding)
            return self.call(layer, x)

        return self.as_sequence(x, convolve)

    def recurrent(self, x):
        def recur(x):
            x = self.call(self.weighted(layers.Conv1D, x, 4, 2, padding="same", gain=1.0), x)
            kind = self.pick(layers.GRU, layers.LSTM, layers.SimpleRNN)
            return self.call(kind(4, return_sequences=True, go_backwards=self.pick(False, True)), x)

        return self.as_sequence(x, recur)

    def normalized(self, x):
        return self.step_convolution(self.call(layers.LayerNormalization(axis=(1, 2, 3), epsilon=1e-12), x))

    def head(self, x):
        pool = self.pick(layers.GlobalAveragePooling2D, layers.GlobalMaxPooling2D, layers.Flatten)
        return self.step_dense(self.call(pool(), x))
