"""Products of two tensors, each as an einsum."""

import string

import keras
import numpy as np

from qat_plugin.ir import ops
from qat_plugin.tracing.call import Call


def _product(call: Call, first: str, second: str, result: str) -> ops.Op:
    shapes = [tuple(tensor.shape) for tensor in call.node.inputs]
    if [len(first), len(second)] != list(map(len, shapes)) or not first[:1] == second[:1] == result[:1] != "":
        return ops.Opaque()
    sizes = [dict(zip(axes, shape, strict=True)) for axes, shape in zip((first, second), shapes, strict=True)]
    is_plain = all(len(set(axes)) == len(axes) for axes in (first, second)) and set(first) ^ set(second) <= set(result)
    broadcasts = any(1 in (pair := {sizes[0][x], sizes[1][x]}) and len(pair) > 1 for x in set(first[1:]) & set(second))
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
