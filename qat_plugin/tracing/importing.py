"""From a graph of Keras calls to a program of ops, one for each call."""

import functools
from dataclasses import replace
from typing import Any

import keras

from qat_plugin.ir import ops, program
from qat_plugin.ir.ops import CHANGES_STATE, READS_A_TABLE
from qat_plugin.ir.program import Instruction, Program, Value
from qat_plugin.tracing.call import Call, OwnLayer
from qat_plugin.tracing.graph import Graph, Node, Tensor
from qat_plugin.tracing.keras_private import draws_random_numbers, maker, sublayers
from qat_plugin.tracing.masking import masking_of
from qat_plugin.tracing.registry import OP_OF_ROLE, WEIGHTED, Declaration, Recorded, declaration_of, is_from
from qat_plugin.tracing.rows import kernels
from qat_plugin.tracing.rows.norms import as_rms_norm
from qat_plugin.tracing.table import KERNEL_CLASSES, ROWS

# A subclass that overrides one of these computes something else than its parent.
_BEHAVIOUR = {"call", "convolution_op", "kernel", "embeddings"}
# And one that overrides only these, or what every layer has, computes the same.
_BOOKKEEPING = {"__init__", "get_prunable_weights", *dir(keras.Layer)} - {"__call__"}
_OF_SEVERAL = ops.Merge, ops.Concatenate, ops.Product


class Imported:
    """`program`, and which of its instructions and values stand for which of the graph's calls and tensors."""

    def __init__(self, graph: Graph, *, reads_weights: bool = False) -> None:
        self.value = {tensor: _value(tensor, maker(tensor).name) for tensor in graph.inputs}
        self.instruction: dict[Node, Instruction] = {}
        for node in graph.nodes:
            self.value.update({tensor: _value(tensor) for tensor in node.outputs})
            inputs = [self.value[tensor] for tensor in node.inputs]
            outputs = [self.value[tensor] for tensor in node.outputs]
            op = op_of(node, reads_weights)
            if isinstance(op, ops.Opaque):
                op = replace(op, masking=functools.cache(functools.partial(masking_of, node)))
            self.instruction[node] = Instruction(node.name, op, inputs, outputs)
        inputs = [self.value[tensor] for tensor in graph.inputs]
        outputs = [self.value[tensor] for tensor in graph.outputs]
        self.program = Program(inputs, outputs, list(self.instruction.values()))
        self.node = {instruction: node for node, instruction in self.instruction.items()}
        self.tensor = {value: tensor for tensor, value in self.value.items()}


def _value(tensor: Tensor, name: str = "") -> Value:
    return Value(tuple(tensor.shape), "float32" if "float" in tensor.dtype else tensor.dtype, name)


def op_of(node: Node, reads_weights: bool = False) -> Any:
    call = Call(node, reads_weights)
    if isinstance(node.op, OwnLayer):
        return node.op.as_op(call)
    op = _described(call)
    if isinstance(op, ops.Identity) and op.augments and not len(node.inputs) == len(node.outputs) == 1:
        # An augmentation of images together with their boxes or masks.
        op = ops.Opaque()
    if isinstance(op, ops.Opaque) and isinstance(node.op, keras.Layer):
        op = _with_what_is_inside(op, node)
        if reads_weights and op.may_normalize and is_foreign(node.op):
            op = as_rms_norm(call) or op
    operand_count = len(node.inputs) - 1 if op.masked else len(node.inputs)
    is_unary = operand_count == len(node.outputs) == 1
    return replace(
        op,
        origin=type(node.op).__name__,
        training=bool(node.training),
        state=CHANGES_STATE if _changes_state(node, op) else op.state,
        exact=op.exact and (is_unary or isinstance(op, _OF_SEVERAL)),
    )


def _changes_state(node: Node, op: ops.Op) -> bool:
    if not node.training:
        return False
    if isinstance(op, ops.BatchNorm):
        return node.op.trainable
    return draws_random_numbers(node.op) and not is_foreign(node.op)


def keeps_quantization(node: Node) -> bool:
    return program.keeps_quantization(op_of(node))


