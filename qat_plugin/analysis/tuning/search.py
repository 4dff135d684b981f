"""Measure each rounding's share of the error once, and then bisect the cheapest ways to lessen it."""

import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from rich.filesize import decimal

from qat_plugin.analysis.rounding import Switchboard, for_measuring
from qat_plugin.analysis.summary import summary
from qat_plugin.analysis.tuning.frontier import frontier
from qat_plugin.analysis.tuning.ladders import Ladders
from qat_plugin.analysis.tuning.result import Trial, Tuning, is_within
from qat_plugin.compiling.intake import trace_for_quantizing
from qat_plugin.compiling.quantizing import quantize_keras3
from qat_plugin.compiling.unfusing import unfuse
from qat_plugin.errors import QATError, QATWarning, warn
from qat_plugin.frontend.bodies import has_no_call
from qat_plugin.frontend.tasks import is_task
from qat_plugin.layers.lookup import is_quantized, trace_quantized
from qat_plugin.planning.schemes import Rule, Scheme
from qat_plugin.planning.settings import Settings
from qat_plugin.planning.targets import target_named
from qat_plugin.training.data import Batches

_MEASURED_EXAMPLES, _MEASURED_VALUES = 128, 2**22
# Bisecting so many choices for each kernel or quantizer takes two trials more than one for each would.
_CHOICES_PER_LADDER = 4


def tune(
    model: keras.Model,
    data: Any,
    *,
    evaluate: Callable[[keras.Model], float],
    max_drop: float,
    scheme: str | Scheme = "w8a8",
    rules: Sequence[Rule] = (),
    target: str = "tensorrt",
    keep_class: bool | None = None,
) -> Tuning:
    """The calibrated model that widens the fewest bytes of `scheme` and scores at most `max_drop` below `model`.

    `evaluate(model)` gives a number, higher being better, and `max_drop` is in its unit. `data` is for calibration.
    The result has `.model`, the `.rules` that give it again, and `.trials`. `rules` lead those unchanged, and the
    layers that they match are left to them. If no trial is within the limit, the result is the best one,
    `.meets_limit` is false, and a `QATWarning` says so.
    """
    if not (isinstance(model, keras.Model) and model.built) or is_quantized(model) or has_no_call(model):
        raise QATError("tune takes the built Keras 3 float model that makes the predictions, from before quantize().")
    if isinstance(max_drop, bool) or not (isinstance(max_drop, numbers.Real) and 0 <= max_drop < math.inf):
        raise QATError(f"max_drop is how far the score may fall, such as 0.01 of an accuracy, but is {max_drop!r}.")
    if not callable(evaluate):
        raise QATError(f"evaluate must be a function that takes a model and gives its score, but is {evaluate!r}.")
    candidates = Candidates(model, data, Settings(scheme, rules), target, keep_class)
    search = Search(candidates.quantized, evaluate, model, max_drop)
    if not search.meets_limit(candidates.settings.rules):
        search.bisect(candidates.cheapest_first())
    return search.result()


