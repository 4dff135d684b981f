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

from qat_plugin.guard.damage import Damage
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
# The runs in one round of dropping suspects that are not needed.
_ELIMINATIONS = 6
# If it takes more 8-bit tensors than this to ruin an output, the network amplifies any disturbance.
_MAX_CULPRITS = 8


def find_damage(graph: Graph, examples: Examples) -> Damage | None:
    """`graph` is a quantized model in float32. A healthy one costs two or three runs on a few examples."""

    def diagnose() -> Diagnosis | None:
        few = examples.small_sample()
        more = examples.large_sample()
        if len(few[0]) < len(more[0]) and not Diagnosis(graph, few).is_suspicious():
            return None
        return Diagnosis(graph, more)

    diagnosis = examples.tried(diagnose)
    return diagnosis.damage() if diagnosis else None


class Diagnosis:
    """Examines all rounding or, with `only`, the error that the quantizers of those names add to the rest."""

    def __init__(self, graph: Graph, inputs: Inputs, only: Collection[str] | None = None) -> None:
        self.trials = Trials(graph, inputs, only)
        self.parts = OutputSlices(graph, self.trials.floats())
        self.outputs = self.trials.without(())
        self.errors = self.parts.errors(self.outputs)
        # These have an entry for each part.
        share_left = np.where(self.parts.is_whole, _LEFT_OF_A_WHOLE, _LEFT_OF_A_PART)
        self._bearable = np.minimum(share_left * self.errors, _USABLE)
        self._ruined = self.parts.is_whole & (self.errors > RUINED)
        self._starved = self._parts_that_starving_explains()

    @property
    def suspects(self) -> list[Suspect]:
        return self._without_starving[1]

    def is_suspicious(self) -> bool:
        return bool(self._starved.any() or self._ruined.any())

    def damage(self) -> Damage | None:
        if self._starved.any():
            return self._damage_by_starving()
        return self._ruin() if self._ruined.any() else None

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

    def _damage_by_starving(self) -> Damage:
        graph = self.trials.graph
        culprits = self._culprits()
        symptom = self._symptom(self._starved)
        wrong_range = explain_wrong_range(graph, culprits, symptom)
        if wrong_range and self._is_healed(self.trials.without((), recalibrated=_layers(culprits))):
            return wrong_range
        return explain_starving(graph, culprits, symptom)

    def _ruin(self) -> Damage | None:
        graph, rounders = self.trials.graph, self.trials.rounders
        symptom = self._symptom(self._ruined)

        def heals(switched_off: Collection[Rounder]) -> bool:
            errors = self.parts.errors(self.trials.without(switched_off))
            return bool((errors[self._ruined] < _USABLE / 2).all())

        # No rounding stands in for the 8 bits of the remedy, which would add little error.
        narrow = [layer for layer in rounders if layer.qtype.has_few_bits]
        if narrow and heals(narrow):
            return explain_few_bits(graph, narrow, symptom)
        # A model with a random op differs from itself.
        if not heals(rounders):
            return None
        suspects = [Suspect(node, None) for node in rounder_nodes(graph) if node.op in rounders]
        culprits = _small_sufficient_subset(suspects, lambda some: heals(_layers(some)))
        return explain_starving(graph, culprits, symptom) if len(culprits) <= _MAX_CULPRITS else None

    def _symptom(self, damaged: np.ndarray) -> str:
        worst = int(np.argmax(np.where(damaged, self.errors, 0)))
        return self.parts.parts[worst].described(self.errors[worst])

    def _is_healed(self, outputs: Outputs) -> bool:
        remaining, _ = self._without_starving
        attainable = np.maximum(1.5 * remaining, SUSPICIOUS / 2)
        is_close = self.parts.errors(outputs) <= np.minimum(self._bearable, attainable)
        return bool(is_close[self._starved].all())

    def _culprits(self) -> list[Suspect]:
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
