"""Tell damage from the ordinary error of rounding, and trace it to its tensors.

A large error alone proves little: four bits give one, and so does a network that amplifies any disturbance. Starved
channels alone prove little too, since every trained network has some that do not matter. Damage is both: a part of an
output is far off, and it comes right when only the starved or clipped values are left unrounded. Beyond that, an
output that is no better than a constant is damaged if narrow grids, or a few tensors, did it.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from qat_plugin.frontend.graph import Graph
from qat_plugin.guard.damage import Damage
from qat_plugin.guard.examples import Examples, Inputs
from qat_plugin.guard.explaining import misfit_range, starved_parts, too_few_bits
from qat_plugin.guard.parts import WIDE, Parts
from qat_plugin.guard.trials import Outputs, Rounder, Suspect, Trials
from qat_plugin.layers.wrapper import KernelWrapper

# Errors relative to a part's own spread. Above `SUSPICIOUS`, the part is investigated.
SUSPICIOUS, RUINED = 0.1, 0.9
# With the starved and clipped values unrounded, at most this share of the error may remain. A part's error is noisier
# than a whole output's, so it must fall further.
_LEFT_OF_A_WHOLE, _LEFT_OF_A_PART = 1 / 2, 1 / 3
# The error that remains must also be below this.
_USABLE = 0.5
_ELIMINATIONS = 6
# If it takes more 8-bit tensors than this to ruin an output, the network amplifies any disturbance.
_FEW_CULPRITS = 8


def find_damage(graph: Graph, examples: Examples) -> Damage | None:
    """`graph` is a quantized model in float32. A healthy one costs two or three runs on a few examples."""

    def look() -> Diagnosis | None:
        few, more = examples.for_a_glance(), examples.for_a_close_look()
        is_healthy = len(few[0]) < len(more[0]) and not Diagnosis(graph, few).is_suspicious()
        return None if is_healthy else Diagnosis(graph, more)

    diagnosis = examples.tried(look)
    return diagnosis.damage() if diagnosis else None


class Diagnosis:
    """Examines all rounding or, with `only`, the error that the quantizers of those names add to the rest."""

    def __init__(self, graph: Graph, inputs: Inputs, only: Collection[str] | None = None) -> None:
        self._trials = Trials(graph, inputs, only)
        self.parts = Parts(graph, self._trials.floats())
        self.outputs = self._trials.without(())
        self.errors = self.parts.errors(self.outputs)
        self._ruined = self.parts.is_whole & (self.errors > RUINED)
        left = np.where(self.parts.is_whole, _LEFT_OF_A_WHOLE, _LEFT_OF_A_PART)
        self._bearable = np.minimum(left * self.errors, _USABLE)
        # An output with many channels tolerates twice the error.
        self._explained = self.errors > np.where(self.parts.widths > WIDE, 2, 1) * SUSPICIOUS
        if self._explained.any():
            self._explained &= (self._relief[0] < self._bearable) & bool(self.suspects)
        # If a wide output is damaged as a whole, its parts are not reported too.
        outputs = np.array([part.output for part in self.parts.parts], int)
        lost = np.isin(outputs, outputs[self._explained & self.parts.is_whole]) & (self.parts.widths > WIDE)
        self._explained &= self.parts.is_whole | ~lost

    @functools.cached_property
    def _relief(self) -> tuple[np.ndarray, list[Suspect]]:
        outputs, suspects = self._trials.relieved()
        return self.parts.errors(outputs), suspects

    @property
    def suspects(self) -> list[Suspect]:
        return self._relief[1]

    def is_suspicious(self) -> bool:
        return bool(self._explained.any() or self._ruined.any())

    def damage(self) -> Damage | None:
        graph = self._trials.graph
        if self._explained.any():
            culprits, symptom = self._culprits(), self._symptom(self._explained)
            misfit = misfit_range(graph, culprits, symptom)
            if misfit and self._heals(self._trials.without((), refitted=[each.node.op for each in culprits])):
                return misfit
            return starved_parts(graph, culprits, symptom)
        return self._ruin() if self._ruined.any() else None

    def _ruin(self) -> Damage | None:
        graph, symptom = self._trials.graph, self._symptom(self._ruined)

        def heal(unrounded: Collection[Rounder]) -> bool:
            return bool((self.parts.errors(self._trials.without(unrounded)) < _USABLE / 2)[self._ruined].all())

        # No rounding stands in for the 8 bits of the remedy, which would add little error.
        if (narrow := [op for op in self._trials.rounders if op.grid.has_few_bits]) and heal(narrow):
            return too_few_bits(graph, narrow, symptom)
        every = [Suspect(node, None) for node in graph.layers() if node.op in self._trials.rounders]
        # A model with a random op differs from itself.
        if not heal(self._trials.rounders):
            return None
        culprits = _fewest(every, lambda some: heal({each.node.op for each in some}))
        return starved_parts(graph, culprits, symptom) if len(culprits) <= _FEW_CULPRITS else None

    def _symptom(self, damaged: np.ndarray) -> str:
        worst = int(np.argmax(np.where(damaged, self.errors, 0)))
        return self.parts.parts[worst].described(self.errors[worst])

    def _heals(self, outputs: Outputs) -> bool:
        enough = np.minimum(self._bearable, np.maximum(1.5 * self._relief[0], SUSPICIOUS / 2))
        return bool((self.parts.errors(outputs) <= enough)[self._explained].all())

    def _culprits(self) -> list[Suspect]:
        """A few suspects that heal the model when they do not round at all, in the order of execution."""
        ranked = sorted(self.suspects, key=lambda suspect: -suspect.share)

        def suffice(some: Sequence[Suspect]) -> bool:
            unrounded = {each.node.op for each in some}
            # Ranges were calibrated behind the damaged kernel, and its remedy calibrates them again.
            stale = any(isinstance(op, KernelWrapper) for op in unrounded)
            refitted = [op for op in self._trials.rounders if stale and not op.grid.is_coarse]
            return self._heals(self._trials.without(unrounded, refitted))

        found = _fewest(ranked, suffice)
        return [suspect for suspect in self.suspects if any(suspect is other for other in found)]


def _fewest(ranked: Sequence[Suspect], suffice: Callable[[Sequence[Suspect]], bool]) -> Sequence[Suspect]:
    """A small subset that suffices: double a prefix of `ranked` until it does, then drop what is not needed."""
    count = 1
    while count < len(ranked) and not suffice(ranked[:count]):
        count *= 2
    kept, size = list(ranked[:count]), math.inf
    # A second round is finer, and is worth its runs if the first left few.
    while size > (size := math.ceil(len(kept) / _ELIMINATIONS)):
        for start in reversed(range(0, len(kept), size)):
            if (rest := kept[:start] + kept[start + size :]) and suffice(rest):
                kept = rest
    return kept
