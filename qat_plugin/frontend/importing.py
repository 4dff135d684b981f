"""From a graph of Keras calls to a program of ops, one for each call."""

from dataclasses import replace
from typing import Any

import keras

from qat_plugin.frontend.call import Call, OwnLayer
from qat_plugin.frontend.graph import Graph, Node, Tensor
from qat_plugin.frontend.keras_private import draws_random_numbers, maker, sublayers
from qat_plugin.frontend.recurrent import GATES
from qat_plugin.frontend.registry import Declaration, Recorded, declaration_of, is_from
from qat_plugin.frontend.rows import kernels
from qat_plugin.frontend.rows.norms import as_rms_norm
from qat_plugin.frontend.table import KERNEL_CLASSES, ROWS
from qat_plugin.frontend.tracing import functional_of
from qat_plugin.ir import ops, program
from qat_plugin.ir.ops import CHANGES_STATE, READS_A_TABLE, Role
from qat_plugin.ir.program import Instruction, Program, Value

# A subclass that overrides one of these computes something else than its parent.
_BEHAVIOUR = {"call", "convolution_op", "kernel", "embeddings"}
# And one that overrides only these, or what every layer has, computes the same.
_BOOKKEEPING = {"__init__", "get_prunable_weights", *dir(keras.Layer)} - {"__call__"}
_LEFT_WHOLE = keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed, keras.layers.Embedding
_OF_SEVERAL = ops.Merge, ops.Concatenate, ops.Product


class Imported:
    """`program`, and which of its instructions and values stand for which of the graph's calls and tensors."""

    def __init__(self, graph: Graph, *, reads_weights: bool = False) -> None:
        self.value = {tensor: _value(tensor, maker(tensor).name) for tensor in graph.inputs}
        self.instruction: dict[Node, Instruction] = {}
        for node in graph.nodes:
            self.value.update({tensor: _value(tensor) for tensor in node.outputs})
            inputs, outputs = ([self.value[tensor] for tensor in side] for side in (node.inputs, node.outputs))
            self.instruction[node] = Instruction(node.name, op_of(node, reads_weights), inputs, outputs)
        inputs, outputs = ([self.value[tensor] for tensor in side] for side in (graph.inputs, graph.outputs))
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
    if isinstance(op, ops.Identity) and op.is_later and not len(node.inputs) == len(node.outputs) == 1:
        # An augmentation of images together with their boxes or masks.
        op = ops.Opaque()
    if isinstance(op, ops.Opaque) and isinstance(node.op, keras.Layer):
        op = _with_what_is_inside(op, node)
        op = (reads_weights and op.may_normalize and is_foreign(node.op) and as_rms_norm(call)) or op
    changes_state = node.training and (
        node.op.trainable
        if isinstance(op, ops.BatchNorm)
        else draws_random_numbers(node.op) and not is_foreign(node.op)
    )
    return replace(
        op,
        origin=type(node.op).__name__,
        training=bool(node.training),
        state=CHANGES_STATE if changes_state else op.state,
        exact=op.exact and (len(node.inputs) - op.masked == len(node.outputs) == 1 or isinstance(op, _OF_SEVERAL)),
        is_later=op.is_later or (isinstance(op, ops.Weighted) and any(map(was_left_whole, node.parents))),
    )


def role_of(node: Node) -> Role:
    return op_of(node).role


def keeps_grid(node: Node) -> bool:
    return program.keeps_grid(op_of(node))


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
    op = _described(Call(node))
    return isinstance(op, ops.Opaque) and op.role is Role.OTHER


def was_left_whole(node: Node) -> bool:
    """Whether file formats 1 and 2 left the inside of this call in float."""
    if isinstance(node.op, _LEFT_WHOLE):
        return True
    is_stock_and_kept = node.kept is not None and is_from("keras", type(node.op).call)
    if is_unknown(node) and (is_stock_and_kept or not holds_kernels(node)):
        return True
    inside = sublayers(node.op)[1:] if functional_of(node.op) is None and isinstance(node.op, keras.Layer) else []
    weighted = [part for part in inside if _is_weighted(part, node.declared)]
    return bool(weighted) and all(isinstance(part, (keras.layers.Embedding, *GATES)) for part in weighted)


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
        return meaning.role == Role.WEIGHTED.value
    separable = isinstance(layer, keras.layers.SeparableConv1D | keras.layers.SeparableConv2D)
    return separable or (meaning is not None and meaning.__name__ in KERNEL_CLASSES)


def _described(call: Call) -> ops.Op:
    meaning = _meaning(call.layer, call.node.declared)
    if isinstance(meaning, Declaration):
        return _declared(call, meaning)
    if meaning is None or meaning.__name__ not in ROWS:
        return ops.Opaque()
    op, order = ROWS[meaning.__name__](call), type(call.layer).__mro__
    subclasses = [cls for cls in order[: order.index(meaning)] if not is_from("qat_plugin", cls)]
    if subclasses and op.role is Role.OTHER:
        return ops.Opaque()
    overridden = {name for cls in subclasses for name in vars(cls)} - _BOOKKEEPING
    # `freeze` puts something else in the place of these.
    is_replaced = isinstance(op, ops.Identity | ops.BatchNorm)
    is_altered = not is_replaced and any(callable(getattr(meaning, name, None)) for name in overridden)
    return replace(op, exact=False) if is_altered else op


def _declared(call: Call, declaration: Declaration) -> ops.Op:
    role = Role(declaration.role)
    if role is Role.WEIGHTED:
        return kernels.declared(call, declaration)
    kinds: dict[Role, ops.Op] = {
        **dict.fromkeys(ops.MOVING_ROLES, ops.Move()),
        Role.ADD: ops.Add(),
        Role.MULTIPLY: ops.Multiply(),
        Role.AVERAGE_POOL: ops.Mean(axes=()),
        Role.CONCATENATE: ops.Concatenate(axis=0),
        Role.NORMALIZATION: ops.Opaque(may_normalize=getattr(call.layer, "groups", 1) == 1),
    }
    return replace(kinds.get(role, ops.Opaque()), role=role, exact=False)


def _with_what_is_inside(op: ops.Opaque, node: Node) -> ops.Opaque:
    parts, kernels_inside = sublayers(node.op), holds_kernels(node)
    # A layer of the user's own that keeps the shape, at the head of a residual branch, is most likely a norm.
    is_unknown = op.role is Role.OTHER and is_foreign(node.op) and not kernels_inside
    may_normalize = op.may_normalize or (is_unknown and node.inputs[0].shape == node.outputs[0].shape)
    # The state of a recurrent layer that the graph shows becomes an input and an output of the file.
    state = CHANGES_STATE if any(isinstance(part, keras.layers.RNN) and part.stateful for part in parts[1:]) else ""
    if any(isinstance(part, keras.layers.StringLookup | keras.layers.IntegerLookup) for part in parts):
        state = READS_A_TABLE
    return replace(op, holds_kernels=kernels_inside, may_normalize=may_normalize, state=state)
