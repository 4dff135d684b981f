"""Fine-tune a classifier so that it can stop after any step, and go on as if it had not."""

import contextlib
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

from qat_plugin import callbacks
from qat_plugin.cli.activity import doing
from qat_plugin.cli.training.examples import Examples
from qat_plugin.cli.training.folder import RunFolder
from qat_plugin.cli.training.scoring import finite, score, verbosity
from qat_plugin.cli.training.settings import RunSettings
from qat_plugin.cli.training.signals import Signals, Stopped
from qat_plugin.cli.training.team import Team

_DIVERGED = "Start another run with a lower --learning-rate."


@dataclass(frozen=True)
class Run:
    settings: RunSettings
    examples: Examples
    folder: RunFolder
    team: Team
    allow_code: bool


def _seeds(model: keras.Model) -> list[keras.Variable]:
    """The random states of dropout and similar layers, which Keras does not save."""
    return [variable for variable in model.variables if variable.name == "seed_generator_state"]


class _Resumable(keras.callbacks.Callback):
    """Saves on a timer, on a signal and after each epoch, and then validates on `qmodel`, which only the chief has."""

    def __init__(self, run: Run, qmodel: keras.Model | None, signals: Signals) -> None:
        super().__init__()
        self._run = run
        self._qmodel = qmodel
        self._signals = signals
        self._before = run.folder.under_way
        self._saved_at = time.monotonic()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        random = np.random.default_rng([self._run.settings.seed, epoch, 1])
        for index, variable in enumerate(_seeds(self.model)):
            variable.assign(self._before["seeds"][index] if self._before["steps"] else [random.integers(2**31), 0])
        doing("Preparing the epoch's first step")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        run = self._run
        steps = batch + 1
        doing(f"Step {steps:,} of {run.examples.steps:,}", goes_on=True)
        if steps == run.examples.steps:
            return
        # All workers must stop after the same step. Their timers differ, so a NaN cannot wait for the next save.
        if run.team.replicas > 1:
            finite(logs, _DIVERGED)
        signal = run.team.largest(self._signals.received)
        if signal or time.monotonic() - self._saved_at >= 60 * run.settings.save_minutes:
            self._save(steps, logs)
        if signal:
            raise Stopped(signal)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._save(self._run.examples.steps, logs)
        self._before = {"steps": 0}
        if signal := self._run.team.largest(self._signals.received):
            raise Stopped(signal)
        if self._qmodel is not None:
            if self._qmodel is not self.model:
                self._qmodel.set_weights(self.model.get_weights())
            with self._signals.at_once() if self._run.team.replicas == 1 else contextlib.nullcontext():
                _end_epoch(self._run, self._qmodel)

    def _save(self, steps: int, logs: dict[str, Any]) -> None:
        figures = finite(logs, _DIVERGED)
        share = self._before["steps"] / steps
        if not self._run.team.is_chief:
            return
        doing("Saving")
        for name in {"loss", "accuracy"} & self._before.get("logs", {}).keys():
            figures[name] += share * (self._before["logs"][name] - figures[name])
        if "skipped_steps" in figures:
            # The monitor has counted only those since a resume.
            epochs = self._run.folder.metrics["epochs"]
            taken = len(epochs) * self._run.examples.steps + steps
            applied = int(self.model.optimizer.inner_optimizer.iterations.numpy())
            skipped_earlier = sum(epoch.get("skipped_steps", 0) for epoch in epochs)
            figures["skipped_steps"] = taken - applied - skipped_earlier
        seeds = [variable.numpy().tolist() for variable in _seeds(self.model)]
        part = {"steps": steps, "of": self._run.examples.steps, "logs": figures, "seeds": seeds}
        self._run.folder.record_with(self.model, under_way=part)
        self._saved_at = time.monotonic()


def _end_epoch(run: Run, qmodel: keras.Model) -> None:
    """The epoch's steps are saved by now, so a stop in here loses only the validation."""
    doing("Validating")
    print("Validation")
    folder = run.folder
    scores = score(qmodel, run.examples.validation, _DIVERGED)
    run.examples.require_unchanged()
    epoch = {"epoch": folder.epochs_done + 1, **folder.under_way["logs"], **{f"val_{k}": v for k, v in scores.items()}}
    folder.record(epochs=[*folder.metrics["epochs"], epoch], under_way=None)


class _AfterSteps(keras.callbacks.CallbackList):
    """Counts batches from `done`, as `fit` cannot begin within an epoch."""

    done = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_begin(self.done + batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(self.done + batch, logs)


def steps_done(run: Run) -> int:
    return run.folder.epochs_done * run.examples.steps + run.folder.under_way["steps"]


def settle(run: Run, qmodel: keras.Model) -> None:
    """Validate an epoch that was stopped after its last step."""
    if run.folder.under_way["steps"] == run.examples.steps:
        _end_epoch(run, qmodel)


def fine_tune(run: Run, qmodel: keras.Model | None, teacher: keras.Model | None) -> None:
    """Take the steps that are left. The chief's `qmodel` ends with the trained weights; other workers have none."""
    settings = run.settings
    examples = run.examples
    steps = run.examples.steps
    signals = Signals()
    model = run.team.trainee(qmodel, run.folder.checkpoint, run.allow_code)
    resumable = _Resumable(run, qmodel, signals)

    def fit(start: int, last_epoch: int) -> None:
        helpers: list[keras.callbacks.Callback] = [callbacks.QuantizationSchedule()]
        if teacher is not None:
            helpers.append(callbacks.Distillation(teacher))
        if isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
            helpers.append(callbacks.LossScaleMonitor())
        # The bar ends its line before validation prints.
        helpers += [keras.callbacks.ProgbarLogger(), resumable]
        listed = _AfterSteps(
            helpers, add_history=True, model=model, verbose=verbosity(), epochs=settings.epochs, steps=steps
        )
        epoch, listed.done = divmod(start, steps)
        model.fit(
            run.team.shared(partial(examples.batches_from, start), examples.batch_size),
            initial_epoch=epoch,
            epochs=last_epoch,
            steps_per_epoch=steps - listed.done,
            callbacks=listed,
            shuffle=False,
        )

    epoch, within = divmod(steps_done(run), steps)
    with signals.put_off():
        if within:
            fit(epoch * steps + within, epoch + 1)
            epoch += 1
        if epoch < settings.epochs:
            fit(epoch * steps, settings.epochs)
    if signals.received:
        raise Stopped(signals.received)
