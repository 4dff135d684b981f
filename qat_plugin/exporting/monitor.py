"""Tell before training whether a monitored figure will be in the logs, and whether it should rise or fall."""

import re
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.tracing.fit_call import running_fit
from qat_plugin.tracing.keras_private import compiled_metrics, declared_mode, output_keys

# What the callbacks of Keras and of this package add.
_ADDED = re.compile(r"learning_rate|loss_scale|skipped_steps|qat_.*")
_LOGGING_METHODS = ("train_step", "test_step", "compute_metrics", "get_metrics_result", "evaluate")
_GENERIC_METRICS = (keras.Metric, keras.metrics.Mean, keras.metrics.Sum, keras.metrics.MeanMetricWrapper)


def check_monitor(monitor: str, model: keras.Model, reader: keras.callbacks.Callback) -> None:
    """Raises if `monitor` cannot be in the logs. Where the user's own code may write to them, it never raises."""
    if (fit := running_fit(model)) is None or _callbacks_may_add_logs(model, reader):
        return
    if monitor.startswith("val_") and not fit.validates:
        raise QATError(
            f"ExportModel cannot find {monitor!r}, as fit has no validation data. Give fit validation_data or "
            "validation_split, or export the last epoch with monitor=None."
        )
    if _model_may_add_logs(model) or _ADDED.fullmatch(monitor) or _sources(monitor, model, any_output=True):
        return
    names = dict.fromkeys(["loss", *(name for name, _ in compiled_metrics(model))])
    raise QATError(
        f"ExportModel cannot find {monitor!r} among what fit will log. Choose from {', '.join(names)}, with val_ "
        "in front for validation, or add it to compile's metrics."
    )


def mode_of(monitor: str, model: keras.Model, reader: keras.callbacks.Callback) -> str:
    """`"min"` or `"max"`, as the metric behind the figure declares. A name alone proves nothing."""
    if monitor in ("loss", "val_loss"):
        return "min"
    only_keras_logs = not (_callbacks_may_add_logs(model, reader) or _model_may_add_logs(model))
    modes = set(map(_mode_of_metric, _sources(monitor, model, any_output=only_keras_logs)))
    mode = modes.pop() if len(modes) == 1 else None
    if mode is None:
        raise QATError(
            f"ExportModel cannot tell whether a higher or a lower {monitor!r} is better, since no metric declares "
            'that. Pass mode="max" or mode="min".'
        )
    return mode


def check_is_one_number(monitor: str, model: keras.Model) -> None:
    metrics = _sources(monitor, model, any_output=False)
    if metrics and all(isinstance(each, keras.metrics.FBetaScore) and each.average is None for each in metrics):
        raise not_one_number(monitor)


def not_one_number(monitor: str) -> QATError:
    return QATError(
        f"ExportModel chooses by one number, but {monitor!r} has several. Average them, as in "
        'F1Score(average="macro"), or monitor another figure.'
    )


def _sources(monitor: str, model: keras.Model, any_output: bool) -> list[Any]:
    """The metrics that Keras may log as `monitor`. Without `any_output`, a prefix must be a known output's name."""
    # Keras tells the figures of several outputs, or of one metric used twice, apart by a prefix or a number.
    outputs = ".+" if any_output else "|".join(map(re.escape, output_keys(model)))
    prefix = f"(({outputs})_)?" if len(getattr(model, "outputs", ())) != 1 else ""
    losses = [keras.losses.Loss(name="loss")] if re.fullmatch(f"(val_)?{prefix}loss", monitor) else []
    metrics = [
        metric
        for name, metric in compiled_metrics(model)
        if re.fullmatch(rf"(val_)?{prefix}(weighted_)?{re.escape(name)}(_\d+)?", monitor)
    ]
    return losses + metrics


def _mode_of_metric(metric: Any) -> str | None:
    """`metric` is in any form that `compile` takes."""
    if isinstance(metric, keras.losses.Loss):
        return "min"
    if not isinstance(metric, keras.Metric):
        return _mode_of_function(metric)
    parents = [cls for cls in type(metric).__mro__ if _is_built_in(cls) and issubclass(cls, keras.Metric)]
    # A mean gives whatever it is fed.
    makers = [metric.result, metric.update_state] if isinstance(metric, keras.metrics.Mean) else [metric.result]
    if not all(map(_is_built_in, makers)) and parents[0] not in _GENERIC_METRICS:
        # It has its parent's direction, but may give another figure, as a PSNR does from the squared error.
        return None
    return declared_mode(metric)


def _mode_of_function(function: Any) -> str | None:
    mode = declared_mode(keras.metrics.MeanMetricWrapper(function))
    name = getattr(function, "__name__", "")
    if mode is None and getattr(keras.metrics, name, None) is function:
        # Each of Keras's own functions has a class, which declares it.
        return declared_mode(keras.metrics.get(name))
    return mode


def _is_built_in(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith(("keras.", "qat_plugin."))


def _callbacks_may_add_logs(model: keras.Model, reader: keras.callbacks.Callback) -> bool:
    if (fit := running_fit(model)) is None or reader not in fit.callbacks:
        return True
    names = "on_epoch_end", "on_test_end", "on_train_batch_end", "on_batch_end"
    earlier = fit.callbacks[: fit.callbacks.index(reader) + 1]
    return not all(_is_built_in(getattr(callback, name)) for callback in earlier for name in names)


def _model_may_add_logs(model: keras.Model) -> bool:
    """The user's own training step or metric may log under any name."""
    results = [metric.result for _, metric in compiled_metrics(model) if isinstance(metric, keras.Metric)]
    methods = [getattr(model, name) for name in _LOGGING_METHODS]
    return not all(map(_is_built_in, [*results, *methods]))
