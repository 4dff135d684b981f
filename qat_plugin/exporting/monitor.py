"""Tell before training that a monitored metric will never be in the logs."""

import re
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.frontend.fit_call import compiled_metrics, running_fit

# What the callbacks of Keras and of this package add.
_ADDED = re.compile(r"learning_rate|loss_scale|skipped_steps|qat_.*")
_MAKERS_OF_LOGS = ("train_step", "test_step", "compute_metrics", "get_metrics_result", "evaluate")


def check_monitor(monitor: str, model: keras.Model, reader: keras.callbacks.Callback) -> None:
    """Raises if `monitor` cannot be in the logs. Where the user's own code may write to them, it never raises."""
    if (fit := running_fit(model)) is None or reader not in fit.callbacks:
        return
    if any(map(_may_add_logs, fit.callbacks[: fit.callbacks.index(reader) + 1])):
        return
    if monitor.startswith("val_") and not fit.validates:
        raise QATError(
            f"ExportModel cannot find {monitor!r}, as fit has no validation data. Give fit validation_data or "
            "validation_split, or export the last epoch with monitor=None."
        )
    names = _metric_names(model)
    if names is None or _ADDED.fullmatch(monitor):
        return
    # Keras tells the figures of several outputs, or of one metric used twice, apart by a prefix or a number.
    prefix = ".+_" if len(getattr(model, "outputs", ())) != 1 else "weighted_"
    if not re.fullmatch(rf"(val_)?({prefix})?({'|'.join(map(re.escape, names))})(_\d+)?", monitor):
        raise QATError(
            f"ExportModel cannot find {monitor!r} among what fit will log. Choose from {', '.join(names)}, with val_ "
            "in front for validation, or add it to compile's metrics."
        )


def _is_stock(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith(("keras.", "qat_plugin."))


def _may_add_logs(callback: keras.callbacks.Callback) -> bool:
    hooks = callback.on_epoch_end, callback.on_test_end, callback.on_train_batch_end, callback.on_batch_end
    return not all(map(_is_stock, hooks))


def _metric_names(model: keras.Model) -> list[str] | None:
    """None where the user's own step or metric may log under any name."""
    metrics = compiled_metrics(model)
    results = [metric.result for _, metric in metrics if isinstance(metric, keras.Metric)]
    if not all(map(_is_stock, [*results, *(getattr(model, method) for method in _MAKERS_OF_LOGS)])):
        return None
    return list(dict.fromkeys(["loss", *(name for name, _ in metrics)]))
