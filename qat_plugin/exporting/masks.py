"""Keras's masks travel on its tensors. In a program they are values, which ops make and read like any other."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from qat_plugin.decompose.primitives import Step
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Value
from qat_plugin.layers.wrapper import unwrapped
from qat_plugin.tracing.graph import Node
from qat_plugin.tracing.keras_private import mask_on, takes_mask, with_mask
from qat_plugin.tracing.masks import heeds_masks
from qat_plugin.tracing.recurrent import gets_mask

# Keras's layers for these leave masked operands out.
_MASK_AWARE_MERGES = ops.Multiply, ops.Maximum, ops.Minimum, ops.Average


class Seen(NamedTuple):
    """For each input and each result of a call, its mask or None."""

    arriving: list[Value | None]
    leaving: list[Value | None]


class MaskTrace:
    """Watches one trace of a graph."""

    def __init__(self) -> None:
        self._values: dict[Any, Value] = {}

    def masks_on(self, tensors: Sequence[Any]) -> list[Value | None]:
        return [None if mask is None else self._value(mask) for mask in map(mask_on, tensors)]

    def _value(self, mask: Any) -> Value:
        return self._values.setdefault(mask.ref(), Value(tuple(mask.shape), mask.dtype.name))


def with_explicit_masks(node: Node, instruction: Instruction, seen: Seen, made: set[Value]) -> list[Instruction]:
    """The instruction, followed by those that compute its new masks. The new masks are added to `made`."""
    op = instruction.op
    reads_values = not (instruction.op.exact and any(seen.arriving))
    new = {mask: index for index, mask in enumerate(seen.leaving) if mask and mask not in made}
    made.update(new)
    makers = [
        _with_mask_inputs(replace(instruction, op=_mask_op(op, index), outputs=[mask]), seen.arriving, reads_values)
        for mask, index in new.items()
    ]
    if isinstance(op, ops.Mask):
        # Only the scores tell how many queries and keys a causal mask is for.
        needs_sizes = any(value.is_float and None in value.shape[2:] for value in instruction.inputs)
        return [_with_mask_inputs(instruction, seen.arriving, reads_values=needs_sizes)]
    if op.masked and isinstance(op, ops.Reshape):
        # It only puts a mask on the tensor, which the makers now compute.
        plain = replace(op, masked=False, call=lambda x: [tf.identity(x)])
        return [replace(instruction, op=plain, inputs=instruction.inputs[:1]), *makers]
    if op.masked or not any(seen.arriving) or not _uses_masks(node, op):
        return [instruction, *makers]
    has_one_form = isinstance(op, ops.Recurrent) or (isinstance(op, ops.Mean) and op.axes == (1,))
    if has_one_form and seen.arriving[0]:
        return [_with_mask_inputs(replace(instruction, op=replace(op, masked=True)), seen.arriving[:1]), *makers]
    return [_with_mask_inputs(replace(instruction, op=replace(op, exact=False)), seen.arriving), *makers]


def _uses_masks(node: Node, op: ops.Op) -> bool:
    layer = unwrapped(node.op)
    if isinstance(layer, Step) or not heeds_masks(layer):
        return False
    if isinstance(op, ops.Recurrent):
        return gets_mask(layer, len(node.inputs))
    return not op.exact or takes_mask(layer) or isinstance(op, _MASK_AWARE_MERGES)


def _mask_op(op: ops.Op, index: int) -> ops.Mask:
    call: Any = op.call
    return ops.Mask(origin=op.origin, call=lambda *tensors: [mask_on(call(*tensors)[index])])


def _with_mask_inputs(
    instruction: Instruction, masks: Sequence[Value | None], reads_values: bool = True
) -> Instruction:
    """The instruction with its inputs' masks as further inputs. Unless `reads_values`, float inputs are dropped."""
    call: Callable[..., list[Any]] = instruction.op.call
    kept = [value for value in instruction.inputs if reads_values or not value.is_float]
    inputs = [*kept, *dict.fromkeys(filter(None, masks))]

    def masked(*tensors: Any, **options: Any) -> list[Any]:
        given = dict(zip(inputs, tensors, strict=True))
        # Copies, since attention takes the masks off the tensors that it gets.
        own = {x: tf.identity(given[x]) if x in given else _zeros(x, tensors) for x in instruction.inputs}
        for value, mask in zip(instruction.inputs, masks, strict=False):
            with_mask(own[value], given[mask] if mask else None)
        return call(*(own[value] for value in instruction.inputs), **options)

    return replace(instruction, op=replace(instruction.op, call=masked), inputs=inputs)


def _zeros(value: Value, masks: Sequence[Any]) -> Any:
    """A stand-in for a dropped input. Each free size comes from the first mask with that axis, or is one."""

    def size(axis: int) -> Any:
        return next((tf.shape(mask)[axis] for mask in masks if mask.shape.rank > axis), 1)

    return tf.zeros([size(axis) if own is None else own for axis, own in enumerate(value.shape)])
