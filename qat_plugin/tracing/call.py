"""What a row of the table sees of one call."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from qat_plugin.ir.ops import Op
from qat_plugin.ir.program import Shape
from qat_plugin.tracing.graph import Node, Tensor

# In weights. The float copy of a smaller kernel takes less than a megabyte.
LARGE_KERNEL = 2**18


@dataclass(frozen=True)
class Call:
    node: Node
    # Planning needs no weights, and a variable cannot be read at every moment.
    reads_weights: bool = False

    @property
    def layer(self) -> Any:
        """A layer, or an operation of `keras.ops`."""
        return self.node.op

    @property
    def shape(self) -> Shape:
        return tuple(self.node.inputs[0].shape)

    @property
    def result_shape(self) -> Shape:
        return tuple(self.node.outputs[0].shape)

    @property
    def channels_first(self) -> bool:
        return getattr(self.layer, "data_format", "") == "channels_first"

    @property
    def spatial_axes(self) -> tuple[int, ...]:
        rank = len(self.shape)
        return tuple(range(2, rank) if self.channels_first else range(1, rank - 1))

    @property
    def has_given_mask(self) -> bool:
        """Whether its last input is the argument `mask`. Keras 3.12 records the masks that it fills in as such."""
        mask = self.node.kwargs.get("mask")
        return mask is self.node.inputs[-1] and mask.dtype == "bool" and mask.ndim == len(self.shape) - 1

    def axes(self, given: Any) -> tuple[int, ...]:
        """Non-negative axes, from one axis, several, or None for all."""
        rank = len(self.shape)
        return tuple(range(rank)) if given is None else tuple(axis % rank for axis in np.ravel(given).tolist())

    def per_spatial_axis(self, given: Any) -> tuple[int, ...]:
        return tuple(np.broadcast_to(given, len(self.spatial_axes)).tolist())

    def operands(self) -> list[Any]:
        """Tensors and arrays. A merging layer takes its operands as one list."""
        given = [*self.node.args, *self.node.kwargs.values()]
        given = given[0] if isinstance(self.layer, keras.Layer) else given
        return [x if isinstance(x, Tensor) else as_array(x) for x in given]

    def read(self, variable: Any) -> Any:
        return view_of(variable).astype(np.float32, copy=False) if self.reads_weights and variable is not None else None


class OwnLayer:
    """Mixin for our layers, which have no row in the table."""

    def as_op(self, call: Call) -> Op:
        raise NotImplementedError


def view_of(value: Any) -> np.ndarray:
    """`as_array`, but read-only and without a copy for a large tensor of TensorFlow's."""
    is_large = math.prod(getattr(value, "shape", ())) >= LARGE_KERNEL
    if not (is_large and keras.backend.backend() == "tensorflow" and value.dtype in ("float32", "int8")):
        return as_array(value)
    import tensorflow as tf

    return np.asarray(memoryview(tf.convert_to_tensor(value)))


def as_array(value: Any) -> np.ndarray:
    is_tensor = isinstance(value, keras.Variable) or keras.ops.is_tensor(value)
    return np.asarray(keras.ops.convert_to_numpy(value) if is_tensor else value)
