"""The LiteRT ops that read a table: functions of one integer value, and embeddings."""

from typing import NamedTuple

import numpy as np

from qat_plugin.exporting.litert.emitting import Request
from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor
from qat_plugin.exporting.storage import INT8_OFFSET, stored
from qat_plugin.numerics.qtype import INT16, QParams

# The 16-bit range is cut into stretches of this many values. Within a stretch, all pieces have the same width.
STRETCH = 1024


def looked_up(builder: Builder, x: Tensor, table: np.ndarray, qparams: QParams, in_float: bool) -> Tensor:
    """`table` has the quantized result for each 8-bit input."""
    positions = builder.each("SUB", builder.each("CAST", x, kind="int32"), INT8_OFFSET)
    if in_float and qparams.is_wide:
        return builder.each("CAST", builder.gather(builder.constant(table, "float32"), positions), kind=qparams)
    return builder.gather(builder.qvalues(table, qparams), positions)


def entries(builder: Builder, table: Tensor, positions: Tensor) -> Tensor:
    """A GPU gathers only by a flat list of positions."""
    if positions.kind != "int32":
        positions = builder.each("CAST", positions, kind="int32")
    return builder.reshape(builder.gather(table, builder.flattened(positions)), positions.shape, positions)


class Pieces(NamedTuple):
    """A function of each 16-bit value, which as a table would take 128 kB, as straight pieces.

    They are short only where it bends. `widths` and `firsts` have an entry for each stretch: the width of its pieces,
    and the number of its first one.
    """

    widths: np.ndarray
    firsts: np.ndarray
    starts: np.ndarray
    slopes: np.ndarray


def pieces_of(wanted: np.ndarray, tolerance: float) -> Pieces:
    stretches = [_straight_pieces(stretch, tolerance / 2) for stretch in wanted.reshape(-1, STRETCH)]
    counts, widths = np.transpose([pieces.shape for pieces in stretches])
    starts = np.concatenate([pieces[:, 0] for pieces in stretches])
    return Pieces(widths, np.cumsum(counts) - counts, starts, np.concatenate(list(map(_slopes, stretches))))


def interpolated(
    builder: Builder, x: Tensor, wanted: np.ndarray, qparams: QParams, tolerance: float, in_float: bool
) -> Tensor:
    """`wanted` has the unrounded result for each 16-bit input. LiteRT Micro gathers and divides only `in_float`."""
    unit = 2 ** (30 - qparams.storage.bits)
    widths, firsts, starts, slopes = pieces_of(wanted, tolerance)
    firsts = firsts - np.arange(len(widths)) * STRETCH // widths
    starts_as_stored = np.round((starts + int(stored(0, qparams)) + 0.5) * unit)

    kind = "float32" if in_float else "int32"
    each = builder.each

    def number(value: object) -> Tensor:
        return builder.constant(value, kind)

    def entry(table: object, position: Tensor) -> Tensor:
        return builder.gather(number(table), each("CAST", position, kind="int32") if in_float else position)

    position = each("SUB", each("CAST", x, kind=kind), number(INT16.low))
    region = each("FLOOR_DIV", position, number(STRETCH))
    width = entry(widths, region)
    piece = each("ADD", entry(firsts, region), each("FLOOR_DIV", position, width))
    slope = entry(np.round(slopes * unit), piece)
    rise = each("MUL", slope, each("FLOOR_MOD", position, width))
    total = each("ADD", entry(starts_as_stored, piece), rise)
    return each("CAST", each("FLOOR_DIV", total, number(unit)), kind=qparams)


def _slopes(pieces: np.ndarray) -> np.ndarray:
    return (pieces[:, -1] - pieces[:, 0]) / max(pieces.shape[1] - 1, 1)


def _straight_pieces(values: np.ndarray, tolerance: float) -> np.ndarray:
    """`values` as rows, halved until each row is within `tolerance` of a straight line."""
    pieces = values[None]
    while np.abs(pieces[:, :1] + _slopes(pieces)[:, None] * np.arange(pieces.shape[1]) - pieces).max() > tolerance:
        pieces = pieces.reshape(2 * len(pieces), -1)
    return pieces


def _ids(request: Request) -> Tensor:
    ids = request.x
    return ids if ids.kind in ("int32", "int64") else request.builder.each("CAST", ids, kind="int32")


def integer_rows(request: Request) -> tuple[Tensor, Tensor]:
    """The ids, and the kernel's own integers in those rows."""
    builder, ids = request.builder, _ids(request)
    table = builder.qvalues(request.node.op.kernel.qvalues.astype(np.int16) + 128, QParams(1.0, 128))
    return ids, builder.gather(builder.name(table, f"{request.node.name}/kernel"), ids)


def embedding(request: Request) -> Tensor:
    """The table is stored with the result's scale and zero point, unless that would take more room than its own."""
    builder, qparams = request.builder, request.qparams
    kernel = request.node.op.kernel
    if not (qparams.is_wide or request.shares_kernel):
        table = builder.qvalues(qparams.qvalue(kernel.values()), qparams)
        return builder.gather(builder.name(table, f"{request.node.name}/kernel"), _ids(request))
    ids, rows = integer_rows(request)
    scales = np.broadcast_to(kernel.scales, (len(kernel.qvalues), 1))
    own = QParams(float(scales.max()) / INT16.high, 0, True)
    factors = builder.gather(builder.qvalues(own.qvalue(scales), own), ids)
    wide_rows = builder.each("CAST", rows, kind=QParams(1.0, 0, True))
    product = builder.each("MUL", wide_rows, factors, kind=qparams.widened())
    return product if qparams.is_wide else builder.each("QUANTIZE", product, kind=qparams)


def embedding_error(request: Request) -> float:
    """The rows' scales may be rounded to 16 bits."""
    kernel = request.node.op.kernel
    return 0.5 + kernel.qtype.high * float(kernel.scales.max()) / INT16.high / request.qparams.scale
