"""Layers with a kernel."""

from collections.abc import Sequence
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.ir import ops
from qat_plugin.tracing.adapters import merged_kernel, stored_kernel
from qat_plugin.tracing.call import Call
from qat_plugin.tracing.embeddings import is_reversed
from qat_plugin.tracing.registry import Declaration, is_from
from qat_plugin.tracing.rows.arithmetic import activation_of


def _common(call: Call, channel_axes: Sequence[int]) -> dict[str, Any]:
    layer = call.layer
    is_linear = layer.activation is keras.activations.linear
    activation = None if is_linear else activation_of(layer.activation, len(call.result_shape))
    return {
        "layout": ops.KernelLayout("kernel", tuple(stored_kernel(layer).shape), tuple(channel_axes)),
        "kernel": call.read(merged_kernel(layer)) if call.reads_weights else None,
        "bias": call.read(layer.bias),
        "activation": activation,
        "never_negative": activation is not None and activation.never_negative,
        "has_channel_bias": is_from("keras", type(layer)) and not isinstance(layer, keras.layers.EinsumDense),
        "channels_first": call.channels_first,
    }


def _sliding(call: Call) -> dict[str, Any]:
    return {"strides": tuple(call.layer.strides), "dilations": tuple(call.layer.dilation_rate)}


def _padding(layer: Any) -> str | ops.Margins:
    if layer.padding == "causal":
        return (((layer.kernel_size[0] - 1) * layer.dilation_rate[0], 0),)
    return "same" if layer.padding == "same" else ((0, 0),) * len(layer.kernel_size)


def dense(call: Call) -> ops.Op:
    return ops.MatMul(**_common(call, [-1]))


def convolution(call: Call) -> ops.Op:
    return ops.Conv(**_common(call, [-1]), **_sliding(call), padding=_padding(call.layer), groups=call.layer.groups)


def depthwise(call: Call) -> ops.Op:
    grouping: dict[str, Any] = {"groups": call.layer.kernel.shape[-2], "depthwise": True}
    return ops.Conv(**_common(call, [-2, -1]), **_sliding(call), padding=_padding(call.layer), **grouping)


def transposed(call: Call) -> ops.Op:
    # What is cut from each end does not depend on the input's size, so work it out for an arbitrary one.
    size = 64
    layer = call.layer
    crops = []
    shape = layer.compute_output_shape((1, *[size] * (len(call.shape) - 1)))
    for axis, taps, stride, gap in zip(
        call.spatial_axes, layer.kernel_size, layer.strides, layer.dilation_rate, strict=True
    ):
        surplus = (size - 1) * stride + (taps - 1) * gap + 1 - shape[axis]
        start = max(surplus, 0) // 2 if layer.padding == "same" else 0
        crops.append((start, surplus - start))
    return ops.ConvTranspose(**_common(call, [-2]), **_sliding(call), padding=layer.padding, crops=tuple(crops))


def einsum(call: Call) -> ops.Op:
    equation = call.layer.equation
    unnamed = len(call.shape) - len(equation.split(",")[0].replace("...", ""))
    letters = "".join(chr(0x100 + axis) for axis in range(unnamed))
    given, own, result = equation.replace("...", letters).replace("->", ",").split(",")
    channel_axes = [index for index, axis in enumerate(own) if axis in result and axis not in given]
    return ops.Einsum(**_common(call, channel_axes), axes=(given, own, result), bias_axes=call.layer.bias_axes or "")


def _table(call: Call) -> dict[str, Any]:
    layout = ops.KernelLayout("embeddings", tuple(stored_kernel(call.layer, "embeddings").shape), (0,))
    return {
        "layout": layout,
        "kernel": call.read(merged_kernel(call.layer, "embeddings")) if call.reads_weights else None,
    }


def embedding(call: Call) -> ops.Op:
    return ops.Lookup(**_table(call))


def reversible_embedding(call: Call) -> ops.Op:
    """In reverse, it is a language model's head. One that has a kernel of its own is split off."""
    if not is_reversed(call.node):
        return embedding(call)
    if not call.layer.tie_weights:
        return ops.Opaque()
    rows = "abcdefgh"[: len(call.shape) - 1]
    exact = call.layer.logit_soft_cap is None and call.layer.reverse_dtype in (None, "float32")
    return ops.Einsum(**_table(call), axes=(f"{rows}y", "zy", f"{rows}z"), exact=exact)


def declared(call: Call, declaration: Declaration) -> ops.Op:
    layer, axes = call.layer, tuple(declaration.channel_axes)
    variable = getattr(layer, declaration.kernel, None)
    if not isinstance(variable, keras.Variable):
        raise QATError(
            f"Layer {layer.name!r} has no variable in its attribute {declaration.kernel!r}. "
            "Name the right one in register_layer(..., kernel=...)."
        )
    if any(not -variable.ndim <= axis < variable.ndim for axis in axes):
        raise QATError(
            f"The kernel of {layer.name!r} has {variable.ndim} axes, so channel_axis={axes} in "
            "register_layer is out of range."
        )
    axes = tuple(sorted(axis % variable.ndim for axis in axes))
    return ops.Weighted(layout=ops.KernelLayout(declaration.kernel, tuple(variable.shape), axes), exact=False)
