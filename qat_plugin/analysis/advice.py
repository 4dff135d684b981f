"""Choose the few rules that would remove the most error, and measure what they could gain."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field

from rich.filesize import decimal

from qat_plugin.analysis.distributions import Distribution
from qat_plugin.analysis.sensitivity import Sensitivity
from qat_plugin.analysis.suggestions import Suggestion, mildest_remedy, suggestions_for
from qat_plugin.guard.damage import Damage
from qat_plugin.guard.remedies import Remedies, Remedy
from qat_plugin.guard.simulation import Rounder
from qat_plugin.layers.activation import ActivationQuantizer

# Relative errors of the output: from all the rounding, and from one kernel or quantizer.
_NEGLIGIBLE, _NEGLIGIBLE_ALONE = 0.02, 0.01
# A kernel or quantizer gets a rule only if its error is at least this share of the worst one's.
_WORTH_A_RULE = 0.25
# Float costs speed as well as bytes, so one goes float only if its error is this share of the whole model's.
_WORTH_FLOAT = 0.5
_MIN_GAIN = 0.05


@dataclass(frozen=True)
class Advice:
    verdict: str
    explanation: str
    # The output's error from each kernel and quantizer of the worst layers alone.
    effects: dict[Rounder, float]
    suggestions: list[Suggestion] = field(default_factory=list)
    # The layers whose rules give each kernel or quantizer more precision.
    relieved_by: dict[Rounder, list[str]] = field(default_factory=dict)


def advise(
    worst: Sequence[Rounder],
    remedies: Remedies,
    distributions: Mapping[Rounder, Distribution],
    sensitivity: Sensitivity,
    damage: Damage | None,
) -> Advice:
    """`worst` are the kernels and quantizers of the layers with the largest effect on the output."""
    groups = [sensitivity.rounders, *([layer] for layer in worst)]
    total, *alone = sensitivity.errors(groups, verbose=False).tolist()
    effects = dict(zip(worst, alone, strict=True))

    def wrong_range(layers: Sequence[Rounder]) -> str:
        found = (_wrong_range(layer, remedies.name(layer), distributions[layer]) for layer in layers)
        return next(filter(None, found), "")

    # Until damage is mended, the effects of the layers say little.
    if damage and damage.changes:
        suggestions = suggestions_for(remedies, [Remedy(damage.changes, "mends the damage")])
        return Advice(_count(suggestions), damage.cause, effects, suggestions)
    if damage and damage.needs_calibration:
        return Advice("Calibrate again", f"{wrong_range(worst) or damage.cause} {damage.remedy}", effects)
    if damage:
        return Advice("Mend the damage", damage.remedy, effects)
    if total < _NEGLIGIBLE:
        return Advice("Nothing", f"Rounding moves the output by less than {_NEGLIGIBLE:.0%}.", effects)

    threshold = max(_NEGLIGIBLE_ALONE, _WORTH_A_RULE * max(alone))
    notable = [layer for layer in worst if effects[layer] >= threshold]
    notable.sort(key=lambda layer: -effects[layer])
    # Until the ranges fit, their error swamps all else, and a rule would treat the symptom.
    if cause := wrong_range(notable):
        cure = "If this data is preprocessed as in training, call qat.calibrate(qmodel, data) and report again."
        return Advice("Calibrate again", f"{cause} {cure}", effects)
    return _advise_rules(notable, effects, total, remedies, sensitivity)


def _advise_rules(
    notable: Sequence[Rounder],
    effects: dict[Rounder, float],
    total: float,
    remedies: Remedies,
    sensitivity: Sensitivity,
) -> Advice:
    """`notable` starts with the worst."""
    offered = {layer: mildest_remedy(remedies, layer) for layer in notable}
    chosen: dict[Rounder, Remedy] = {}
    for layer, remedy in offered.items():
        if remedy is None or (remedy.goes_float and effects[layer] < _WORTH_FLOAT * total):
            continue
        changes = remedies.merged(each.changes for each in (*chosen.values(), remedy))
        if not (remedies.kernels and remedies.leaves_no_kernel(changes)):
            chosen[layer] = remedy

    still_rounding = [layer for layer in sensitivity.rounders if layer not in chosen]
    remaining = float(sensitivity.errors([still_rounding], verbose=False)[0]) if chosen else total
    gain = 1 - remaining / total
    if gain < _MIN_GAIN:
        cause = "No few layers stand out, so a rule would gain little."
        if notable and offered[notable[0]] is None:
            cause = "No rule gives the worst layer more than it has, in a form that this target can run."
        return Advice("No rule helps", f"{cause} If accuracy falls short, fine-tune.", effects)

    # The rules that leave something in float come last.
    suggestions = suggestions_for(remedies, sorted(chosen.values(), key=lambda remedy: remedy.goes_float))
    cost = sum(suggestion.added_bytes for suggestion in suggestions)
    price = f"{decimal(cost)} more" if cost > 0 else "no more bytes"
    explanation = f"For {price}, this removes an estimated {gain:.0%} of the error that rounding causes."
    relieved_by = {layer: list(remedy.changes) for layer, remedy in chosen.items()}
    return Advice(_count(suggestions), explanation, effects, suggestions, relieved_by)


def _count(rules: Sized) -> str:
    return f"{len(rules)} rules" if len(rules) > 1 else f"{len(rules)} rule"


def _wrong_range(layer: Rounder, name: str, values: Distribution) -> str:
    """How a quantizer's range is wrong for this data, if it is."""
    if not isinstance(layer, ActivationQuantizer):
        return ""
    # A calibrated range clips too, but trades that against rounding. Training may teach one to clip much more.
    max_clipped = 0.1 if layer.learned else 0.001
    if values.clipped > max_clipped and values.error_from_clipping > 0.9:
        return f"The range of {name} clips {values.clipped:.1%} of its values."
    if values.highest - values.lowest < (layer.qtype.high - layer.qtype.low) / 8:
        return f"The values of {name} use less than an eighth of its range."
    return ""
