"""A kernel seen as a matrix with one column per output channel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops


def _order(rank: int, channel_axes: Sequence[int]) -> list[int]:
    last = [axis % rank for axis in channel_axes]
    return [axis for axis in range(rank) if axis not in last] + last


def _channels_last(kernel: Any, channel_axes: Sequence[int], as_matrix: bool) -> Any:
    order = _order(len(kernel.shape), channel_axes)
    moved = kernel if order == sorted(order) else ops.transpose(kernel, order)
    others = [-1] if as_matrix else moved.shape[: len(order) - len(channel_axes)]
    return ops.reshape(moved, (*others, math.prod(kernel.shape[axis] for axis in channel_axes)))


def in_layout_of(kernel: Any, weights: Any, channel_axes: Sequence[int]) -> Any:
    order = _order(len(kernel.shape), channel_axes)
    moved = ops.reshape(weights, [kernel.shape[axis] for axis in order])
    return moved if order == sorted(order) else ops.transpose(moved, np.argsort(order).tolist())


def as_columns(kernel: Any, channel_axes: Sequence[int]) -> Any:
    return _channels_last(kernel, channel_axes, as_matrix=True)


def map_columns(function: Callable[[Any], Any], kernel: Any, channel_axes: Sequence[int]) -> Any:
    """Apply `function` to the kernel's matrix, and give the result the kernel's layout."""
    return in_layout_of(kernel, function(as_columns(kernel, channel_axes)), channel_axes)


def map_channels(function: Callable[[Any], Any], kernel: Any, channel_axes: Sequence[int]) -> Any:
    """Like `map_columns`, but the axes before the channels stay apart. On a GPU, merging them costs transposes."""
    if [axis % len(kernel.shape) for axis in channel_axes] == [len(kernel.shape) - 1]:
        return function(kernel)
    return in_layout_of(kernel, function(_channels_last(kernel, channel_axes, as_matrix=False)), channel_axes)
