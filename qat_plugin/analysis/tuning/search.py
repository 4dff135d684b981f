"""`tune`: bisect the candidates by the user's own score."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import keras
from rich.filesize import decimal

from qat_plugin.analysis.summary import summary
from qat_plugin.analysis.tuning.candidates import Candidates
from qat_plugin.analysis.tuning.result import Trial, Tuning, is_within, print_progress
from qat_plugin.errors import QATError, held_warnings, warn
from qat_plugin.layers.lookup import is_quantized
from qat_plugin.planning.schemes import Rule, Scheme
from qat_plugin.planning.settings import Settings
from qat_plugin.tracing.bodies import has_no_call


def tune(
    model: keras.Model,
    data: Any,
    *,
    evaluate: Callable[[keras.Model], float],
    max_drop: float,
    scheme: str | Scheme | None = None,
    rules: Sequence[Rule] = (),
    target: str = "tensorrt",
    keep_class: bool | None = None,
) -> Tuning:
    """The calibrated model that widens the fewest bytes of `scheme` and scores at most `max_drop` below `model`.

    `evaluate(model)` gives a number, higher being better, and `max_drop` is in its unit. `data` is for calibration.
    The result has `.model`, the `.rules` that give it again, and `.trials`. Your own `rules` come first in
    `.rules`, unchanged, and the layers that they match get no other rule. If no trial is within the limit, the result
    is the best one, `.meets_limit` is false, and a `QATWarning` says so.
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
        limit = self._float_score - max_drop
        print_progress(f"The float model scores {self._float_score:.5g}, so the limit is {limit:.5g}.")
        self._trials: list[Trial] = []
        # The trial that would be chosen now, with its model and the warnings that `quantize` gave.
        self._best: tuple[Trial, keras.Model, list[str]] | None = None

    def _score(self, model: keras.Model) -> float:
        score = self._evaluate(model)
        if not (isinstance(score, numbers.Real) or getattr(score, "shape", None) == ()):
            raise QATError(f"evaluate must give one number, higher being better, but gave {score!r}.")
        return float(score)

    def meets_limit(self, rules: list[Rule]) -> bool:
        with held_warnings() as caught:
            qmodel = self._quantized(rules)
        score = self._score(qmodel)
        meets = is_within(score, self._float_score, self._max_drop)
        trial = Trial(rules, score, summary(qmodel).size_bytes, meets)
        self._trials.append(trial)
        print_progress(
            f"Trial {len(self._trials)} scores {score:.5g} with {decimal(trial.size_bytes)} of weights, which is "
            f"{'within' if meets else 'outside'} the limit."
        )
        best_score = self._best[0].score if self._best else math.nan
        # Bisection goes on from a trial that meets the limit only to cheaper ones.
        if meets or math.isnan(best_score) or score > best_score:
            self._best = trial, qmodel, caught
        return meets

    def bisect(self, choices: Sequence[list[Rule]]) -> None:
        print_progress(f"At most {len(choices).bit_length()} more trials follow.")
        low, high = 0, len(choices)
        while low < high:
            middle = (low + high) // 2
            if self.meets_limit(choices[middle]):
                high = middle
            else:
                low = middle + 1

    def result(self) -> Tuning:
        assert self._best
        trial, qmodel, caught = self._best
        for message in caught:
            warn(message)
        if not trial.meets_limit:
            warn(
                f"No trial is within max_drop={self._max_drop:g} of the float model's {self._float_score:.5g}. The "
                f"result is the best one, which scores {trial.score:.5g}. Fine-tune it, allow a larger drop, or leave "
                "fewer layers to your own rules."
            )
        return Tuning(qmodel, trial.rules, trial.score, trial.meets_limit, self._float_score, tuple(self._trials))
