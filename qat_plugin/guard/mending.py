"""Find the cheapest changes that heal a damaged model.

Each suspect rounds alone, on very few examples, to show what it does to the damaged outputs. The changes that cost
nothing come first, and then the others by the error that they remove. A bisection on more examples finds how many of
them it takes to bring the error down to the scheme's ordinary one.
"""

import bisect
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qat_plugin.guard.diagnosis import Diagnosis
from qat_plugin.guard.examples import Inputs
from qat_plugin.guard.remedies import Remedies
from qat_plugin.guard.simulation import Override, Overrides, RoundedKernel, RoundedValues, Rounder
from qat_plugin.layers.activation import WIDE_FIXED_SCALE, Quantizer
from qat_plugin.layers.mends import Change, Mend
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.histogram import Histogram
from qat_plugin.numerics.qtype import INT16

# These three are shares of the error that is aimed at. Below the first, a quantizer is not worth a change. Above the
# second, 16 bits are too few. Above the third, a kernel is at fault.
_NEGLIGIBLE, _TOO_MUCH_LEFT, _KERNEL_AT_FAULT = 1 / 8, 1 / 2, 3 / 2
# A range that clips nothing must leave at most this share of a quantizer's error.
_LEFT_BY_A_FULL_RANGE = 0.8
# No more changes are made for the sake of an error that is within this factor of the least they can leave.
_NEAR_THE_LEAST = 1.1
# If more than half of the quantizers of a large model must change, the data or the scheme is at fault.
_ALWAYS_AFFORDABLE = 8
_BRANCHES = 4

# Layers that change together.
Group = tuple[Rounder, ...]


class _Step(NamedTuple):
    group: Group
    change: Change
    # How far off the worst damaged output is when the group alone rounds.
    effect: float
    # The squared error that the change removes, in units of the error that is aimed at.
    gain: float


def cheapest_mends(
    diagnosis: Diagnosis, few: Inputs, histograms: Mapping[Quantizer, Histogram], earlier: int
) -> dict[Rounder, Mend]:
    """Empty if nothing within reach heals the model. `earlier` is the number of its mends so far.

    Kernels come alone, because the ranges behind them must be found anew before anything else can be judged.
    """
    is_smaller = len(few[0]) < len(diagnosis.trials.inputs[0])
    glance = Diagnosis(diagnosis.trials.graph, few) if is_smaller else diagnosis
    search = _Search(glance if glance.is_suspicious() else diagnosis, histograms)
    steps = search.for_kernels() or search.shortest_cure(diagnosis, search.for_quantizers(), earlier)
    mends = {layer: search.described(layer, step) for step in steps for layer in step.group}
    in_float = {layer for layer, mend in mends.items() if mend.change is Change.FLOAT}
    kernels = {node.op for node in search.remedies.kernels}
    return {} if kernels and kernels <= in_float else mends


