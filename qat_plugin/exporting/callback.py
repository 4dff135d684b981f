"""Export at the end of `fit`."""

import inspect
import math
import os
from pathlib import Path
from typing import Any

import keras
import numpy as np

from qat_plugin.distribute import is_chief
from qat_plugin.errors import QATError, warn
from qat_plugin.exporting.best_epoch import Best, BestEpochFolder
from qat_plugin.exporting.monitor import check_is_one_number, check_monitor, mode_of, not_one_number
from qat_plugin.exporting.pipeline import export
from qat_plugin.exporting.rehearsal import rehearse
from qat_plugin.exporting.report import ExportReport
from qat_plugin.exporting.request import format_for
from qat_plugin.guard.damage import DamageError
from qat_plugin.layers.lookup import require_quantized
from qat_plugin.tracing.fit_call import running_fit
from qat_plugin.training.schedule import float_steps


class ExportModel(keras.callbacks.Callback):
    """When training ends, exports the epoch with the best `monitor`, or the final model if `monitor` is None.

    `format` defaults to the device's, or else to `saved_model`. `monitor` defaults to `val_loss` if that is logged.
    `mode` is `"min"` or `"max"`, and is needed unless the monitored metric declares which is better.
    A figure from training does not count in an epoch that ran in float, wholly or in part.
    `options` go to `export`, whose report becomes `report`. The model itself keeps its last weights.
    Before training starts, a trial export finds mistakes in the request. If the model is refused for damage at the
    end, that epoch's weights are saved as `path` + `.refused.weights.h5` before the error is raised.
    Until then, the best epoch waits in the folder `path` + `.best_epoch`, where a resumed run finds it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = "exported_model",
        *,
        format: str | None = None,
        monitor: str | None = "auto",
        mode: str = "auto",
        **options: Any,
    ) -> None:
        super().__init__()
        if mode not in ("auto", "min", "max"):
            raise QATError(f"Unknown mode {mode!r}. Choose from auto, min, max.")
        if not isinstance(monitor, str | None):
            raise QATError(f'monitor is the name of a figure, such as "val_accuracy", or None, but got {monitor!r}.')
        if unknown := options.keys() - list(inspect.signature(export).parameters)[1:]:
            raise QATError(f"export has no argument {min(unknown)!r}. See help(qat_plugin.export).")
        format = format or (None if options.get("device") else "saved_model")
        self.path = path
        self.format = format
        self.monitor = monitor
        self.options = options
        self.report: ExportReport | None = None
        self.mode = mode
        self._figure = "val_loss" if monitor == "auto" else monitor
        self._validated: list[Any] | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        # Mistakes should cost seconds, not the training run.
        require_quantized(self.model, "ExportModel")
        if self.monitor not in ("auto", None):
            check_monitor(self.monitor, self.model, self)
            check_is_one_number(self.monitor, self.model)
        mode = mode_of(self._figure, self.model, self) if self._figure and self.mode == "auto" else self.mode
        rehearse(self.model, self.path, format_for(self.model, self.format, self.options.get("device")), self.options)
        self._sign = -1 if mode == "max" else 1
        self._validated = None
        self._best: Best | None = None
        self._has_begun = False
        self._folder = BestEpochFolder(self._beside("best_epoch"), f"{mode} {self._figure}")

    def _beside(self, suffix: str) -> Path:
        return Path(f"{Path(self.path).expanduser()}.{suffix}")

    def _begin(self, is_resumed: bool) -> None:
        """Only by now has a `BackupAndRestore` restored the weights, whatever its place among the callbacks."""
        if self._has_begun or not is_chief():
            return
        self._has_begun = True
        if is_resumed and (best := self._folder.read()):
            # A backup may be from within an epoch.
            if self._has_backups() or self._folder.has_epoch(self.model.get_weights()):
                self._best = best
                return
            warn(
                f"No epoch in {self._folder.path} ended with this run's weights, so ExportModel chooses without those."
            )
        self._folder.remove()

    def _has_backups(self) -> bool:
        fit = running_fit(self.model)
        return fit is not None and any(isinstance(each, keras.callbacks.BackupAndRestore) for each in fit.callbacks)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._begin(is_resumed=epoch > 0)
        self._earlier_float_steps = float_steps(self.model)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Callbacks such as SwapEMAWeights put other weights in place for just the validation.
        if batch == 0 and str(self._figure).startswith("val_"):
            self._validated = self.model.get_weights()

    def on_test_end(self, logs: Any = None) -> None:
        if str(self._figure).removeprefix("val_") not in (logs or {}):
            # A callback will compute the figure itself, on the model as it is then.
            self._validated = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        name = self._figure
        validated = self._validated
        self._validated = None
        if name in logs and np.size(logs[name]) != 1:
            raise not_one_number(str(name))
        if name in logs and self._is_of_the_quantized_model(str(name)):
            score = self._sign * logs[name]
            if score < (self._best.score if self._best else math.inf):
                self._best = Best(float(np.ravel(score)[0]), validated or self.model.get_weights())
                if is_chief():
                    self._folder.write(self._best)
        if self._best and is_chief():
            self._folder.add_epoch(self.model.get_weights())
        # With validation_freq, some epochs log a metric but not its val_ counterpart.
        is_logged = name in logs or str(name).removeprefix("val_") in logs
        if self.monitor not in ("auto", None) and not is_logged:
            raise QATError(f"ExportModel cannot find {name!r} in the logs. Choose from {', '.join(logs)}.")

    def _is_of_the_quantized_model(self, figure: str) -> bool:
        """Validation always rounds, but training runs in float until a schedule's `start`."""
        return figure.startswith("val_") or float_steps(self.model) == self._earlier_float_steps

    def on_train_end(self, logs: Any = None) -> None:
        # A run that was stopped while it exported resumes with no epochs left.
        self._begin(is_resumed=True)
        if self._best is None and self.monitor not in ("auto", None):
            warn(f"No epoch had a usable {self.monitor}, so the last one is exported.")
        if not is_chief():
            return
        last = self.model.get_weights()
        self.model.set_weights(self._best.weights if self._best else last)
        try:
            self.report = export(self.model, self.path, format=self.format, **self.options)
        except DamageError as error:
            # The error ends the user's script before it can save the model.
            rescued = self._beside("refused.weights.h5")
            rescued.parent.mkdir(parents=True, exist_ok=True)
            self.model.save_weights(rescued)
            self._folder.remove()
            raise DamageError(f"{error} The trained weights are in {rescued}.") from error
        finally:
            self.model.set_weights(last)
        self._folder.remove()
        if self.params.get("verbose"):
            print(self.report)
