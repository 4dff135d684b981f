"""Put the cause of damage into words, and choose a remedy that the model's target can run."""

import math
from collections.abc import Sequence

from qat_plugin.guard.damage import Damage
from qat_plugin.guard.remedies import Changes, Remedies, Remedy
from qat_plugin.guard.simulation import Rounder, quantizer_nodes
from qat_plugin.guard.trials import Suspect
from qat_plugin.ir.ops import Concatenate, Conv, ConvTranspose
from qat_plugin.ir.patterns import only_returned
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.mends import is_ruled
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.schemes import Rule, exactly
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.importing import op_of
from qat_plugin.tracing.rows.arithmetic import activation_name

# A range does not fit the data if the values exceed it by the first factor, or fall short of it by the second.
_TOO_NARROW, _TOO_WIDE = 1.1, 4.0
_MAX_RULES_TO_QUOTE = 8
_STANDARDIZE = (
    "Standardize each input feature before it enters the model: move a Normalization layer out of it, or train the "
    "float model on standardized features. Then quantize that model."
)


def explain_wrong_range(graph: Graph, culprits: Sequence[Suspect], symptom: str) -> Damage | None:
    """None unless the range of one of the culprits does not fit this data."""
    culprit = next(filter(_has_wrong_range, culprits), None)
    if culprit is None:
        return None
    low, high = culprit.node.op.ends()
    least, largest = culprit.observed_range
    cause = (
        f"The range of {culprit.node.name!r} is {low:.3g} to {high:.3g}, but on this data its values "
        f"are {least:.3g} to {largest:.3g}."
    )
    is_coarse = any(node.op.qtype.is_coarse for node in quantizer_nodes(graph))
    call = "qat.calibrate(qmodel, data)" if is_coarse else 'qat.calibrate(qmodel, data, "max")'
    remedy = f"Call {call} on data that is preprocessed as the model will get it, with no faulty examples."
    return Damage(symptom, cause, remedy, needs_calibration=True)


def explain_few_bits(graph: Graph, narrow: Sequence[Rounder], symptom: str) -> Damage:
    first = next(node for node in graph.nodes if node.op is narrow[0])
    cause = f"{first.op.qtype.bits} bits are too few for {_named(first)}{_and_more(len(narrow) - 1)}."
    integer_scheme = "w8a8" if quantizer_nodes(graph) else "w8"
    scheme = "fp8" if first.op.qtype.is_float else integer_scheme
    remedy = f'Quantize with the scheme "{scheme}" and no narrower rules, unless fine-tuning wins the accuracy back.'
    return Damage(symptom, cause, remedy)


def explain_starving(graph: Graph, culprits: Sequence[Suspect], symptom: str, is_beyond_mending: bool) -> Damage:
    remedies = Remedies(graph)
    remedy, changes = _remedy(remedies, culprits)
    if ruled := [culprit.node for culprit in culprits if is_ruled(culprit.node.op)]:
        remedy = f"A rule of yours sets the format of {_named(ruled[0])}, so calibration keeps it. Drop that rule."
    elif not is_beyond_mending and all(remedies.changes_in_place((culprit.node.op,)) for culprit in culprits):
        remedy = "Call qat.calibrate(qmodel, data) on such data, which mends that."
    # The worst culprit leads, unless the remedy is a change to the model, which is about the first.
    if not remedies.target.integer_only:
        culprits = sorted(culprits, key=_worst_first)
    leader, *others = culprits
    cause = _cause(remedies, leader)
    if others:
        cause += f" The same goes for {_named(others[0].node)}{_and_more(len(others) - 1)}."
    if _starves(leader, "example"):
        otherwise = remedy[0].lower() + remedy[1:]
        remedy = f"If the few large examples are faulty, calibrate without them. If not, {otherwise}"
    return Damage(symptom, cause, remedy, changes)


def _has_wrong_range(culprit: Suspect) -> bool:
    quantizer = culprit.node.op
    if not isinstance(quantizer, ActivationQuantizer):
        return False
    low, high = quantizer.ends()
    least, largest = culprit.observed_range
    width = high - low
    needed = max(largest, 0) - min(least, 0) if quantizer.qtype.asymmetric else 2 * max(largest, -least)
    is_too_narrow = max(largest - low, high - least) > _TOO_NARROW * width
    return is_too_narrow or width > _TOO_WIDE * needed


def _is_kernel(culprit: Suspect) -> bool:
    return isinstance(culprit.node.op, KernelWrapper)


def _starves(culprit: Suspect, view: str) -> bool:
    return culprit.starved is not None and culprit.starved.view == view


def _worst_first(culprit: Suspect) -> tuple[bool, float]:
    """A sort key. Tensors of which half or more is starved come first, and among them those with the fewest levels."""
    starved = culprit.starved
    return (starved.share < 0.5, starved.levels) if starved else (True, math.inf)


def _named(node: Node) -> str:
    return f"the kernel of {node.name!r}" if isinstance(node.op, KernelWrapper) else f"the tensor {node.name!r}"


