"""`summary`: what is quantized, in which format, and what is not."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import keras
from rich.filesize import decimal

from qat_plugin.in_place.flat_view import trace_with_dormant
from qat_plugin.ir.ops import BatchNorm, Opaque, SelfContained
from qat_plugin.layers.activation import ActivationQuantizer, Quantizer
from qat_plugin.layers.dormancy import is_dormant
from qat_plugin.layers.lookup import has_blocks, input_quantizer, target_of, without_dormant
from qat_plugin.layers.mends import SMOOTHED, Mend, Mendable, tally
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.floats import why_float
from qat_plugin.planning.support import Target
from qat_plugin.tables import Tabular
from qat_plugin.tracing.adapters import adapters_of
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.importing import op_of


@dataclass(frozen=True)
class Row:
    """A layer with weights, or an activation quantizer. Bits are None where values stay in float."""

    name: str
    kind: str
    weight_bits: int | None
    activation_bits: int | None
    grid: str
    size_bytes: int
    note: str
    # Whether it has a quantized kernel that `trainable=False` keeps from training.
    is_frozen: bool = False
    # What calibration changed here to mend damage.
    mend: Mend | None = None


@dataclass(frozen=True, repr=False)
class Summary(Tabular):
    rows: tuple[Row, ...]
    float_bytes: int
    target: str = "tensorrt"

    @property
    def size_bytes(self) -> int:
        """The size of the weights, with the quantized values packed at their own width."""
        return sum(row.size_bytes for row in self.rows)

    @property
    def kernels(self) -> int:
        """How many are quantized."""
        return sum(row.weight_bits is not None for row in self.rows)

    @property
    def frozen_kernels(self) -> int:
        return sum(row.is_frozen for row in self.rows)

    def frozen_note(self) -> str:
        """Empty if all kernels train."""
        if not self.frozen_kernels:
            return ""
        verbs = "is frozen, and does" if self.frozen_kernels == 1 else "are frozen, and do"
        return f"{self.frozen_kernels} of {self.kernels} quantized kernels {verbs} not train."

    def mended_note(self) -> str:
        """Empty if calibration mended nothing."""
        mends = [row.mend for row in self.rows if row.mend]
        return f"Calibration mended damage, with {tally(mends)}." if mends else ""

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]], Sequence[str]]:
        rows = [
            [
                row.name,
                row.kind,
                str(row.weight_bits or ("float" if row.size_bytes else "")),
                str(row.activation_bits or "float"),
                row.grid,
                decimal(row.size_bytes) if row.size_bytes else "",
                row.note,
            ]
            for row in self.rows
        ]
        total = (
            f"{self.kernels} layers quantized for {self.target}. Weights take "
            f"{decimal(self.size_bytes)} packed, and {decimal(self.float_bytes)} in float32."
        )
        footer = [line for line in (total, self.frozen_note(), self.mended_note()) if line]
        return ["Layer", "Type", "Weight bits", "Input bits", "Format", "Size", "Note"], rows, footer


def summary(qmodel: keras.Model) -> Summary:
    """Each layer's bits, format and size, and every weight left in float with the reason. Print it."""
    planned = without_dormant(trace_with_dormant(qmodel, "summary"), keeps_mended=True)
    graph = without_dormant(planned)
    calls = {node.name: node for node in graph.layers()}
    target = target_of(qmodel)
    in_blocks = has_blocks(qmodel)
    rows = []
    float_bytes = 0
    for node in planned.layers():
        if isinstance(node.op, Quantizer):
            rows.append(_with_mend(_quantizer_row(node), node))
        elif isinstance(node.op, KernelWrapper):
            row = _float_kernel_row(node) if is_dormant(node.op) else _wrapper_row(graph, calls[node.name], in_blocks)
            rows.append(_with_mend(row, node))
            float_bytes += 4 * node.op.layer.count_params()
        elif node.op.weights:
            rows.append(_float_row(graph, calls[node.name], target))
            float_bytes += 4 * node.op.count_params()
    return Summary(tuple(rows), float_bytes, target.name)


def _with_mend(row: Row, node: Node) -> Row:
    mend = node.op.mend if isinstance(node.op, Mendable) else None
    return replace(row, note="; ".join(filter(None, [row.note, str(mend)])), mend=mend) if mend else row


