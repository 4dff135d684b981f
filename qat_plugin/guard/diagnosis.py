"""Tell damage from the ordinary error of rounding, and trace it to its tensors.

A large error alone proves little: four bits give one, and so does a network that amplifies any disturbance. Starved
channels alone prove little too, since every trained network has some that do not matter. Damage is both: a part of an
output is far off, and it comes right when only the starved or clipped values are left unrounded. Beyond that, an
output that is no better than a constant is damaged if narrow number formats, or a few tensors, did it.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from qat_plugin.guard.damage import Damage, has_failed_to_mend
from qat_plugin.guard.examples import Examples, Inputs
from qat_plugin.guard.explaining import explain_few_bits, explain_starving, explain_wrong_range
from qat_plugin.guard.parts import OutputSlices
from qat_plugin.guard.simulation import Outputs, Rounder, rounder_nodes
from qat_plugin.guard.trials import Suspect, Trials
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.tracing.graph import Graph

# Errors relative to a part's own spread. Above `SUSPICIOUS`, the part is investigated.
SUSPICIOUS, RUINED = 0.1, 0.9
# With the starved and clipped values unrounded, at most this share of the error may remain. A part's error is noisier
# than a whole output's, so it must fall further.
_LEFT_OF_A_WHOLE, _LEFT_OF_A_PART = 1 / 2, 1 / 3
# The error that remains must also be below this.
_USABLE = 0.5
# Mending aims at no less than this error.
_SOUND = 0.08
# It aims at this many times the error that remains with the starved values unrounded. At 8 bits, much of that is from
# values that are nearly starved. With fewer, it is the scheme's own.
_AIM_AT_A_BYTE, _AIM_WITH_FEW_BITS = 0.75, 1.1
# The runs in one round of dropping suspects that are not needed.
_ELIMINATIONS = 6
# If it takes more 8-bit tensors than this to ruin an output, the network amplifies any disturbance.
_MAX_CULPRITS = 8


def find_damage(graph: Graph, examples: Examples, after_mending: bool = False) -> Damage | None:
    """`graph` is a quantized model in float32. A healthy one costs two or three runs on a few examples."""
    diagnosis = close_look(graph, examples)
    return diagnosis.damage(after_mending) if diagnosis else None


def close_look(graph: Graph, examples: Examples) -> "Diagnosis | None":
    """None unless the model is suspicious, at a glance and then on more examples."""

    def diagnose() -> Diagnosis | None:
        few = examples.small_sample()
        more = examples.large_sample()
        if len(few[0]) < len(more[0]) and not Diagnosis(graph, few).is_suspicious():
            return None
        return Diagnosis(graph, more)

    diagnosis = examples.tried(diagnose)
    return diagnosis if diagnosis and diagnosis.is_suspicious() else None


class Diagnosis:
    """Examines all rounding or, with `only`, the error that the quantizers of those names add to the rest."""

    def __init__(self, graph: Graph, inputs: Inputs, only: Collection[str] | None = None) -> None:
        self.trials = Trials(graph, inputs, only)
        self._is_partial = only is not None
        self.parts = OutputSlices(graph, self.trials.floats())
        self.outputs = self.trials.without(())
        self.errors = self.parts.errors(self.outputs)
        # These have an entry for each part.
        share_left = np.where(self.parts.is_whole, _LEFT_OF_A_WHOLE, _LEFT_OF_A_PART)
        self._bearable = np.minimum(share_left * self.errors, _USABLE)
        self._ruined = self.parts.is_whole & (self.errors > RUINED)
        self._starved = self._parts_that_starving_explains()
        self._damaged = self._starved if self._starved.any() else self._ruined

    @property
    def suspects(self) -> list[Suspect]:
        return self._without_starving[1]

    def is_suspicious(self) -> bool:
        return bool(self._damaged.any())

    def damage(self, after_mending: bool = False) -> Damage | None:
        """With `after_mending`, the remedy is not to calibrate, as that has been tried."""
        graph = self.trials.graph
        if not self.is_suspicious():
            return None
        symptom = self._symptom(self._damaged)
        if not self._starved.any() and self._too_narrow:
            return explain_few_bits(graph, self._too_narrow, symptom)
        if not self._culprits:
            return None
        is_beyond_mending = after_mending or self._is_partial or has_failed_to_mend(graph)
        return self._wrong_range or explain_starving(graph, self._culprits, symptom, is_beyond_mending)

    def may_be_mended(self) -> bool:
        """Whether a few tensors did it. Too few bits are for training to make up for."""
        return bool(self._starved.any() or (not self._too_narrow and self._culprits))

    def is_from_a_wrong_range(self) -> bool:
        return self._wrong_range is not None

    def damaged_errors(self, outputs: Outputs) -> np.ndarray:
        """One for each damaged part."""
        return self.parts.errors(outputs)[self._damaged]

    def aims(self) -> np.ndarray:
        """For each damaged part, an error that is ordinary for the scheme."""
        ordinary = self._without_starving[0] if self._starved.any() else np.zeros_like(self.errors)
        has_few_bits = any(layer.qtype.has_few_bits for layer in self.trials.rounders)
        factor = _AIM_WITH_FEW_BITS if has_few_bits else _AIM_AT_A_BYTE
        return np.maximum(_SOUND, factor * ordinary[self._damaged])

    def is_bearable(self, damaged_errors: np.ndarray) -> bool:
        limits = np.maximum(self._bearable, _SOUND)[self._damaged] if self._starved.any() else _USABLE / 2
        return bool((damaged_errors < limits).all())

    @functools.cached_property
    def _without_starving(self) -> tuple[np.ndarray, list[Suspect]]:
        outputs, suspects = self.trials.without_starving()
        return self.parts.errors(outputs), suspects

    def _parts_that_starving_explains(self) -> np.ndarray:
        is_whole, is_wide = self.parts.is_whole, self.parts.is_wide
        # An output with many channels tolerates twice the error.
        explained = self.errors > np.where(is_wide, 2 * SUSPICIOUS, SUSPICIOUS)
        if explained.any():
            remaining, suspects = self._without_starving
            explained &= (remaining < self._bearable) & bool(suspects)
        # If a wide output is damaged as a whole, its parts are not reported too.
        outputs = np.array([part.output for part in self.parts.parts], int)
        in_damaged_output = np.isin(outputs, outputs[explained & is_whole])
        is_redundant = in_damaged_output & is_wide & ~is_whole
        return explained & ~is_redundant

    @functools.cached_property
    def _culprits(self) -> list[Suspect]:
        return self._starving_culprits() if self._starved.any() else self._ruining_culprits()

    @functools.cached_property
    def _wrong_range(self) -> Damage | None:
        if not self._starved.any():
            return None
        damage = explain_wrong_range(self.trials.graph, self._culprits, self._symptom(self._starved))
        is_confirmed = damage and self._is_healed(self.trials.without((), recalibrated=_layers(self._culprits)))
        return damage if is_confirmed else None

    @functools.cached_property
    def _too_narrow(self) -> list[Rounder]:
        """The layers of under 8 bits, if they did the ruin."""
        narrow = [layer for layer in self.trials.rounders if layer.qtype.has_few_bits]
        # No rounding stands in for the 8 bits of the remedy, which would add little error.
        return narrow if narrow and self._heals_ruin(narrow) else []

    def _heals_ruin(self, switched_off: Collection[Rounder]) -> bool:
        return self.is_bearable(self.damaged_errors(self.trials.without(switched_off)))

    def _ruining_culprits(self) -> list[Suspect]:
        rounders = self.trials.rounders
        # A model with a random op differs from itself.
        if not self._heals_ruin(rounders):
            return []
        suspects = [Suspect(node, None) for node in rounder_nodes(self.trials.graph) if node.op in rounders]
        culprits = _small_sufficient_subset(suspects, lambda some: self._heals_ruin(_layers(some)))
        return culprits if len(culprits) <= _MAX_CULPRITS else []

    def _symptom(self, damaged: np.ndarray) -> str:
        worst = int(np.argmax(np.where(damaged, self.errors, 0)))
        return self.parts.parts[worst].described(self.errors[worst])

    def _is_healed(self, outputs: Outputs) -> bool:
        remaining, _ = self._without_starving
        attainable = np.maximum(1.5 * remaining, SUSPICIOUS / 2)
        is_close = self.parts.errors(outputs) <= np.minimum(self._bearable, attainable)
        return bool(is_close[self._starved].all())

    def _starving_culprits(self) -> list[Suspect]:
        """A few suspects that heal the model when they do not round at all, in the order of execution."""
        calibrated = [layer for layer in self.trials.rounders if not layer.qtype.is_coarse]

        def suffice(some: Sequence[Suspect]) -> bool:
            switched_off = _layers(some)
            # Ranges were calibrated behind the damaged kernel, and its remedy calibrates them again.
            has_kernel = any(isinstance(layer, KernelWrapper) for layer in switched_off)
            return self._is_healed(self.trials.without(switched_off, calibrated if has_kernel else ()))

        ranked = sorted(self.suspects, key=lambda suspect: -suspect.share)
        found = _small_sufficient_subset(ranked, suffice)
        return [suspect for suspect in self.suspects if any(suspect is other for other in found)]


def _layers(suspects: Sequence[Suspect]) -> set[Rounder]:
    return {suspect.node.op for suspect in suspects}


def _small_sufficient_subset(ranked: Sequence[Suspect], suffice: Callable[[Sequence[Suspect]], bool]) -> list[Suspect]:
    """Double a prefix of `ranked` until it suffices, then drop what is not needed."""
    count = 1
    while count < len(ranked) and not suffice(ranked[:count]):
        count *= 2
    kept = list(ranked[:count])
    previous_size = math.inf
    # A second round is finer, and is worth its runs if the first left few.
    while (size := math.ceil(len(kept) / _ELIMINATIONS)) < previous_size:
        for start in reversed(range(0, len(kept), size)):
            rest = kept[:start] + kept[start + size :]
            if rest and suffice(rest):
                kept = rest
        previous_size = size
    return kept
