"""What happens to queries, keys or values between the layer that makes them and a product of attention."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qat_plugin.exporting.decoding.probes import Probe, shape_for
from qat_plugin.ir.decoder import Rotate
from qat_plugin.ir.program import Value


@dataclass(frozen=True)
class Heads:
    source: Value
    # For each head and each of its values, the place among the source's values of one token.
    columns: np.ndarray
    factor: float
    rotation: Rotate | None

    def of(self, x: np.ndarray) -> np.ndarray:
        """By token, head and value, and without the factor. `x` is the source's value for one sequence."""
        length = x.shape[1]
        heads = x.reshape(length, -1)[:, self.columns]
        if self.rotation is None:
            return heads
        cosines = self.rotation.cosines[:length, None]
        sines = self.rotation.sines[:length, None]
        first, second = _pairs(cosines.shape[-1], self.rotation.interleaved)
        turned = heads.copy()
        turned[..., first] = heads[..., first] * cosines - heads[..., second] * sines
        turned[..., second] = heads[..., second] * cosines + heads[..., first] * sines
        return turned


def _pairs(count: int, interleaved: bool) -> tuple[slice, slice]:
    if interleaved:
        return slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    return slice(count), slice(count, 2 * count)


def heads_of(probe: Probe, source: Value, run: Callable[[np.ndarray], np.ndarray], length: int, sorts: bool) -> Heads:
    """`run` takes a value of the source, and gives the operand by token, head of queries and value.

    With `sorts`, a head's values are taken in the source's order. No score changes if queries and keys both are.
    """
    width = math.prod(shape_for(source, 1))

    def for_every_token(row: np.ndarray, count: int) -> np.ndarray:
        return run(np.tile(row.astype(np.float32), count).reshape(shape_for(source, count)))

    # Nothing is turned at the first position, so there each value shows where it comes from.
    factors = for_every_token(np.ones(width), length)[0]
    numbers = for_every_token(np.arange(width), length)[0]
    columns = np.rint(np.nan_to_num(numbers / factors).clip(0, width - 1)).astype(int)
    head_size = columns.shape[1]
    order = np.argsort(columns[0]) if sorts else np.arange(head_size)
    repeats = len(columns) // len(np.unique(columns, axis=0))
    columns = columns[::repeats, order]
    factor = float(factors[0, order[-1]])

    def first_head(lit: slice, count: int) -> np.ndarray:
        """For a source of zeros, with ones at these places of the head."""
        row = np.isin(np.arange(width), columns[0, lit])
        return for_every_token(row, count)[:, 0, order] / factor

    partner = int(np.flatnonzero(first_head(slice(1), length)[1]).max(initial=0))
    if not partner:
        return Heads(source, columns, factor, None)
    interleaved = partner == 1
    first, second = _pairs(head_size // 2 if interleaved else partner, interleaved)
    table = probe.table(lambda count: first_head(first, count))
    rotation = Rotate(head_size=head_size, cosines=table[:, first], sines=table[:, second], interleaved=interleaved)
    return Heads(source, columns, factor, rotation)
