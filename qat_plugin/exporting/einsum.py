"""An EinsumDense as the matrix product that runtimes have integer kernels for."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def einsum_as_matmul(equation: str, x: Any, kernel: Any, matmul: Callable[[Any, Any], Any] = tf.matmul) -> Any:
    """`einsum(equation, x, kernel)`. The product's columns are the kernel's output channels, in their order."""
    free_axes = "".join(chr(0x100 + axis) for axis in range(x.shape.rank - len(equation.split(",")[0]) + 3))
    given, own, result = equation.replace("...", free_axes).replace("->", ",").split(",")
    if unused := [axis for axis in given if axis not in own + result]:
        x = tf.reduce_sum(x, [given.index(axis) for axis in unused])
        given = "".join(axis for axis in given if axis not in unused)
    shared = [axis for axis in own if axis in given and axis in result]
    summed = [axis for axis in own if axis not in result]
    columns = [axis for axis in own if axis not in given]
    rows = [axis for axis in given if axis not in own]
    sizes = {axis: tf.shape(x)[i] if x.shape[i] is None else x.shape[i] for i, axis in enumerate(given)}
    sizes.update(zip(own, kernel.shape, strict=True))

    def arranged(tensor: Any, axes: Any, wanted: Any) -> Any:
        order = [axes.index(axis) for axis in wanted]
        return tensor if order == sorted(order) else tf.transpose(tensor, order)

    def size(axes: list[str]) -> int:
        return math.prod(sizes[axis] for axis in axes)

    stack = [size(shared)] if shared else []
    product = matmul(
        tf.reshape(arranged(x, given, shared + rows + summed), [*stack, -1, size(summed)]),
        tf.reshape(arranged(kernel, own, shared + summed + columns), [*stack, size(summed), size(columns)]),
    )
    axes = shared + rows + columns
    return arranged(tf.reshape(product, [sizes[axis] for axis in axes]), axes, result)
