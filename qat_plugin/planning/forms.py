"""The form that a call takes in a runtime whose ops hand integer codes to each other."""

import enum
import math
from typing import Any

import keras
import numpy as np
from keras import layers

from qat_plugin.frontend.graph import Graph, Node, Tensor
from qat_plugin.planning.roles import KEEPS_GRID, Role, activation_name, is_stock, known_class, role_of


class Form(enum.Enum):
    KERNEL = enum.auto()
    # Rearranges or picks codes.
    MOVE = enum.auto()
    CONCATENATE = enum.auto()
    # The same function of every value. Any chain of these is one table of 256 codes.
    POINTWISE = enum.auto()
    # A scale and an offset that vary along some axes.
    AFFINE = enum.auto()
    # The sum, difference or product of tensors.
    BINARY = enum.auto()
    # Averages whole axes.
    MEAN = enum.auto()
    # Averages neighbours: a sliding pool or a bilinear resize.
    BLEND = enum.auto()
    SOFTMAX = enum.auto()


_BINARY = {"Add", "Subtract", "Multiply"}
_LINEAR = {*_BINARY, "Divide", "TrueDivide"}
_POINTWISE = {*_LINEAR, "Negative", "Clip", "Abs", "Absolute", "Square", "Exp", "Maximum", "Minimum"}
# Activation functions that look at more than one value.
_ALONG_AN_AXIS = {"softmax", "log_softmax", "sparsemax", "glu"}
_CLAMPS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0), "linear": (-math.inf, math.inf)}
_RESIZES = {"nearest": Form.MOVE, "bilinear": Form.BLEND}
_BY_ROLE = {Role.WEIGHTED: Form.KERNEL, Role.CONCATENATE: Form.CONCATENATE, Role.BATCH_NORM: Form.AFFINE}


def stock_name(op: Any) -> str:
    """The name of Keras's own class whose behaviour `op` has, or nothing."""
    cls = known_class(op) or type(op)
    return cls.__name__ if cls.__module__.startswith("keras.") else ""


def keeps_grid(node: Node) -> bool:
    """Whether the result lies on the grid of the first input."""
    op, name = node.op, stock_name(node.op)
    if role_of(op) in KEEPS_GRID:
        return not node.training
    if len(node.inputs) != 1:
        return False
    if name == "Pad":
        return op.mode == "constant" and not np.any(node.kwargs.get("constant_values") or 0)
    return name == "GetItem" or _resize_form(op) is Form.MOVE


def form_of(node: Node) -> Form | None:
    """None if the call has no integer form."""
    op, name, role = node.op, stock_name(node.op), role_of(node.op)
    if not all("float" in tensor.dtype for tensor in (*node.inputs, *node.outputs)) or len(node.outputs) > 1:
        return None
    if keeps_grid(node):
        return Form.MOVE
    if role in _BY_ROLE:
        return None if role is Role.BATCH_NORM and node.training else _BY_ROLE[role]
    if role is Role.AVERAGE_POOL or name == "Mean":
        return Form.MEAN if name.startswith(("Global", "Mean")) or _pools_everything(node) else Form.BLEND
    if role is Role.ACTIVATION and name and name != "PReLU":
        if activation_name(op) == "softmax":
            return Form.SOFTMAX if len(node.inputs) == 1 else None
        return Form.POINTWISE if activation_name(op) not in {"", *_ALONG_AN_AXIS} else None
    if name in _BINARY and len(operands(node)) == len(node.inputs) == 2:
        return Form.BINARY
    if name in ("Rescaling", "Normalization"):
        return Form.AFFINE if name != "Rescaling" or np.size(op.scale) * np.size(op.offset) > 1 else Form.POINTWISE
    return _arithmetic_form(node, name) if name in _POINTWISE else _resize_form(op)


def operands(node: Node) -> list[Any]:
    """A merging layer takes its operands as one list."""
    given = [*node.args, *node.kwargs.values()]
    return list(given[0]) if isinstance(node.op, keras.Layer) else given


def _arithmetic_form(node: Node, name: str) -> Form | None:
    if len(set(node.inputs)) > 1 or node.inputs[0].shape != node.outputs[0].shape:
        return None
    values = [*operands(node), *(getattr(node.op, end, 0) for end in ("x_min", "x_max"))]
    if all(isinstance(x, Tensor) or np.size(x) == 1 for x in values):
        return Form.POINTWISE
    divides_by_tensor = "Divide" in name and isinstance(operands(node)[-1], Tensor)
    return Form.AFFINE if name in _LINEAR and not divides_by_tensor else None


def _resize_form(op: Any) -> Form | None:
    extras = ("antialias", "crop_to_aspect_ratio", "pad_to_aspect_ratio")
    if stock_name(op) not in ("UpSampling2D", "Resizing", "Resize") or any(getattr(op, key, False) for key in extras):
        return None
    return _RESIZES.get(op.interpolation)


def _pools_everything(node: Node) -> bool:
    window, sizes = node.op.pool_size, node.inputs[0].shape[1:-1]
    window = (window,) * len(sizes) if isinstance(window, int) else tuple(window)
    return window == sizes and node.outputs[0].shape[1:-1] == (1,) * len(sizes)


def clamp_of(op: Any) -> tuple[float, float] | None:
    """The bounds of an activation that only clips, which a kernel does as it writes its codes."""
    if not is_stock(op):
        return None
    if isinstance(op, layers.ReLU):
        plain = op.negative_slope == 0 and op.threshold == 0
        return (0.0, math.inf if op.max_value is None else float(op.max_value)) if plain else None
    return _CLAMPS.get(activation_name(op))


def norm_after(graph: Graph, node: Node, layer: Any) -> Node | None:
    """The batch norm that scales the output channels of `layer`, the layer that `node` calls, and nothing else."""
    norm = graph.sole_consumer(node.outputs[0])
    if norm is None or role_of(norm.op) is not Role.BATCH_NORM or norm.training or not has_channel_bias(layer):
        return None
    rank = node.outputs[0].ndim
    axis = 1 if getattr(layer, "data_format", "") == "channels_first" else rank - 1
    return norm if layer.activation is keras.activations.linear and norm.op.axis % rank == axis else None


def has_channel_bias(layer: Any) -> bool:
    """Whether this is a stock convolution or dense layer, whose bias, if any, has one value per output channel."""
    plain = role_of(layer) is Role.WEIGHTED and type(layer).__module__.startswith("keras.")
    return plain and not isinstance(layer, layers.EinsumDense)


def only_returned(graph: Graph, tensor: Tensor) -> bool:
    """Whether nothing computes with `tensor`: at most, it is rearranged on its way to an output."""
    readers = graph.consumers[tensor]
    return all(form_of(node) is Form.MOVE and only_returned(graph, node.outputs[0]) for node in readers)