def _float_kernel_row(node: Node) -> Row:
    layer = node.op.layer
    return Row(node.name, type(layer).__name__, None, None, "", 4 * layer.count_params(), "")


def _float_row(graph: Graph, node: Node, target: Target) -> Row:
    kind = type(node.op).__name__
    if isinstance(op_of(node), BatchNorm):
        kind, note = "BatchNormalization", "becomes a scale and an offset at freeze"
    elif target.integer_only and _is_rounded(graph, node):
        note = "an integer op; its constants are rounded at export"
    else:
        note = why_float(node)
    return Row(node.name, kind, None, None, "", 4 * node.op.count_params(), note)


def _is_rounded(graph: Graph, node: Node) -> bool:
    readers = graph.consumers[node.outputs[0]]
    rounded = all(isinstance(reader.op, Quantizer) and not reader.op.idle for reader in readers)
    return bool(readers and rounded and input_quantizer(graph, node)) and not isinstance(op_of(node), Opaque)


def _quantizer_row(node: Node) -> Row:
    qtype = node.op.qtype
    if node.op.idle or is_dormant(node.op):
        note = "stays in float, as rounding here harms an output" if node.op.idle else ""
        return Row(node.name, "quantizer", None, None, "", 0, note)
    if isinstance(node.op, ActivationQuantizer) and not node.op.has_range():
        span = "no range yet"
    elif qtype.asymmetric:
        span = "zero at {}, {:.3g} to {:.3g}".format(int(node.op.zero_point()), *node.op.ends())
    else:
        span = f"up to {float(node.op.scale()) * qtype.high:.3g}"
    return Row(node.name, "quantizer", None, qtype.bits, f"{qtype}, {span}", 0, node.op.reason)


def _wrapper_row(graph: Graph, node: Node, among_blocks: bool) -> Row:
    wrapper = node.op
    kind = type(wrapper.layer).__name__
    parameters = wrapper.layer.count_params()
    if wrapper.block_size:
        granularity = f"blocks of {wrapper.block_size}"
    else:
        granularity = "per channel" if wrapper.per_channel else "per tensor"
    weights = math.prod(wrapper.kernel.shape)
    # The scales, and the layer's other weights.
    floats = math.prod(wrapper.format.scale_shape(wrapper.kernel.shape)) if wrapper.format.block else 1
    floats += parameters - weights
    size_bytes = math.ceil(weights * wrapper.qtype.nominal_bits / 8) + 4 * floats
    quantizer = input_quantizer(graph, node)
    input_bits = quantizer.qtype.bits if quantizer else None
    notes = "; ".join(_wrapper_notes(node, quantizer is not None, among_blocks))
    grid = f"{wrapper.qtype}, {granularity}"
    return Row(node.name, kind, wrapper.qtype.bits, input_bits, grid, size_bytes, notes, _is_frozen(wrapper))


def _is_frozen(wrapper: KernelWrapper) -> bool:
    """A kernel with LoRA trains through its adapters. After `freeze`, nothing is meant to train."""
    variables = wrapper.kernel, *adapters_of(wrapper.layer, wrapper.kernel_name)
    return isinstance(wrapper, QuantizedLayer) and not any(variable.trainable for variable in variables)


def _wrapper_notes(node: Node, has_quantized_input: bool, among_blocks: bool) -> Iterator[str]:
    wrapper = node.op
    if among_blocks and not wrapper.block_size:
        yield "no blocks: a first or last layer, or one that no 4-bit kernel takes"
    elif not (has_quantized_input or wrapper.block_size or isinstance(op_of(node), SelfContained)):
        yield "weights only: computes in float"
    if _is_frozen(wrapper):
        yield "frozen"
    if smoothed := wrapper.record.get(SMOOTHED):
        yield f"smoothed: its input's outliers are up to {smoothed['factor']:g} times smaller; it costs nothing"
    if wrapper.record.get("pruned"):
        yield "pruned: its zeros stay"
    if wrapper.qtype.reduced:
        yield "7 bits, to be fast on every CPU"
    if narrow := getattr(wrapper, "widened_from", None):
        yield f"first or last layer: {wrapper.qtype.bits} bits for {narrow.bits}, by first_last_bits"