class Candidates:
    def __init__(self, model: keras.Model, data: Any, settings: Settings, target: str, keep_class: bool | None) -> None:
        self.settings = settings
        self._model, self._data, self._target = model, data, target_named(target)
        self._keep_class = is_task(model) if keep_class is None else keep_class

    def _fresh_data(self) -> Any:
        if not isinstance(self._data, Iterator):
            return self._data
        self._data, copy = itertools.tee(self._data)
        return copy

    def quantized(self, rules: Sequence[Rule], apart: bool = False) -> keras.Model:
        """The user's score is the judge here, and not the guard."""
        return quantize_keras3(
            self._model,
            self.settings.scheme,
            calibration_data=self._fresh_data(),
            rules=rules,
            target=self._target.name,
            keep_class=self._keep_class,
            apart=apart,
            guarded=False,
        )

    def cheapest_first(self) -> list[list[Rule]]:
        """Sets of rules, each expected to leave less error than the one before."""
        _say("Measuring the effect of each kernel and quantizer")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", QATWarning)
            graph = for_measuring(trace_quantized(self.quantized(self.settings.rules, apart=True), "tune"))
            source = trace_for_quantizing(
                self._model, self.settings, self._target, graph.input_structure, self._keep_class
            )
        calls = unfuse(source, self.settings, self._target).nodes
        ladders = Ladders(graph, self.settings, {node.name for node in calls if self.settings.rule_for(node)})
        if not ladders.rungs:
            return []
        batches, values = [], 0
        for batch in Batches(self._fresh_data(), graph, "The data", _MEASURED_EXAMPLES):
            batches.append(batch)
            if (values := values + sum(array.size for array in batch.inputs)) >= _MEASURED_VALUES:
                break
        errors = Switchboard(graph, batches, by_divergence=True).errors([{op} for op in ladders.rungs])
        # The errors of different roundings are close to independent, so their squares add up.
        squares, all_rungs = np.square(np.nan_to_num(errors, nan=1.0, posinf=1.0)), list(ladders.rungs.values())
        choices = frontier(
            [
                [(rung.added_bytes, rung.remaining * square) for rung in rungs]
                for rungs, square in zip(all_rungs, squares, strict=True)
            ]
        )[1:]
        chosen = ([rungs[index] for rungs, index in zip(all_rungs, choice, strict=True)] for choice in choices)
        found = list({repr(rules): rules for rules in map(ladders.rules, chosen) if rules}.values())
        places = np.linspace(0, len(found) - 1, min(len(found), _CHOICES_PER_LADDER * len(all_rungs)))
        widest = ladders.widest()
        return [found[round(place)] for place in places] + ([widest] if widest else [])


class Search:
    """Keeps only the model of the trial that it would choose."""

    def __init__(
        self,
        quantized: Callable[[Sequence[Rule]], keras.Model],
        evaluate: Callable[[keras.Model], float],
        model: keras.Model,
        max_drop: float,
    ) -> None:
        self._quantized, self._evaluate, self._max_drop = quantized, evaluate, max_drop
        self._float_score = self._score(model)
        if not math.isfinite(self._float_score):
            raise QATError(f"evaluate gives {self._float_score} for the float model. Check it and its data.")
        _say(f"The float model scores {self._float_score:.5g}, so the limit is {self._float_score - max_drop:.5g}.")
        self._trials: list[Trial] = []
        self._best: tuple[Trial, keras.Model, list[warnings.WarningMessage]] | None = None

    def _score(self, model: keras.Model) -> float:
        score = self._evaluate(model)
        if not (isinstance(score, numbers.Real) or getattr(score, "shape", None) == ()):
            raise QATError(f"evaluate must give one number, higher being better, but gave {score!r}.")
        return float(score)

    def meets_limit(self, rules: list[Rule]) -> bool:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", QATWarning)
            qmodel = self._quantized(rules)
        score = self._score(qmodel)
        meets = is_within(score, self._float_score, self._max_drop)
        self._trials.append(trial := Trial(rules, score, summary(qmodel).size_bytes, meets))
        _say(
            f"Trial {len(self._trials)} scores {score:.5g} with {decimal(trial.size_bytes)} of weights, which is "
            f"{'within' if meets else 'outside'} the limit."
        )
        # Bisection goes on from a trial that meets the limit only to cheaper ones.
        if meets or self._best is None or score > self._best[0].score or math.isnan(self._best[0].score):
            self._best = trial, qmodel, caught
        return meets

    def bisect(self, choices: Sequence[list[Rule]]) -> None:
        _say(f"At most {len(choices).bit_length()} more trials follow.")
        low, high = 0, len(choices)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self.meets_limit(choices[middle]) else (middle + 1, high)

    def result(self) -> Tuning:
        assert self._best
        trial, qmodel, caught = self._best
        for warning in caught:
            if warning.category is QATWarning:
                warn(str(warning.message))
        if not trial.meets_limit:
            warn(
                f"No trial is within max_drop={self._max_drop:g} of the float model's {self._float_score:.5g}. The "
                f"result is the best one, which scores {trial.score:.5g}. Fine-tune it, allow a larger drop, or leave "
                "fewer layers to your own rules."
            )
        return Tuning(qmodel, trial.rules, trial.score, trial.meets_limit, self._float_score, tuple(self._trials))


def _say(line: str) -> None:
    """Beside Keras's progress bars, and silenced with them."""
    if keras.config.is_interactive_logging_enabled():
        print(line, flush=True)
