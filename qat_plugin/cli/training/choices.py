"""What the validation data decides in a run: the widths, and whether fine-tuning is kept."""

from typing import Any

import keras

import qat_plugin as qat
from qat_plugin.analysis.suggestions import rule_as_dict
from qat_plugin.analysis.tuning.result import is_within
from qat_plugin.cli.activity import stage
from qat_plugin.cli.model_file import open_model
from qat_plugin.cli.training.examples import Examples
from qat_plugin.cli.training.folder import RunFolder
from qat_plugin.cli.training.judging import Judge
from qat_plugin.cli.training.scoring import gives_logits
from qat_plugin.cli.training.settings import RunSettings
from qat_plugin.errors import QATError


def tuned(
    model: keras.Model, rules: list[qat.Rule], settings: RunSettings, examples: Examples
) -> tuple[list[qat.Rule], dict[str, Any]]:
    """The rules, and their record."""
    stage("Choosing widths")
    assert settings.max_drop is not None
    result = qat.tune(
        model,
        examples.calibration,
        evaluate=Judge(settings.metric, examples.validation, gives_logits(model, examples.calibration)),
        max_drop=settings.max_drop,
        scheme=settings.scheme,
        rules=rules,
        target=str(settings.target),
    )
    print(result)
    written = [rule_as_dict(rule) for rule in result.rules]
    return result.rules, {"float_score": result.float_score, "rules": written}


def better_of_start_and_end(
    qmodel: keras.Model, settings: RunSettings, examples: Examples, folder: RunFolder, allow_code: bool
) -> keras.Model:
    metrics = folder.metrics
    last = {key: metrics["epochs"][-1][f"val_{key}"] for key in ("accuracy", "loss")} if folder.epochs_done else None
    folder.record(trained=last or metrics["calibrated"], delivered="trained" if last else "calibrated")
    # A run from an earlier release has no scores and no calibrated model to fall back on.
    if not (last and "scores" in metrics):
        return qmodel
    judged = Judge(settings.metric, examples.validation, metrics["logits"]).of_stage(last, qmodel)
    folder.record(scores=metrics["scores"] | {"trained": judged})
    if judged >= metrics["scores"]["calibrated"] or not folder.calibrated_model.exists():
        return qmodel
    folder.record(delivered="calibrated")
    return open_model(folder.calibrated_model, allow_code)


def require_limit(settings: RunSettings, metrics: dict[str, Any]) -> None:
    if settings.max_drop is None:
        return
    float_score = metrics["tuning"]["float_score"]
    own = metrics["scores"][metrics["delivered"]]
    if not is_within(own, float_score, settings.max_drop):
        raise QATError(
            f"The {settings.metric} is {float_score - own:.4g} worse than the float model's, and max_drop is "
            f"{settings.max_drop:g}. All files are written. In another --output, train longer or allow more."
        )
