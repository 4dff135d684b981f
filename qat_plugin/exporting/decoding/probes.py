"""Run a part of a program on made-up values."""

import bisect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from qat_plugin.errors import QATError
from qat_plugin.ir.program import Program, Value

Given = Mapping[Value, np.ndarray]
_TOLERANCE = 1e-3
# What a call raises for sizes that it was not written for.
SIZE_ERRORS = ValueError, TypeError, tf.errors.OpError


class NoDecoder(QATError):
    """Its text says what keeps the model from having a cache."""


def is_per_token(value: Value) -> bool:
    """Whether it is a float tensor whose free axes are the batch and then the tokens."""
    return value.is_float and value.shape[:2] == (None, None) and None not in value.shape[2:]


def is_close(found: np.ndarray, expected: np.ndarray) -> bool:
    if found.shape != expected.shape:
        return False
    return bool(np.abs(found - expected).max() <= _TOLERANCE * np.abs(expected).max())


def shape_for(value: Value, length: int) -> tuple[int, ...]:
    """In one sequence of so many tokens."""
    return tuple(size or (length if axis else 1) for axis, size in enumerate(value.shape))


class Probe:
    """A part reaches back to the values for which `is_border` holds. Sequences have no padding."""

    def __init__(self, program: Program, tokens: Value, length: int) -> None:
        self.program = program
        self._tokens = tokens
        # The most tokens that all the parts so far can take.
        self.length = length
        self._random = np.random.default_rng(0)

    def random(self, value: Value, length: int) -> np.ndarray:
        shape = shape_for(value, length)
        if value is self._tokens:
            # Both kinds, because a model may take token 0 for padding.
            return self._random.integers(2, size=shape).astype(value.dtype)
        return self._random.standard_normal(shape, np.float32)

    def borders(self, value: Value, is_border: Callable[[Value], bool]) -> list[Value]:
        """Those that the part which computes `value` reads. The tokens always count as one."""
        found = []
        seen = set()
        pending = list(self.program.producer[value].sources)
        while pending:
            source = pending.pop()
            if source in seen:
                continue
            seen.add(source)
            if source is self._tokens or is_border(source):
                found.append(source)
            elif source in self.program.producer:
                pending += self.program.producer[source].sources
        return found

    def run(self, value: Value, given: Given, length: int, is_border: Callable[[Value], bool]) -> np.ndarray:
        """The borders that are not given are random, so that a result which depends on one does not repeat."""
        known: dict[Value, Any] = {key: tf.constant(array) for key, array in given.items()}

        def compute(wanted: Value) -> None:
            node = self.program.producer[wanted]
            inputs = [
                tf.zeros(shape_for(x, length)) if x not in node.sources and is_per_token(x) else read(x)
                for x in node.inputs
            ]
            for output, result in zip(node.outputs, node.op.call(*inputs), strict=True):
                known.setdefault(output, result)

        def read(wanted: Value) -> Any:
            if wanted in known:
                return known[wanted]
            if wanted is self._tokens or (wanted is not value and is_border(wanted)):
                known[wanted] = tf.constant(self.random(wanted, length))
            elif wanted in self.program.inputs:
                known[wanted] = tf.ones(shape_for(wanted, length), wanted.dtype)
            else:
                compute(wanted)
            return known[wanted]

        return np.asarray(read(value))

    def table(self, rows_for: Callable[[int], np.ndarray]) -> np.ndarray:
        """A row for each position. It lowers `length` to where the rows end, or begin to depend on their number."""
        start = rows_for(2)
        found = {}

        def is_too_long(length: int) -> bool:
            try:
                found[length] = rows_for(length)
            except SIZE_ERRORS:
                return True
            return len(found[length]) != length or not is_close(found[length][:2], start)

        if is_too_long(self.length):
            self.length = bisect.bisect_left(range(self.length), True, lo=3, key=is_too_long) - 1
        return found.get(self.length, start)
