"""Which calls a target needs split, beyond the layers with several kernels that tracing has split for all targets."""

from qat_plugin.decompose.formulas import is_attention
from qat_plugin.decompose.splitting import split
from qat_plugin.decompose.table import Stage
from qat_plugin.decompose.unknown_calls import with_unknown_calls_opened
from qat_plugin.planning.settings import Settings
from qat_plugin.planning.support import Target
from qat_plugin.tracing.graph import Graph, Node


def unfuse(graph: Graph, settings: Settings, target: Target) -> Graph:
    """Take activations out of their layers, split swish into a gate and a product, and merge tensors two at a time.

    For an integer-only target, unknown calls, normalizations, attention and the like are split into single ops too.
    TensorRT needs only attention split, for the quantizers inside it.
    """

    def is_quantized(node: Node) -> bool:
        return settings.scheme_for(node) is not None

    def rounds_activations(node: Node) -> bool:
        scheme = settings.scheme_for(node)
        return bool(scheme and scheme.activation_bits)

    if not any(map(rounds_activations, graph.nodes)):
        return graph
    if not target.quantizes_results:
        return split(graph, Stage.PRIMITIVES, lambda node: is_attention(node) and rounds_activations(node))
    if not target.integer_only:
        return split(graph, Stage.ELEMENTWISE, is_quantized)
    graph = with_unknown_calls_opened(graph, rounds_activations)
    graph = split(graph, Stage.ELEMENTWISE, is_quantized)
    return split(graph, Stage.PRIMITIVES, rounds_activations)
