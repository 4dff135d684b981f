"""Connect the wrappers and batch norms of a new model to the layers that they depend on."""

from qat_plugin.ir.patterns import norm_after
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.integer_bias import IntegerBiasLayer
from qat_plugin.layers.lookup import input_quantizer
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.planning.schemes import NormScale
from qat_plugin.tracing.graph import Graph, Tensor
from qat_plugin.tracing.importing import Imported


def introduce_neighbours(graph: Graph, *, starts_scales: bool = True) -> None:
    """Give wrappers the input quantizer and the batch norm that they depend on, and then initialize their scales."""
    note_few_bits_after_norms(graph)
    imported = Imported(graph)
    for node in graph.layers():
        if not isinstance(node.op, QuantizedLayer):
            continue
        rounds_bias = isinstance(node.op, IntegerBiasLayer)
        if rounds_bias or node.op.norm_scale is NormScale.IN_KERNEL:
            norm = norm_after(imported.program, imported.instruction[node])
            quantizer = input_quantizer(graph, node) if rounds_bias else None
            node.op.sit_between(quantizer, imported.node[norm].op if norm else None)
            if norm is None and node.op.norm_scale is NormScale.IN_KERNEL:
                # The norm is on the other side of a block's border.
                node.op.note(norm_scale=NormScale.IN_SCALES.value, wants_one_scale=True)
        if starts_scales:
            # A block that is being loaded has its mark from the file, and not yet its weights.
            if not node.op.is_pruned:
                node.op.notice_pruning()
            node.op.fit_scales()


def note_few_bits_after_norms(graph: Graph) -> None:
    """Tell each batch norm the fewest bits below 8 that its outputs are rounded to before they reach a kernel."""
    widths: dict[Tensor, set[int]] = {}
    for node in reversed(graph.nodes):
        later = {bits for tensor in node.outputs for bits in widths.get(tensor, ())}
        if isinstance(node.op, ScheduledBatchNorm):
            node.op.note(rounded_to_bits=min(later, default=None))
        elif not isinstance(node.op, QuantizedLayer):
            if isinstance(node.op, ActivationQuantizer):
                later = {node.op.qtype.bits} if node.op.qtype.has_few_bits else set()
            for tensor in node.inputs:
                widths.setdefault(tensor, set()).update(later)
