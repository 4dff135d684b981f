"""Connect the wrappers of a new model to the layers that their arithmetic depends on."""

from qat_plugin.ir.patterns import norm_after
from qat_plugin.layers.integer_bias import IntegerBiasLayer
from qat_plugin.layers.lookup import input_quantizer
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.planning.schemes import NormScale
from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.importing import Imported


def introduce_neighbours(graph: Graph, *, starts_scales: bool = True) -> None:
    """Give wrappers the input quantizer and the batch norm that they depend on, and then initialize their scales."""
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
