"""Quantize the float model from inside a tfmot one as tfmot did, and hand it tfmot's ranges."""

from collections.abc import Callable, Iterator

import keras
import numpy as np

from qat_plugin.errors import QATError, warn
from qat_plugin.files.keras2.graph import Converted
from qat_plugin.files.tfmot.marks import INITIAL_LIMIT, Mark, TfmotQuantizer
from qat_plugin.files.tfmot.ranges import Span, spans_of
from qat_plugin.files.tfmot.report import Change, TfmotReport
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics.channels import as_columns
from qat_plugin.numerics.kernel_scales import covering_scales
from qat_plugin.numerics.qtype import BYTE_BITS, MIN_SCALE
from qat_plugin.planning.schemes import NormScale, Rule, TrainedRule, exactly
from qat_plugin.planning.settings import Settings
from qat_plugin.tracing.graph import Graph, Node, Tensor
from qat_plugin.tracing.importing import holds_kernels, op_of
from qat_plugin.tracing.state import peek
from qat_plugin.tracing.tracer import trace


def transfer(
    root: Converted, settings: Settings, quantize: Callable[..., keras.Model]
) -> tuple[keras.Model, TfmotReport]:
    """`quantize` is the public function with the caller's other options bound."""
    if root.applied and not settings.is_w8a8:
        raise QATError(
            "A model that tfmot quantized keeps its own bit widths, so leave the scheme out. "
            'To change them, pass rules, such as rules=[Rule("*", weight_bits=4)].'
        )
    by_layer = {id(node.layer): node.mark for _, node in root.walk() if node.mark}
    graph = trace(root.layer)
    marks = {node.name: by_layer[id(node.op)] for node in graph.nodes if id(node.op) in by_layer}
    spans = spans_of(graph, marks)
    rules = [_rule(node, marks[node.name], spans) for node in graph.layers() if node.name in marks]
    qmodel = quantize(root.layer, settings.scheme, rules=[*settings.rules, *rules, Rule("*", skip=True)])

    quantized = trace(qmodel)
    changes = list(_carry(quantized, marks))
    without_range = [
        node.name for node in quantized.layers() if isinstance(node.op, ActivationQuantizer) and not peek(node.op.seen)
    ]
    return qmodel, TfmotReport(changes=changes, without_range=without_range, notes=list(_notes(graph, marks)))


def transfer_and_warn(root: Converted, settings: Settings, quantize: Callable[..., keras.Model]) -> keras.Model:
    qmodel, report = transfer(root, settings, quantize)
    if root.applied:
        warn(
            " ".join(
                [
                    "The tfmot model moved to the target's formats and ranges, so its outputs differ.",
                    *report.advice(),
                    "qat_plugin.from_tfmot(model_or_path, validation_data=...) lists the changes and measures them.",
                ]
            )
        )
    return qmodel


def _rule(node: Node, mark: Mark, spans: dict[Tensor, Span]) -> Rule:
    name = exactly(node.name)
    if mark.weights is None:
        return Rule(name)
    own = mark.activation.bits if mark.activation else None
    given = [spans[tensor].bits if tensor in spans else None for tensor in node.inputs]
    if not holds_kernels(node):
        if mark.applied:  # An add or a pool stays in float unless tfmot knew all of its inputs.
            known = all(tensor in spans for tensor in node.inputs)
            own = max(filter(None, given), default=own) if known else None
        return Rule(name, activation_bits=min(own, BYTE_BITS)) if own else Rule(name, skip=True)
    if (kernel := mark.kernel) is None:
        return Rule(name, skip=True)
    bits = given[0] or own
    return TrainedRule(
        name,
        norm_scale=NormScale.IN_SCALES,
        weight_bits=min(kernel.bits, BYTE_BITS),
        activation_bits=bits and min(bits, BYTE_BITS),
        narrow_range=kernel.narrow,
        # tfmot's axis is the last, which in a depthwise kernel mostly has one entry.
        per_channel=np.size(kernel.high) > 1 if mark.applied else kernel.per_axis,
    )


def _carry(graph: Graph, marks: dict[str, Mark]) -> Iterator[Change]:
    """Set each quantizer's scales, and say what became of every quantizer of either model."""
    quantizers = [node for node in graph.layers() if isinstance(node.op, ActivationQuantizer)]
    spans = spans_of(graph, marks, exact=any(node.op.qtype.asymmetric for node in quantizers))
    sites = {node: spans.get(node.inputs[0]) for node in quantizers}
    used = {source for span in sites.values() if span for source in span.sources}
    for node in graph.layers():
        mark = marks.get(node.name)
        if node in sites:
            yield _carry_activation(node, sites[node], marks)
        elif isinstance(node.op, QuantizedLayer):
            whole = mark or (marks.get(node.part.whole) if node.part else None)
            yield _carry_kernel(node, whole.kernel if whole else None)
        elif mark and mark.kernel:
            yield Change(f"{node.name} kernel", _describe_kernel(mark.kernel), "float", "dropped")
        elif holds_kernels(node):
            yield Change(f"{node.name} kernel", "float", "float", "kept")
        if mark and mark.applied:
            unused = [
                *(("bias", quantizer) for quantizer in mark.weights or () if quantizer.on_bias),
                (f"before {mark.function}", mark.before_function),
                ("output", None if node.name in used else mark.output),
            ]
            yield from (
                Change(f"{node.name} {part}", _describe_activation(old), "float", "dropped")
                for part, old in unused
                if old and f"{node.name} {part}" not in used
            )