def holds_kernels(node: Node) -> bool:
    """Whether the node's layer is, or has inside it, a layer that could be quantized."""
    return isinstance(node.op, keras.Layer) and any(_is_weighted(part, node.declared) for part in sublayers(node.op))


def is_unknown(node: Node) -> bool:
    """Whether neither the table nor `register_layer` tells anything of it."""
    meaning = _meaning(node.op, node.declared)
    if isinstance(node.op, OwnLayer | keras.Model) or isinstance(meaning, Declaration):
        return False
    if getattr(node.op, "weights", None):
        return meaning is None
    return _described(Call(node)).is_unknown


def is_stock(node: Node) -> bool:
    """Whether a row of the table describes what it computes."""
    return isinstance(_meaning(node.op, node.declared), type)


def is_foreign(layer: Any) -> bool:
    """Whether it runs the user's own code."""
    return isinstance(layer, keras.layers.Lambda) or not is_from("keras", type(layer))


def _meaning(layer: Any, recorded: Recorded) -> Declaration | type | None:
    """What was declared of the class whose behaviour `layer` has, or else that class if the table has it."""
    for cls in type(layer).__mro__:
        if declaration := declaration_of(cls, recorded):
            return declaration
        if is_from("keras", cls) and (cls.__name__ in ROWS or cls.__name__ in KERNEL_CLASSES):
            return cls
        # Our own subclasses keep the arithmetic of their parents.
        if _BEHAVIOUR & vars(cls).keys() and not is_from("qat_plugin", cls):
            break
    return None


def _is_weighted(layer: keras.Layer, recorded: Recorded) -> bool:
    meaning = _meaning(layer, recorded)
    if isinstance(meaning, Declaration):
        return meaning.role == WEIGHTED
    separable = isinstance(layer, keras.layers.SeparableConv1D | keras.layers.SeparableConv2D)
    return separable or (meaning is not None and meaning.__name__ in KERNEL_CLASSES)


def _described(call: Call) -> ops.Op:
    meaning = _meaning(call.layer, call.node.declared)
    if isinstance(meaning, Declaration):
        return _declared(call, meaning)
    if meaning is None or meaning.__name__ not in ROWS:
        return ops.Opaque()
    op = ROWS[meaning.__name__](call)
    order = type(call.layer).__mro__
    subclasses = [cls for cls in order[: order.index(meaning)] if not is_from("qat_plugin", cls)]
    overridden = {name for cls in subclasses for name in vars(cls)} - _BOOKKEEPING
    is_altered = any(callable(getattr(meaning, name, None)) for name in overridden)
    # `freeze` puts something else in the place of these.
    is_replaced = op.is_identity or isinstance(op, ops.BatchNorm)
    if is_replaced or not is_altered:
        return op
    # It may compute something else, but its weights are still a kernel or those of a norm.
    return replace(op, exact=False) if isinstance(op, ops.Weighted) or op.is_normalization else ops.Opaque()


def _declared(call: Call, declaration: Declaration) -> ops.Op:
    if declaration.role == WEIGHTED:
        return kernels.declared(call, declaration)
    op = OP_OF_ROLE[declaration.role]
    return replace(op, may_normalize=op.is_normalization and getattr(call.layer, "groups", 1) == 1)


def _with_what_is_inside(op: ops.Opaque, node: Node) -> ops.Opaque:
    parts = sublayers(node.op)
    kernels_inside = holds_kernels(node)
    # A layer of the user's own that keeps the shape, at the head of a residual branch, is most likely a norm.
    is_unknown = op.is_unknown and is_foreign(node.op) and not kernels_inside
    may_normalize = op.may_normalize or (is_unknown and node.inputs[0].shape == node.outputs[0].shape)
    # The state of a recurrent layer that the graph shows becomes an input and an output of the file.
    hides_state = any(isinstance(part, keras.layers.RNN) and part.stateful for part in parts[1:])
    state = CHANGES_STATE if hides_state else ""
    if any(isinstance(part, keras.layers.StringLookup | keras.layers.IntegerLookup) for part in parts):
        state = READS_A_TABLE
    return replace(op, holds_kernels=kernels_inside, may_normalize=may_normalize, state=state)
