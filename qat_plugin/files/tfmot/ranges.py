"""Follow tfmot's ranges, which sit on outputs, to the tensors that we quantize."""

from dataclasses import dataclass, replace

from qat_plugin.files.tfmot.marks import Mark
from qat_plugin.ir.ops import Concatenate
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.wrapper import unwrapped
from qat_plugin.tracing.graph import Graph, Node, Tensor
from qat_plugin.tracing.importing import is_stock, op_of
from qat_plugin.tracing.rows.arithmetic import activation_name

# tfmot learns no range after these, as their ends are known.
_BOUNDS = {"sigmoid": (0.0, 1.0), "softmax": (0.0, 1.0), "tanh": (-1.0, 1.0)}


@dataclass(frozen=True)
class Span:
    """What is known of a tensor's values, and the layers whose tfmot quantizers it is known from."""

    low: float
    high: float
    bits: int | None = None
    sources: tuple[str, ...] = ()
    # False if one of those quantizers never saw data, so that only `bits` means something.
    learned: bool = True


def spans_of(graph: Graph, marks: dict[str, Mark], *, exact: bool = False) -> dict[Tensor, Span]:
    """`graph` is the float model or the quantized one; `marks` go by the names of its nodes.

    With `exact`, a range after a ReLU keeps its negative part. Otherwise it is cut at zero.
    """
    spans: dict[Tensor, Span] = {}
    # Of a layer that was split, the last part gives the output.
    wholes = {node.name: node.whole_if("activation", "pointwise") for node in graph.nodes}
    without_activation = {node.whole_if("activation") for node in graph.nodes}

    def own(node: Node) -> Span | None:
        name = node.name
        while name not in marks and (whole := wholes.get(name)):
            name = whole
        return _own(node, name, marks, early=node.name in without_activation)

    def forward() -> None:
        for node in graph.nodes:
            if node.outputs[0] not in spans and (span := own(node) or _inherited(node, spans)):
                trimmed = op_of(node).never_negative and not exact
                spans[node.outputs[0]] = replace(span, low=0.0) if trimmed else span

    forward()
    # tfmot quantizes a concatenation instead of its parts, and our quantizers move up past reshapes.
    for node in reversed(graph.nodes):
        op = op_of(node)
        keeps_all = isinstance(node.op, Quantizer) or op.keeps_every_value or isinstance(op, Concatenate)
        if keeps_all and node.outputs[0] in spans:
            for tensor in node.inputs:
                spans.setdefault(tensor, spans[node.outputs[0]])
    forward()
    return spans


def _own(node: Node, name: str, marks: dict[str, Mark], *, early: bool) -> Span | None:
    output = None
    if name in marks:
        output = marks[name].before_function if early else marks[name].output
    if output:
        low, high = output.nudged() if output.has_range else (0.0, 0.0)
        source = f"{name} before {marks[name].function}" if early else name
        return Span(low, high, output.bits, (source,), output.has_range)
    layer = unwrapped(node.op)
    function = activation_name(layer, any_package=True)
    return Span(*_BOUNDS[function]) if is_stock(replace(node, op=layer)) and function in _BOUNDS else None


def _inherited(node: Node, spans: dict[Tensor, Span]) -> Span | None:
    stays_within = op_of(node).stays_within_range
    if not (stays_within or isinstance(node.op, Quantizer)) or not all(tensor in spans for tensor in node.inputs):
        return None
    parts = [spans[tensor] for tensor in node.inputs]
    return Span(
        min(part.low for part in parts),
        max(part.high for part in parts),
        max((part.bits for part in parts if part.bits), default=None),
        tuple(dict.fromkeys(source for part in parts for source in part.sources)),
        all(part.learned for part in parts),
    )
