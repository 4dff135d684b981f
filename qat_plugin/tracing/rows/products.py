"""Products of two tensors, each as an einsum."""

import string

import keras
import numpy as np

from qat_plugin.ir import ops
from qat_plugin.tracing.call import Call


def _product(call: Call, first: str, second: str, result: str) -> ops.Op:
    shapes = [tuple(tensor.shape) for tensor in call.node.inputs]
    names_every_axis = [len(first), len(second)] == list(map(len, shapes))
    shares_batch_axis = first[:1] == second[:1] == result[:1] != ""
    if not (names_every_axis and shares_batch_axis):
        return ops.Opaque()
    sizes = [dict(zip(axes, shape, strict=True)) for axes, shape in zip((first, second), shapes, strict=True)]
    repeats_an_axis = any(len(set(axes)) < len(axes) for axes in (first, second))
    unshared = set(first) ^ set(second)
    is_plain = not repeats_an_axis and unshared <= set(result)
    shared = set(first[1:]) & set(second)
    size_pairs = [(sizes[0][axis], sizes[1][axis]) for axis in shared]
    broadcasts = any(a != b and 1 in (a, b) for a, b in size_pairs)
    return ops.Product(axes=(first, second, result)) if is_plain and not broadcasts else ops.Opaque()


def matmul(call: Call) -> ops.Op:
    stack = string.ascii_uppercase[: len(call.shape) - 2]
    return _product(call, f"{stack}mk", f"{stack}kn", f"{stack}mn")


def einsum(call: Call) -> ops.Op:
    parts = call.layer.subscripts.replace(" ", "").replace("->", ",").split(",")
    return _product(call, *parts) if len(parts) == 3 and "." not in call.layer.subscripts else ops.Opaque()


def dot(call: Call) -> ops.Op:
    """The layer gives the product of two vectors a last axis of size one."""
    if not isinstance(call.layer, keras.layers.Dot) or call.layer.normalize:
        return ops.Opaque()
    letters = []
    for tensor, axis, own in zip(
        call.node.inputs, np.broadcast_to(call.layer.axes, 2), ("cdefg", "pqrst"), strict=False
    ):
        letters.append(["b", *own[: tensor.ndim - 1]])
        letters[-1][axis] = "k"
    first, second = map("".join, letters)
    return _product(call, first, second, (first + second[1:]).replace("k", ""))
