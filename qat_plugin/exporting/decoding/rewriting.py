"""From the forward pass to a `Decoder`. Outside attention, every op has to treat each token alone."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from qat_plugin.exporting.decoding.attention import Cached, cached
from qat_plugin.exporting.decoding.heads import Heads
from qat_plugin.exporting.decoding.probes import SIZE_ERRORS, NoDecoder, Probe, is_close, is_per_token, shape_for
from qat_plugin.exporting.decoding.products import flat, reshape, with_matrices
from qat_plugin.ir import ops
from qat_plugin.ir.attention import attentions
from qat_plugin.ir.decoder import Attend, Decoder, LastToken
from qat_plugin.ir.program import Instruction, Program, Value
from qat_plugin.lowering.pieces import Pieces

# With tokens on the first two axes of all their tensors, these cannot mix them or tell them apart.
_PER_TOKEN = ops.Pointwise | ops.Norm | ops.Quantize | ops.MatMul | ops.Lookup
_PER_TOKEN_IF_EXACT = ops.Einsum | ops.Merge | ops.Affine | ops.Identity
# The first is shorter than any table of positions.
_TRIED_LENGTHS = 2, 40


def decoder_of(program: Program, length: int) -> Decoder:
    """For so many tokens, or for fewer if the model takes no more. Raises `NoDecoder`."""
    rewriter = _Rewriter(program, length)
    decoding = _for_the_last_token(with_matrices(rewriter.rewritten()))
    return Decoder(decoding, rewriter.probe.length)


def tokens_of(program: Program) -> Value:
    """The input that has the tokens."""
    others = [value for value in program.inputs if "mask" not in value.name]
    if len(others) != 1 or others[0].is_float:
        names = [value.name for value in program.inputs]
        raise NoDecoder(f"It takes {names}, and a decoder takes only token ids and their padding mask.")
    if any(value.shape != (None, None) for value in program.inputs):
        raise NoDecoder("Its inputs have a fixed size, and a decoder takes any number of tokens.")
    return others[0]


@contextlib.contextmanager
def _trying(node: Instruction) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except (*SIZE_ERRORS, IndexError) as error:
        raise NoDecoder(f"The ops around {node.name!r} do not work on a few tokens alone.") from error


class _Rewriter:
    def __init__(self, program: Program, length: int) -> None:
        self._program = program
        self._tokens = tokens_of(program)
        self._positions = Value((None, None), "int32", "positions")
        self.probe = Probe(program, self._tokens, length)
        if len(program.outputs) != 1 or program.outputs[0].rank != 3 or not is_per_token(program.outputs[0]):
            raise NoDecoder("It does not give one row of logits for each token, and nothing else.")

    def rewritten(self) -> Program:
        program = self._program
        found: dict[Value, Cached] = {}
        for attention in attentions(program):
            with _trying(attention.softmax):
                each = cached(self.probe, attention)
            found[each.result] = each
        needed = set(program.outputs)
        backwards: list[Instruction] = []
        for node in reversed(program.nodes):
            for value in [value for value in node.outputs if value in needed]:
                with _trying(node):
                    new = self._attention(node, found[value]) if value in found else self._alone(node, value)
                backwards += reversed(new)
                needed.update(source for piece in new for source in piece.inputs)
        if not any(isinstance(node.op, Attend) for node in backwards):
            raise NoDecoder("It has no attention, whose keys and values a cache would hold.")
        masks = [self._ones(value) for value in program.inputs if value is not self._tokens]
        nodes = [*masks, *dict.fromkeys(reversed(backwards))]
        return Program([self._tokens, self._positions], program.outputs, nodes)

    def _ones(self, mask: Value) -> Instruction:
        op = ops.Opaque(call=lambda tokens: [tf.ones_like(tokens, mask.dtype)])
        return Instruction(mask.name, op, [self._tokens], [mask])

    def _attention(self, node: Instruction, found: Cached) -> list[Instruction]:
        queries, keys, values = (self._heads(node, each) for each in found.operands)
        queries.add(found.op, queries.value.shape, keys.value, values.value)
        for quantizer in found.quantizers:
            queries.add(quantizer.op, queries.value.shape)
        reshape(queries, found.result.shape)
        return [*keys.nodes, *values.nodes, *queries.finish()]

    def _heads(self, node: Instruction, heads: Heads) -> Pieces:
        pieces = Pieces(replace(node, inputs=[heads.source]))
        reshape(pieces, flat(heads.source))
        columns = heads.columns.ravel().astype(np.int32)
        if not np.array_equal(columns, np.arange(pieces.value.shape[2] or 0)):
            pieces.add(ops.Rearrange(call=lambda x: [tf.gather(x, columns, axis=2)]), (None, None, len(columns)))
        if heads.rotation:
            pieces.add(heads.rotation, pieces.value.shape, self._positions)
        return pieces

    def _alone(self, node: Instruction, value: Value) -> list[Instruction]:
        """What computes `value` from the newest tokens alone."""
        # Any other tensor was tried along with the one that reads it.
        if not is_per_token(value):
            return [node]
        is_known = isinstance(node.op, _PER_TOKEN) or (isinstance(node.op, _PER_TOKEN_IF_EXACT) and node.op.exact)
        if is_known and all(is_per_token(x) or x is self._tokens for x in node.inputs):
            return [node]
        borders = self.probe.borders(value, is_per_token)
        if all(self._treats_tokens_alone(value, borders, length) for length in _TRIED_LENGTHS):
            return [node]
        return self._with_a_table(node, value, borders)

    def _treats_tokens_alone(self, value: Value, borders: list[Value], length: int) -> bool:
        given = {border: self.probe.random(border, length) for border in borders}
        whole = self.probe.run(value, given, length, is_per_token)
        for place in slice(1), slice(-1, None):
            alone = self.probe.run(value, {border: x[:, place] for border, x in given.items()}, 1, is_per_token)
            if not is_close(alone, whole[:, place]):
                return False
        return True

    def _with_a_table(self, node: Instruction, value: Value, borders: list[Value]) -> list[Instruction]:
        """For a value that is a function of the position, or that plus another value."""

        def rows_for(length: int) -> np.ndarray:
            zeros = {border: np.zeros(shape_for(border, length), border.dtype) for border in borders}
            return self.probe.run(value, zeros, length, is_per_token)[0]

        rows = self.probe.table(rows_for)
        length = min(self.probe.length, _TRIED_LENGTHS[-1])
        given = {border: self.probe.random(border, length) for border in borders}
        found = self.probe.run(value, given, length, is_per_token)[0]
        table = rows.reshape(len(rows), -1)
        layout = ops.KernelLayout("embeddings", table.shape, (0,))
        pieces = Pieces(Instruction(node.name, node.op, [self._positions], [value]))
        pieces.add(ops.Lookup(layout=layout, kernel=table, call=functools.partial(_rows, table)), flat(value))
        reshape(pieces, value.shape)
        if is_close(found, rows[:length]):
            return pieces.finish()
        for border, x in given.items():
            if border.shape == value.shape and is_close(found, rows[:length] + x[0]):
                pieces.add(ops.Add(call=lambda a, b: [a + b]), value.shape, border)
                return pieces.finish()
        raise NoDecoder(f"{node.name!r} mixes tokens otherwise than by attention, or treats them by their position.")


def _rows(table: np.ndarray, positions: Any) -> list[Any]:
    """A phone's GPU takes only a flat list of positions."""
    rows = tf.gather(table, tf.reshape(positions, [-1]))
    return [tf.reshape(rows, [tf.shape(positions)[0], tf.shape(positions)[1], table.shape[1]])]


def _for_the_last_token(program: Program) -> Program:
    """Drops the other tokens at the first value behind the last attention that all later ops depend on alone."""
    logits = cut = program.outputs[0]
    needed = {logits}
    for node in reversed(program.nodes):
        if isinstance(node.op, Attend):
            break
        needed = needed.difference(node.outputs).union(node.inputs)
        if len(needed) == 1 and is_per_token(only := next(iter(needed))):
            cut = only
    last = Value(cut.shape)
    nodes = []
    for node in program.nodes:
        nodes.append(replace(node, inputs=[last if value is cut else value for value in node.inputs]))
        if cut in node.outputs:
            nodes.append(Instruction(node.name, LastToken(), [cut], [last]))
    return Program(program.inputs, [last if cut is logits else logits], nodes)
