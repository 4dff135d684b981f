"""Find the `Attend` that computes what an attention of the program does, with all that leads in and out of it."""

from dataclasses import dataclass

import numpy as np

from qat_plugin.exporting.decoding.heads import Heads, heads_of
from qat_plugin.exporting.decoding.probes import Given, NoDecoder, Probe, is_close, is_per_token, shape_for
from qat_plugin.ir import ops
from qat_plugin.ir.attention import Attention
from qat_plugin.ir.decoder import Attend
from qat_plugin.ir.program import Instruction, Value

# Enough tokens to tell a bias that falls in a straight line from one in buckets.
_LENGTH = 40
# A score that no cap bends, and one that every cap stops.
_SMALL, _HUGE = 1e-2, 1e8
# A mask that is added to the scores takes them below this.
_MASKED = -5e3


@dataclass(frozen=True)
class Cached:
    op: Attend
    # Of queries, keys and values.
    operands: list[Heads]
    # The value of the program that has the result, by token and then head.
    result: Value
    # Those on the way there.
    quantizers: list[Instruction]


def cached(probe: Probe, attention: Attention) -> Cached:
    return _Reader(probe, attention).read()


def capped(x: np.ndarray, cap: float | None) -> np.ndarray:
    return x if cap is None else cap * np.tanh(x / cap)


