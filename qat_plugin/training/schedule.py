"""The phases of a quantization-aware fine-tuning run."""

from dataclasses import dataclass
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.lookup import layers_of, require_trainable
from qat_plugin.layers.phase import Phase
from qat_plugin.layers.wrapper import QuantizedLayer

_UNITS = ("fraction", "epoch", "step")
_DEFAULT_FREEZE = 0.8


class _Hold(keras.constraints.Constraint):
    """Undoes whatever momentum or weight decay does to a variable."""

    def __init__(self, variable: keras.Variable) -> None:
        self.value = keras.ops.convert_to_numpy(variable)

    def __call__(self, _: Any) -> Any:
        return keras.ops.convert_to_tensor(self.value)


@dataclass(frozen=True)
class _Moment:
    value: float
    unit: str


class QuantizationSchedule(keras.callbacks.Callback):
    """Starts quantizing at `start`, then freezes the ranges and batch norm's statistics.

    Moments count from the beginning of the run, in `unit`: `"fraction"` of the run, `"epoch"` or `"step"`.
    None means never. Left out, both freezes come after 80% of the run.
    """

    def __init__(
        self,
        *,
        start: float = 0,
        freeze_ranges: float | str | None = "auto",
        freeze_batch_norm: float | str | None = "auto",
        unit: str = "fraction",
    ) -> None:
        super().__init__()
        if unit not in _UNITS:
            raise QATError(f"Unknown unit {unit!r}. Choose from {', '.join(_UNITS)}.")
        self._start = _moment("start", start, unit)
        self._freeze_ranges = _moment("freeze_ranges", freeze_ranges, unit)
        self._freeze_batch_norm = _moment("freeze_batch_norm", freeze_batch_norm, unit)
        self._phase = Phase()

    def on_train_begin(self, logs: Any = None) -> None:
        require_trainable(self.model, "QuantizationSchedule")
        self._layers = layers_of(self.model, ActivationQuantizer | QuantizedLayer | ScheduledBatchNorm)
        self._steps_per_epoch = self.params.get("steps")
        self._has_ranges = all(q.has_range() for q in layers_of(self.model, ActivationQuantizer))
        # A run that was interrupted left its phase behind.
        self._phase = self._layers[0].phase

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._batch = epoch, 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._enter(
            Phase(
                quantize=self._reached(self._start, batch),
                move_ranges=not (self._has_ranges and self._reached(self._freeze_ranges, batch)),
                move_statistics=not self._reached(self._freeze_batch_norm, batch),
            )
        )
        self._has_ranges = True
        self._batch = batch + self.model.steps_per_execution

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Keras starts one more step before it finds that data of unknown length has run out.
        self._steps_per_epoch = self._steps_per_epoch or max(self._batch - self.model.steps_per_execution, 1)

    def on_train_end(self, logs: Any = None) -> None:
        self._enter(Phase())

    def _reached(self, moment: _Moment | None, batch: int) -> bool:
        if moment is None:
            return False
        # While the length of an epoch is unknown, the run is still in its first.
        steps = self._steps_per_epoch
        if moment.unit == "step":
            return self._epoch * (steps or 0) + batch >= moment.value
        epochs = moment.value * (self.params["epochs"] if moment.unit == "fraction" else 1)
        return self._epoch + (batch / steps if steps else 0) >= epochs - 1e-9

    def _enter(self, phase: Phase) -> None:
        if phase == self._phase:
            return
        self._phase = phase
        for layer in self._layers:
            layer.phase = phase
            if (gain := getattr(layer, "gain", None)) is not None:
                gain.constraint = None if phase.move_ranges else _Hold(gain)
        self.model.make_train_function(force=True)


def _moment(name: str, value: float | str | None, unit: str) -> _Moment | None:
    if value is None:
        return None
    if value == "auto":
        return _Moment(_DEFAULT_FREEZE, "fraction")
    if isinstance(value, str) or not value >= 0 or (unit == "fraction" and value > 1):
        raise QATError(
            f"{name}={value!r} is no {unit} of a run. A fraction lies between 0 and 1; "
            'to count otherwise, pass unit="epoch" or unit="step".'
        )
    return _Moment(value, unit)