def _and_more(count: int) -> str:
    return f" and {count} more" if count else ""


def _cause(remedies: Remedies, culprit: Suspect) -> str:
    node, starved = culprit.node, culprit.starved
    if function := _function_with_fixed_scale(remedies, culprit):
        scale = f"1/{1 / node.op.scale():.0f}"
        return f"The values of {_named(node)} are finer than the scale of {scale} that LiteRT gives a {function}."
    if not (starved or culprit.clipped_share):
        return f"The output depends on finer differences than the scale of {_named(node)}."
    if _is_kernel(culprit) and starved:
        return f"In {_named(node)}, far larger weights leave almost no levels for those of {starved.description}."
    low, high = node.op.ends()
    opening = f"One range, {low:.3g} to {high:.3g}, serves all of {_named(node)}"
    if starved is None or culprit.clipped_share > starved.share:
        least, largest = culprit.observed_range
        return f"{opening}, and clips values that reach from {least:.3g} to {largest:.3g}."
    return f"{opening}, and leaves almost no levels for {starved.description}."


def _remedy(remedies: Remedies, culprits: Sequence[Suspect]) -> tuple[str, Changes]:
    """The remedy in words, and as rules if rules alone mend the damage on this target."""
    each = [_remedy_for(remedies, culprit) for culprit in culprits]
    is_partial = any(remedy.is_partial for remedy in each)
    changes = {} if is_partial else remedies.merged(remedy.changes for remedy in each)
    leaves_no_kernel = remedies.leaves_no_kernel(changes)
    needs_other_target = remedies.target.integer_only and any(remedy.goes_float for remedy in each)

    if (needs_other_target or leaves_no_kernel) and (change := _change_to_the_model(remedies, culprits)):
        return change, {}
    if is_partial or leaves_no_kernel:
        return _without_rules(remedies), {}
    if needs_other_target:
        return _on_other_target(remedies.graph, changes), {}
    if len(changes) > _MAX_RULES_TO_QUOTE:
        return (
            f"It takes {len(changes)} rules to mend, which report(qmodel, data).rules has. Rather fine-tune, or "
            'quantize only the weights, with the scheme "w8".'
        ), changes
    return f"Quantize the float model again, with {_as_argument(changes)}.", changes


def _remedy_for(remedies: Remedies, culprit: Suspect) -> Remedy:
    layer = culprit.node.op
    if _is_kernel(culprit) and not layer.per_channel and _starves(culprit, "channel"):
        return remedies.per_channel(layer)
    return remedies.in_float(layer)


def _as_argument(changes: Changes) -> str:
    rules = [f"qat.{Rule(exactly(name), **settings)!r}" for name, settings in changes.items()]
    return f"rules=[{', '.join(rules)}] before any of your own"


def _without_rules(remedies: Remedies) -> str:
    if not quantizer_nodes(remedies.graph):
        return "Fine-tune the quantized model or, if that does not win it back, keep the float one."
    target = ' and the target "onnxruntime"' if remedies.target.integer_only else ""
    return f'Quantize the float model with the scheme "w8"{target}, which leaves activations in float.'


def _on_other_target(graph: Graph, changes: Changes) -> str:
    remedy = 'Quantize the float model with target="onnxruntime"'
    remedy += f" and {_as_argument(changes)}." if changes else "."
    if not any(isinstance(op_of(node), Conv | ConvTranspose) for node in graph.nodes):
        remedy += ' On a CPU, the scheme "w8" is the fastest: LiteRT then finds a range for each token as it runs.'
    return remedy


def _change_to_the_model(remedies: Remedies, culprits: Sequence[Suspect]) -> str:
    """For damage at the model's inputs or outputs. Empty for any other."""
    first = culprits[0]
    has_uneven_inputs = _starves(first, "input") if _is_kernel(first) else first.starved is not None
    if has_uneven_inputs and not remedies.kernel_before(first.node.inputs[0]):
        return _STANDARDIZE
    if not all(_is_an_output(remedies, culprit) for culprit in culprits):
        return ""
    if function := _function_with_fixed_scale(remedies, first):
        return f"Take the last {function} out of the model, and apply it to the file's output."
    source = remedies.graph.producer[first.node.inputs[0]]
    if isinstance(op_of(source), Concatenate):
        return f"Return the inputs of {source.name!r} as separate outputs, and join them outside the model."
    return "Have the float model return standardized values, and scale them back outside it. Then quantize that model."


def _function_with_fixed_scale(remedies: Remedies, culprit: Suspect) -> str:
    """The function whose result this quantizer rounds with the scale that the runtime prescribes, or nothing."""
    source = remedies.graph.producer.get(culprit.node.inputs[0])
    if _is_kernel(culprit) or source is None or not remedies.target.fixed_qparams(op_of(source)):
        return ""
    return activation_name(source.op)


def _is_an_output(remedies: Remedies, culprit: Suspect) -> bool:
    imported = remedies.imported
    return not _is_kernel(culprit) and only_returned(imported.program, imported.instruction[culprit.node].result)
