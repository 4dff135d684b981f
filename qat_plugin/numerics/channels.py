"""A kernel seen as a matrix with one column per output channel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops


def _order(rank: int, channel_axes: Sequence[int]) -> list[int]:
    last = [axis % rank for axis in channel_axes]
    return [axis for axis in range(rank) if axis not in last] + last


def as_columns(kernel: Any, channel_axes: Sequence[int]) -> Any:
    order = _order(len(kernel.shape), channel_axes)
    moved = kernel if order == sorted(order) else ops.transpose(kernel, order)
    return ops.reshape(moved, (-1, math.prod(kernel.shape[axis] for axis in channel_axes)))


def map_columns(function: Callable[[Any], Any], kernel: Any, channel_axes: Sequence[int]) -> Any:
    """Apply `function` to the kernel's matrix, and give the result the kernel's layout."""
    order = _order(len(kernel.shape), channel_axes)
    moved = ops.reshape(function(as_columns(kernel, channel_axes)), [kernel.shape[axis] for axis in order])
    return moved if order == sorted(order) else ops.transpose(moved, np.argsort(order).tolist())