class _Reader:
    def __init__(self, probe: Probe, attention: Attention) -> None:
        self._probe = probe
        self._program = probe.program
        self._scores, self._softmax, self._result = attention
        self._is_a_norm: dict[Instruction, bool] = {}
        shape = self._softmax.result.shape
        if len(shape) < 3 or shape[0] or shape[-2:] != (None, None) or None in shape[1:-2]:
            raise self._refusal("does not have its scores by batch, head, query and key")
        self._head_sizes = shape_for(self._softmax.result, 1)[1:-2]

    @property
    def _length(self) -> int:
        return min(_LENGTH, self._probe.length)

    def _refusal(self, reason: str) -> NoDecoder:
        return NoDecoder(f"The attention around {self._softmax.name!r} {reason}.")

    def _is_border(self, value: Value) -> bool:
        """Whether it comes from a layer, as opposed to an op that only moves, scales or turns heads."""
        node = self._program.producer.get(value)
        if node is None or not is_per_token(value):
            return False
        if isinstance(node.op, ops.Weighted | ops.Quantize) or node.op.is_normalization:
            return True
        if node not in self._is_a_norm:
            self._is_a_norm[node] = node.op.may_normalize and self._ignores_size(node)
        return self._is_a_norm[node]

    def _ignores_size(self, node: Instruction) -> bool:
        """Whether its result stays as it is when its large input is doubled."""
        if len(node.inputs) > 1 or not is_per_token(node.inputs[0]) or node.result.shape != node.inputs[0].shape:
            return False
        x = self._probe.random(node.inputs[0], self._length) * _HUGE
        once, twice = (
            self._probe.run(node.result, {node.inputs[0]: y}, self._length, is_per_token) for y in (x, 2 * x)
        )
        return is_close(once, twice)

    def _run(self, value: Value, given: Given, length: int) -> np.ndarray:
        return self._probe.run(value, given, length, self._is_border)

    def read(self) -> Cached:
        queries, keys, values = operands = self._operands()
        shift = self._logits(0, self._length)
        # The first query sees the first key under every mask.
        scale, reach = (float((self._logits(x, self._length) - shift)[0, 0, 0]) / x for x in (_SMALL, _HUGE))
        slopes = shift[:, 1, 1] - shift[:, 1, 0]
        op = Attend(
            heads=len(queries.columns),
            key_heads=len(keys.columns),
            head_size=keys.columns.shape[1],
            scale=scale * queries.factor * keys.factor,
            cap=reach * _HUGE if reach < scale / 2 else None,
            slopes=slopes if slopes.any() else None,
            window=self._window(),
        )
        if values.columns.shape != keys.columns.shape:
            raise self._refusal("has other heads for its values than for its keys")
        given = {each.source: self._probe.random(each.source, self._length) for each in operands}
        expected = _attended(op, *(each.of(given[each.source]) for each in operands))
        return Cached(op, operands, *self._last_value_like(expected, given))

    def _operands(self) -> list[Heads]:
        axes = self._axes_at_the_softmax()
        first, second = self._scores.op.axes[:2]
        queries = 0 if axes[-2] in first else 1
        summed = "".join(axis for axis in first if axis in second and axis not in axes)
        weights = 0 if self._comes_from(self._result.inputs[0], self._softmax) else 1
        of_weights = self._result.op.axes[weights]
        own = "".join(axis for axis in self._result.op.axes[1 - weights] if axis not in of_weights)
        return [
            self._heads(self._scores, queries, axes[-2], axes[1:-2], summed),
            self._heads(self._scores, 1 - queries, axes[-1], axes[1:-2], summed),
            self._heads(self._result, 1 - weights, of_weights[-1], of_weights[1:-2], own),
        ]

    def _comes_from(self, value: Value, origin: Instruction) -> bool:
        node = self._program.producer.get(value)
        if node is None or node is origin or self._is_border(value):
            return node is origin
        return any(self._comes_from(source, origin) for source in node.sources)

    def _axes_at_the_softmax(self) -> str:
        """The letters of the first product's result, in the order that the transposes behind it leave them in."""
        order = np.arange(self._softmax.result.rank)
        node = self._softmax
        while node is not self._scores:
            if isinstance(node.op, ops.Transpose):
                order = np.take(node.op.order, order)
            node = self._program.producer[next(x for x in node.sources if self._comes_from(x, self._scores))]
        return "".join(self._scores.op.axes[2][axis] for axis in order)

    def _heads(self, product: Instruction, place: int, token_axis: str, head_axes: str, own_axis: str) -> Heads:
        operand, axes = product.inputs[place], product.op.axes[place]
        source = self._source_of(operand)
        # Keys and values lack the axis of the queries that share them.
        present = "".join(axis for axis in head_axes if axis in axes)
        missing = [1 + index for index, axis in enumerate(head_axes) if axis not in axes]

        def run(x: np.ndarray) -> np.ndarray:
            found = self._run(operand, {source: x}, x.shape[1])
            ordered = np.expand_dims(np.einsum(f"{axes}->{token_axis}{present}{own_axis}", found), missing)
            length, size = len(ordered), ordered.shape[-1]
            return np.broadcast_to(ordered, (length, *self._head_sizes, size)).reshape(length, -1, size)

        return heads_of(self._probe, source, run, self._length, sorts=product is self._scores)

    def _source_of(self, operand: Value) -> Value:
        if self._is_border(operand):
            return operand
        borders = self._probe.borders(operand, self._is_border)
        if len(borders) > 1:
            # A layer may read a tensor only for its shape.
            given = {border: self._probe.random(border, self._length) for border in borders}
            plain = self._run(operand, given, self._length)
            changed = {x: self._run(operand, given | {x: 1 - given[x]}, self._length) for x in borders}
            borders = [border for border in borders if not is_close(changed[border], plain)]
        if len(borders) != 1 or not is_per_token(borders[0]):
            raise self._refusal("does not take its queries, keys and values from one layer each")
        return borders[0]

    def _logits(self, score: float, length: int) -> np.ndarray:
        """What the softmax gets, by head, query and key, if every score is this."""
        scores = np.full(shape_for(self._scores.result, length), score, np.float32)
        logits = self._run(self._softmax.inputs[0], {self._scores.result: scores}, length)
        return logits.reshape(-1, length, length) * self._softmax.op.factor

    def _window(self) -> int | None:
        length = self._probe.length
        if self._softmax.op.masked:
            seen = self._run(self._softmax.inputs[-1], {}, length).astype(bool)
        else:
            seen = self._logits(0, length) > _MASKED
        window = int(seen.reshape(-1, length)[-1].sum())
        if not (seen == _band(length, window)).all():
            raise self._refusal("does not look at all the tokens so far, nor at a window of the latest")
        return window if window < length else None

    def _last_value_like(self, expected: np.ndarray, given: Given) -> tuple[Value, list[Instruction]]:
        """Of the values from the second product up to the next layer. Also gives the quantizers that it passes."""
        found = None
        quantizers = []
        node: Instruction | None = self._result
        while node is not None and not self._is_border(node.result):
            value = node.result
            if isinstance(node.op, ops.Quantize):
                quantizers.append(node)
                given = {**given, value: given[node.inputs[0]]}
            else:
                given = {**given, value: self._run(value, given, self._length)}
            if is_per_token(value) and is_close(given[value].ravel(), expected.ravel()):
                found = value, list(quantizers)
            readers = [reader for reader in self._program.consumers[value] if value in reader.sources]
            node = readers[0] if len(readers) == 1 else None
        if found is None:
            raise self._refusal("does more than group heads, turn them by position, and scale, cap or tilt the scores")
        return found


def _band(length: int, window: int) -> np.ndarray:
    return np.tri(length, dtype=bool) & ~np.tri(length, k=-window, dtype=bool)


def _attended(op: Attend, queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """What `op` means. All four have the tokens first, then the heads."""
    length = len(queries)
    keys, values = (np.repeat(x, op.heads // op.key_heads, axis=1) for x in (keys, values))
    scores = capped(np.einsum("qhd,khd->hqk", queries, keys) * op.scale, op.cap)
    if op.slopes is not None:
        scores = scores + op.slopes[:, None, None] * np.arange(length)
    scores = np.where(_band(length, op.window or length), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)