def _carry_activation(node: Node, span: Span | None, marks: dict[str, Mark]) -> Change:
    quantizer, qtype = node.op, node.op.qtype
    sources = span.sources if span else ()
    limit = 0.0
    if span and span.learned:
        limit_for_low_end = span.low * qtype.high / qtype.low if qtype.low else 0.0
        limit = max(span.high, limit_for_low_end)
    if span and limit > 0:
        if qtype.asymmetric:
            exact = (span.high - span.low) / qtype.high
            quantizer.set_scale(exact, round(-span.low / exact))
        else:
            quantizer.set_scale(qtype.scale_for(limit))
        outcome = f"range from {', '.join(sources)}" if sources else "range from the activation's bounds"
    else:
        outcome = "calibrated" if peek(quantizer.seen) else "no range yet"
    ends = " over {:.3g}..{:.3g}".format(*quantizer.ends()) if peek(quantizer.seen) else ""
    olds = (
        marks[name].output if name in marks else marks[name.rpartition(" before ")[0]].before_function
        for name in sources
    )
    old = "; ".join(map(_describe_activation, filter(None, olds)))
    return Change(node.name, old or "float", f"{qtype.bits} bits{ends}", outcome)


def _carry_kernel(node: Node, old: TfmotQuantizer | None) -> Change:
    wrapper, qtype = node.op, node.op.qtype
    name = f"{node.name} kernel"
    new = f"{qtype.bits} bits, {_describe_scales(wrapper.channels or 1)}"
    if old is None or not old.has_range:
        return Change(name, _describe_kernel(old) if old else "float", new, "scales from the weights")
    same_levels = old.levels == qtype.high - qtype.low + 1
    same_scales = same_levels and np.size(old.high) == (wrapper.channels or 1)
    scale = (old.high - old.low) / (old.levels - 1)
    # The op's nudge makes tfmot's range symmetric, if it is within half a level of that.
    symmetric = same_scales and bool(np.all(np.abs(old.low - scale * qtype.low) <= scale / 2))
    if wrapper.learned and same_levels:
        # tfmot clipped no weight, so the model was trained on scales that cover the peak, not those of least error.
        columns = as_columns(keras.ops.cast(wrapper.kernel, "float32"), wrapper.channel_axes)
        if symmetric:
            scales = scale
        else:
            scales = keras.ops.convert_to_numpy(covering_scales(columns, qtype, wrapper.per_channel))
        wrapper.base_scale.assign(np.maximum(scales, MIN_SCALE).reshape(wrapper.base_scale.shape))
    kept = symmetric and (wrapper.learned or qtype.narrow) and not old.fixed
    return Change(name, _describe_kernel(old), new, "kept" if kept else "symmetric scales from the weights")


def _describe_scales(count: int) -> str:
    return "one scale" if count == 1 else f"{count} scales"


def _describe_kernel(old: TfmotQuantizer) -> str:
    return f"{old.bits} bits, {_describe_scales(np.size(old.high)) if old.has_range else 'never trained'}"


def _describe_activation(old: TfmotQuantizer) -> str:
    if not old.has_range:
        return f"{old.bits} bits, never trained"
    low, high = old.nudged()
    return f"{old.bits} bits over {low:.3g}..{high:.3g}"


def _notes(graph: Graph, marks: dict[str, Mark]) -> Iterator[str]:
    nodes = [(node, marks[node.name]) for node in graph.layers() if node.name in marks and marks[node.name].applied]
    # After a ReLU the true minimum is zero, so a negative one is what remains of the initial -6.
    lows = [
        np.min(mark.output.low)
        for node, mark in nodes
        if mark.output and mark.output.has_range and not mark.output.fixed and op_of(node).never_negative
    ]
    if lows and (share := -np.median(lows) / INITIAL_LIMIT) > 0.25:
        yield (
            f"tfmot's moving averages are still {share:.0%} their initial ±6. calibrate(qmodel, data) fits the "
            "ranges to the data instead; compare the accuracy of both."
        )
    if bare := [node.name for node, mark in nodes if holds_kernels(node) and mark.kernel is None]:
        yield (
            f"tfmot did not quantize the kernels of {', '.join(bare)}; it skips any that feeds a ReLU layer "
            f"directly. To quantize them, pass rules such as Rule({bare[0]!r})."
        )
