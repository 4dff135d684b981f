"""The phases of a quantization-aware fine-tuning run."""

from dataclasses import dataclass
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.averaged_weights import expect_averaged_weights
from qat_plugin.layers.batch_norm import ScheduledBatchNorm, has_renorm
from qat_plugin.layers.lookup import has_ranges, layers_of, require_trainable
from qat_plugin.layers.phase import Phase, either
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.layers.scale_updates import adapt_optimizer
from qat_plugin.tracing.call_time import at_each_call
from qat_plugin.tracing.keras_private import model_without_sync
from qat_plugin.training.announced_step import Change, announce, withdraw
from qat_plugin.training.loss_scaling import check_loss_scaling

_UNITS = ("fraction", "epoch", "step")
# A shorter memory than this would be mostly the noise of single batches.
_LEAST_MOMENTUM = 0.9
# The steps assumed for an epoch of unknown length.
_ASSUMED_STEPS = 100


class _Hold(keras.constraints.Constraint):
    """While ranges are frozen, undoes whatever momentum or weight decay does to a variable."""

    def __init__(self, variable: keras.Variable, live: Phase) -> None:
        self.variable = variable
        self.live = live
        self.take_value()

    def take_value(self) -> None:
        self.value = keras.ops.convert_to_numpy(self.variable).copy()

    def __call__(self, updated: Any) -> Any:
        def held() -> Any:
            turns = "move_ranges" in self.live.turning
            return keras.ops.convert_to_tensor(at_each_call(lambda: self.value, id(self)) if turns else self.value)

        return either(self.live.switch("move_ranges"), lambda: updated, held)


@dataclass(frozen=True)
class _Moment:
    value: float
    unit: str


class _RunPhase(Phase):
    """The phase that the layers share during one run."""

    float_steps = 0


def float_steps(model: keras.Model) -> int:
    """How many steps the model's latest schedule has run in float. One execution counts as one step."""
    layers = layers_of(model, ActivationQuantizer | QuantizedLayer)
    return max((layer.phase.float_steps for layer in layers if isinstance(layer.phase, _RunPhase)), default=0)


class QuantizationSchedule(keras.callbacks.Callback):
    """Starts quantizing at `start`, keeps batch norm's statistics fresh, and can freeze those and the ranges.

    Moments count from the beginning of the run, in `unit`: `"fraction"` of the run, `"epoch"` or `"step"`.
    None means never. On data of unknown length, fractions round to whole epochs.

    Left out, nothing freezes, since the model may change up to its last step. Batch norm's statistics are those of
    the last tenth of the steps in which they move, unless `freeze_batch_norm` is None, which leaves them to Keras.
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
        self._reestimates = freeze_batch_norm not in (None, 0)

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        require_trainable(model, "QuantizationSchedule")
        check_loss_scaling(model)
        layers = layers_of(model, ActivationQuantizer | QuantizedLayer | ScheduledBatchNorm)
        self._live = _RunPhase()
        self._run = object()
        self._moved_ranges = True
        for layer in layers:
            layer.phase = self._live
        gains = [layer.gain for layer in layers if getattr(layer, "gain", None) is not None]
        # A model that is built around a quantized one has not done these itself.
        adapt_optimizer(model)
        expect_averaged_weights(model)
        self._reestimation = self._shorter_memory() if self._reestimates else None
        self._holds = [_Hold(gain, self._live) for gain in gains] if self._freeze_ranges else []
        for hold in self._holds:
            hold.variable.constraint = hold
        self._turning = self._switches_that_turn()
        self._first_epoch = True
        self._batch = 0

    def _switches_that_turn(self) -> tuple[str, ...]:
        """The switches to feed to one trace at run time. A change in any other has the step traced again.

        That takes TensorFlow, which cannot feed a function that is called inside a `tf.cond`. Keras calls the step so
        under `steps_per_execution`.
        """
        if keras.backend.backend() != "tensorflow" or self.model.steps_per_execution > 1:
            return ()
        moments = {"quantize": self._start, "move_ranges": self._freeze_ranges}
        if not any(map(has_renorm, layers_of(self.model, ScheduledBatchNorm))):
            moments["move_statistics"] = self._freeze_batch_norm
        return tuple(name for name, moment in moments.items() if moment and moment.value > 0)

    def _shorter_memory(self) -> Change | None:
        """Lower batch norm's momentum. A long average would lag behind new data, and behind changes of the weights."""
        steps = self._steps_until(self._freeze_batch_norm or _Moment(1.0, "fraction"))
        momentum = max(_LEAST_MOMENTUM, 0.01 ** (10 / max(steps, 1)))
        slow = [norm for norm in layers_of(self.model, ScheduledBatchNorm) if norm.momentum > momentum]
        return Change(slow, object(), {"momentum": momentum}) if slow else None

    def _steps_until(self, moment: _Moment) -> float:
        """How many steps the run has before then."""
        per_epoch = self.params.get("steps") or _ASSUMED_STEPS
        in_all = self.params["epochs"] * per_epoch
        per_unit = {"step": 1, "epoch": per_epoch, "fraction": in_all}
        return min(moment.value * per_unit[moment.unit], in_all)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Not at the start of training, where a backup may not have been restored yet.
        self._has_ranges = has_ranges(self.model)
        self._epoch = epoch
        if steps := self.params.get("steps"):
            self._step = epoch * steps
        elif self._first_epoch:
            self._step = int(self.model.optimizer.iterations.numpy()) if epoch else 0
        else:
            # Keras begins one more batch before it finds that the data has run out, so that one's index counts.
            self._step += self._batch
        self._first_epoch = False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._enter(
            Phase(
                quantize=self._reached(self._start, batch),
                move_ranges=not (self._has_ranges and self._reached(self._freeze_ranges, batch)),
                move_statistics=not self._reached(self._freeze_batch_norm, batch),
                turning=self._turning,
            )
        )
        if self._reestimation:
            announce(model_without_sync(self), self._reestimation)
        self._has_ranges = True
        self._batch = batch

    def on_train_end(self, logs: Any = None) -> None:
        withdraw(self.model)

    def _reached(self, moment: _Moment | None, batch: int) -> bool:
        if moment is None:
            return False
        if moment.unit == "step":
            return self._step + batch >= moment.value
        epochs = moment.value * (self.params["epochs"] if moment.unit == "fraction" else 1)
        if steps := self.params.get("steps"):
            return self._step + batch >= round(epochs * steps)
        return self._epoch >= round(epochs)

    def _enter(self, phase: Phase) -> None:
        if self._holds and self._moved_ranges and not phase.move_ranges:
            # On JAX, asking for `self.model` brings its variables up to date.
            _ = self.model
            for hold in self._holds:
                hold.take_value()
        self._moved_ranges = phase.move_ranges
        if not phase.quantize:
            self._live.float_steps += 1
        fixed = dict(vars(phase))
        turning = {name: fixed.pop(name) for name in phase.turning}
        change = None if phase == Phase() else Change([self._live], self._run, fixed, turning)
        announce(model_without_sync(self), change)


def _moment(name: str, value: float | str | None, unit: str) -> _Moment | None:
    if value is None or value == "auto":
        return None
    if isinstance(value, str) or not value >= 0 or (unit == "fraction" and value > 1):
        raise QATError(
            f"{name}={value!r} is no {unit} of a run. A fraction lies between 0 and 1; "
            'to count otherwise, pass unit="epoch" or unit="step".'
        )
    return _Moment(value, unit)
