"""A run's scores at each stage, for its report."""

from typing import Any

import keras

from qat_plugin.analysis.scoring import CALIBRATED, FLOAT, TRAINED, Scores
from qat_plugin.cli.training.examples import Examples
from qat_plugin.cli.training.judging import Judge
from qat_plugin.cli.training.settings import RunSettings

_STAGES = {"float": FLOAT, "calibrated": CALIBRATED, "trained": TRAINED}


def recorded_scores(
    float_model: keras.Model | None, settings: RunSettings, examples: Examples, metrics: dict[str, Any]
) -> Scores:
    """The accuracy on all validation examples, and the metric that the run chooses by."""
    keys = [key for key in _STAGES if key in metrics and (key != "trained" or metrics["epochs"])]
    figures = {key: {"accuracy": metrics[key]["accuracy"]} for key in keys}
    # A run of an earlier release has no scores. The loss is in the command's table, where it has the regularizers.
    if settings.metric not in ("accuracy", "loss") and "scores" in metrics:
        chosen = dict(metrics["scores"])
        if float_model is not None:
            chosen["float"] = Judge(settings.metric, examples.validation, metrics["logits"])(float_model)
        for key in figures.keys() & chosen.keys():
            figures[key][settings.metric] = chosen[key]
    by_stage = {_STAGES[key]: scores for key, scores in figures.items()}
    return Scores(_STAGES[metrics["delivered"]], by_stage, metrics["data"]["validation"])
