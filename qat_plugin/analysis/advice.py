"""Choose the few rules that would remove the most error, and measure what they could gain."""

from collections import defaultdict
from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Any

from rich.filesize import decimal

from qat_plugin.analysis.distributions import Distribution
from qat_plugin.analysis.remedies import Remedies, Remedy, changes_of
from qat_plugin.analysis.rounding import Switchboard
from qat_plugin.analysis.units import Unit
from qat_plugin.guard.damage import Damage
from qat_plugin.guard.trials import Rounder
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.schemes import Rule, exactly

# Relative errors of the output: from all the rounding, and from one kernel or quantizer.
NEGLIGIBLE = 0.02
_NEGLIGIBLE_PART = 0.01
# A part gets a rule only if its error is at least this share of the worst part's.
_WORTH_A_RULE = 0.25
# Float costs speed as well as bytes, so a part goes float only if its error is this share of the whole model's.
_WORTH_FLOAT = 0.5
_LEAST_GAIN = 0.05


@dataclass(frozen=True)
class Suggestion:
    layer: str
    rule: Rule
    description: str
    added_bytes: int


@dataclass(frozen=True)
class Advice:
    verdict: str
    explanation: str
    # The output's error from each kernel and quantizer of the worst units alone.
    effects: dict[Rounder, float]
    suggestions: list[Suggestion] = field(default_factory=list)
    # The layers whose rules relieve each kernel or quantizer.
    relieved_by: dict[Rounder, list[str]] = field(default_factory=dict)


def advise(
    worst: list[Unit],
    remedies: Remedies,
    distributions: dict[Rounder, Distribution],
    switchboard: Switchboard,
    damage: Damage | None,
) -> Advice:
    parts = list(dict.fromkeys(part for unit in worst for part in unit.rounders))
    whole, *alone = switchboard.errors([switchboard.rounders, *([part] for part in parts)], verbose=False).tolist()
    effects = dict(zip(parts, alone, strict=True))
    # Until damage is mended, the effects of the layers say little.
    if damage and damage.rules:
        return Advice(_count(damage.rules), damage.cause, effects, [_healing(rule, remedies) for rule in damage.rules])
    if damage and not damage.misfit:
        return Advice("Mend the damage", damage.remedy, effects)
    if damage:
        misfits = (_misfit(part, remedies.names[part], distributions[part]) for part in parts)
        return Advice("Calibrate again", f"{next(filter(None, misfits), damage.cause)} {damage.remedy}", effects)
    if whole < NEGLIGIBLE:
        return Advice("Nothing", f"Rounding moves the output by less than {NEGLIGIBLE:.0%}.", effects)
    least = max(_NEGLIGIBLE_PART, _WORTH_A_RULE * max(alone))
    parts = sorted((part for part in parts if effects[part] >= least), key=lambda part: -effects[part])
    # Until the ranges fit, their error swamps all else, and a rule would treat the symptom.
    for part in parts:
        if misfit := _misfit(part, remedies.names[part], distributions[part]):
            cure = "If this data is preprocessed as in training, call qat.calibrate(qmodel, data) and report again."
            return Advice("Calibrate again", f"{misfit} {cure}", effects)
    offered = {part: remedy for part in parts if (remedy := remedies.for_rounder(part))}
    chosen = {p: r for p, r in offered.items() if not r.goes_float or effects[p] >= _WORTH_FLOAT * whole}
    # `quantize` refuses rules that leave it no kernel.
    kernels = [part for part in switchboard.rounders if isinstance(part, KernelWrapper)]
    if kernels and all(kernel in chosen and chosen[kernel].goes_float for kernel in kernels):
        del chosen[min(kernels, key=effects.__getitem__)]
    remaining = [part for part in switchboard.rounders if part not in chosen]
    relieved = float(switchboard.errors([remaining], verbose=False)[0]) if chosen else whole
    if relieved > (1 - _LEAST_GAIN) * whole:
        cause = "No few layers stand out, so a rule would gain little."
        if parts and parts[0] not in offered:
            cause = "No rule gives the worst layer more than it has, in a form that this target can run."
        return Advice("No rule helps", f"{cause} If accuracy falls short, fine-tune.", effects)
    suggestions = _suggestions(list(chosen.values()), remedies)
    cost = sum(suggestion.added_bytes for suggestion in suggestions)
    price = f"{decimal(cost)} more" if cost > 0 else "no more bytes"
    return Advice(
        _count(suggestions),
        f"For {price}, this removes an estimated {1 - relieved / whole:.0%} of the error that rounding causes.",
        effects,
        suggestions,
        {part: list(remedy.changes) for part, remedy in chosen.items()},
    )


def _count(rules: Sized) -> str:
    return f"{len(rules)} rule{'s' * (len(rules) > 1)}"


def _healing(rule: Rule, remedies: Remedies) -> Suggestion:
    name = next(name for name in remedies.names.values() if exactly(name) == rule.pattern)
    changes = changes_of(rule)
    return Suggestion(name, remedies.rule(name, changes), "mends the damage", remedies.added_bytes(name, changes))


def _misfit(part: Rounder, name: str, values: Distribution) -> str:
    """How a quantizer's range is wrong for this data, if it is."""
    if not isinstance(part, ActivationQuantizer):
        return ""
    # A calibrated range clips too, but trades that against rounding. Training may teach one to clip much more.
    if values.clipped > (0.1 if part.learned else 0.001) and values.error_from_clipping > 0.9:
        return f"The range of {name} clips {values.clipped:.1%} of its values."
    if values.highest - values.lowest < (part.grid.high - part.grid.low) / 8:
        return f"The values of {name} use less than an eighth of its range."
    return ""


def _suggestions(chosen: list[Remedy], remedies: Remedies) -> list[Suggestion]:
    """One for each layer, since only the first rule that matches it counts."""
    changes: dict[str, dict[str, Any]] = defaultdict(dict)
    words: dict[str, set[str]] = defaultdict(set)
    # Float comes last, so that it wins over more bits.
    for remedy in sorted(chosen, key=lambda remedy: remedy.goes_float):
        for name, change in remedy.changes.items():
            if not changes[name].get("skip"):
                changes[name] |= change
                words[name] = (set() if change.get("skip") else words[name]) | {remedy.description}
    return [
        Suggestion(
            name, remedies.rule(name, change), " and ".join(sorted(words[name])), remedies.added_bytes(name, change)
        )
        for name, change in changes.items()
    ]