class _Search:
    def __init__(self, diagnosis: Diagnosis, histograms: Mapping[Quantizer, Histogram]) -> None:
        self.remedies = Remedies(diagnosis.trials.graph)
        self._diagnosis = diagnosis
        self._histograms = histograms
        self._suspects = {suspect.node.op: suspect for suspect in diagnosis.suspects}
        self._aims = diagnosis.aims()

    def for_kernels(self) -> list[_Step]:
        trials = self._diagnosis.trials
        # With few bits, any kernel may have a large effect. That is damage only if starving explains it.
        kernels = [layer for layer in trials.rounders if isinstance(layer, KernelWrapper)]
        suspects = [(layer,) for layer in kernels if layer in self._suspects or not layer.qtype.has_few_bits]
        steps = []
        for (kernel,), errors in self._notable(suspects, _KERNEL_AT_FAULT):
            share = self._share(errors)
            if kernel.qtype.has_few_bits and self._share(self._alone((kernel,), trials.spared(kernel))) > share / 2:
                continue
            changes = self.remedies.changes_in_place((kernel,))
            change = self._first_that_suffices((kernel,), changes)
            if change and self._share(self._alone((kernel,), self._overrides((kernel,), change))) < share / 2:
                steps.append(_Step((kernel,), change, errors.max(), share**2))
        return steps

    def for_quantizers(self) -> list[_Step]:
        rounders = set(self._diagnosis.trials.rounders)
        groups = [group for group in self.remedies.groups_of_quantizers() if rounders.issuperset(group)]
        free, costly = [], []
        for group, errors in self._notable(groups, _NEGLIGIBLE):
            share = self._share(errors)
            if clipping := tuple(layer for layer in group if self._clips(layer)):
                left = self._share(self._alone(group, self._overrides(clipping, Change.FULL_RANGE)))
                if left < _LEFT_BY_A_FULL_RANGE * share:
                    free.append(_Step(clipping, Change.FULL_RANGE, errors.max(), share**2 - left**2))
                    share = left
            changes = self.remedies.changes_in_place(group)
            if share > _NEGLIGIBLE and (change := self._first_that_suffices(group, changes)):
                costly.append(_Step(changes[change], change, errors.max(), share**2))
        return [step for steps in (free, costly) for step in sorted(steps, key=lambda step: -step.gain)]

    def shortest_cure(self, diagnosis: Diagnosis, steps: list[_Step], earlier: int) -> list[_Step]:
        """The fewest of the first `steps` that heal what `diagnosis` found, or none."""
        affordable = max(_ALWAYS_AFFORDABLE, len(self.remedies.groups_of_quantizers()) // 2) - earlier
        free = sum(step.change is Change.FULL_RANGE for step in steps)
        steps = steps[: free + max(affordable, 0)]

        def errors_after(count: int) -> np.ndarray:
            overrides: dict[Rounder, Override] = {}
            for step in steps[:count]:
                overrides |= self._overrides(step.group, step.change)
            return diagnosis.damaged_errors(diagnosis.trials.run(overrides))

        if not steps or not diagnosis.is_bearable(least := errors_after(len(steps))):
            return []
        aims = np.maximum(diagnosis.aims(), _NEAR_THE_LEAST * least)
        counts = range(1, len(steps))
        too_few = bisect.bisect_left(counts, True, key=lambda count: bool((errors_after(count) <= aims).all()))
        return steps[: too_few + 1]

    def described(self, layer: Rounder, step: _Step) -> Mend:
        size = f"{step.effect:.0%}" if step.effect < 10 else "over 1000%"
        rounded = "its attention" if sum(isinstance(each, Quantizer) for each in step.group) > 1 else "it"
        cause = f"rounding {rounded} took an output {size} off"
        if isinstance(layer, KernelWrapper) and isinstance(step.group[0], Quantizer):
            cause = f"the runtime has no integer kernel beside {self.remedies.name(step.group[0])!r} in float"
            return Mend(step.change, cause, self.remedies.cost_in_place(layer, step.change))
        suspect = self._suspects.get(layer)
        if suspect and suspect.starved and step.change is not Change.FULL_RANGE:
            cause += f", with almost no levels for {suspect.starved.description}"
        return Mend(step.change, cause, self.remedies.cost_in_place(layer, step.change))

    def _notable(self, groups: Sequence[Group], least: float) -> Iterator[tuple[Group, np.ndarray]]:
        """Those with a share above `least`, and their errors. Many at a time are cleared by one run."""
        if not groups:
            return
        errors = self._alone([layer for group in groups for layer in group], {})
        if self._share(errors) <= least:
            return
        if len(groups) == 1:
            yield groups[0], errors
            return
        size = math.ceil(len(groups) / _BRANCHES)
        for start in range(0, len(groups), size):
            yield from self._notable(groups[start : start + size], least)

    def _first_that_suffices(self, group: Group, changes: Mapping[Change, Group]) -> Change | None:
        """Or else the last, which is the strongest."""
        mild, strongest = list(changes)[:-1], next(reversed(list(changes)), None)
        for change in mild:
            if self._share(self._alone(group, self._overrides(group, change))) < _TOO_MUCH_LEFT:
                return change
        return strongest

    def _alone(self, layers: Collection[Rounder], overrides: Overrides) -> np.ndarray:
        return self._diagnosis.damaged_errors(self._diagnosis.trials.with_only(layers, overrides))

    def _share(self, errors: np.ndarray) -> float:
        return float(np.max(errors / self._aims))

    def _clips(self, quantizer: Quantizer) -> bool:
        """Below 8 bits that is intended."""
        if quantizer not in self._histograms or quantizer.qtype.is_coarse:
            return False
        return self._covering(quantizer, Change.FULL_RANGE).scale > 1.05 * float(quantizer.scale())

    def _overrides(self, group: Group, change: Change) -> Overrides:
        if change is Change.FLOAT:
            return self._diagnosis.trials.switched_off(group)
        if change is Change.PER_CHANNEL:
            return {kernel: RoundedKernel(kernel, per_channel=True) for kernel in group}
        return {quantizer: self._covering(quantizer, change) for quantizer in group}

    def _covering(self, quantizer: Quantizer, change: Change) -> RoundedValues:
        if quantizer not in self._histograms:
            return RoundedValues(INT16, WIDE_FIXED_SCALE, 0)
        qtype = INT16 if change is Change.WIDE else quantizer.qtype
        return RoundedValues(qtype, *self._histograms[quantizer].scale_and_zero_point(qtype, "max"))
