"""A run's folder, which is consistent whenever the process stops."""

import dataclasses
import errno
import json
import re
import shutil
from pathlib import Path
from typing import Any

import filelock
import keras

from qat_plugin.cli.description import Description
from qat_plugin.cli.exports import FILE_NAMES
from qat_plugin.cli.paths import require_no_input
from qat_plugin.cli.training.settings import FORMAT_VERSION, FREE_KEYS, PATH_KEYS, RunSettings
from qat_plugin.errors import QATError, warn
from qat_plugin.exporting.staging import remove_export, staged

_ELSEWHERE = "To start another run, choose another --output, or delete this folder."
# What a file system that has no locks answers.
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP
_CHECKPOINT = re.compile(r"epoch-\d+(-step-\d+)?\.keras")


def save_model(model: keras.Model, path: Path) -> None:
    with staged(path, is_owned=True) as draft:
        # Keras goes by the extension.
        model.save(named := draft.with_suffix(".keras"))
        named.rename(draft)


def _write_json(values: dict[str, Any], path: Path) -> None:
    text = json.dumps(values, indent=2, ensure_ascii=False, allow_nan=False)
    with staged(path, is_owned=True) as draft:
        # A path may hold bytes that are no UTF-8.
        draft.write_text(f"{text}\n", "utf-8", "backslashreplace")


def description_of_run(model_file: Path) -> Description:
    """What the run knows that wrote this model, if one did."""
    file = model_file.expanduser().resolve()
    folder = file.parent.parent if _CHECKPOINT.fullmatch(file.name) else file.parent
    try:
        run = RunFolder(folder, as_worker=True)
    except QATError:  # The folder has another program's metrics.json.
        return Description()
    return run.description() if file in run.models() else Description()


class RunFolder:
    """`metrics.json` is the record of what is done: a checkpoint counts once it is named there.

    From the moment that the folder holds a run until `close`, no other process can use it.
    """

    def __init__(self, path: Path, *, as_worker: bool = False) -> None:
        """With `as_worker`, it only reads the chief's run, and takes no lock."""
        self.path = path.expanduser()
        self.float_model = self.path / "float.keras"
        self.calibrated_model = self.path / "calibrated.keras"
        self.model = self.path / "model.keras"
        self.report = self.path / "report.html"
        self._metrics = self.path / "metrics.json"
        self.metrics: dict[str, Any] = {}
        # The system's lock ends with the process, however that ends. A soft one would outlive a killed run.
        self._lock = filelock.FileLock(self.path / ".lock", timeout=0, fallback_to_soft=False)
        if self.path.is_file():
            raise QATError(f"{self.path} is a file, but a run needs a folder. Choose another --output.")
        if as_worker:
            self.metrics = self._read_metrics() if self._metrics.exists() else {}
        elif self._metrics.exists():
            self._read_metrics()  # A folder that is no run's gets no lock file.
            self._acquire_lock()
            self.metrics = self._read_metrics()
        elif foreign := sorted(entry.name for entry in self.path.glob("[!.]*")):
            raise QATError(f"{self.path} holds {foreign[0]}, which is no part of a run. Choose a new --output.")

    def close(self) -> None:
        self._lock.release()

    def _acquire_lock(self) -> None:
        try:
            self._lock.acquire()
        except filelock.Timeout as error:
            raise QATError(
                f"Another run is going on in {self.path}. Wait for it or stop it, or choose another --output."
            ) from error
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise QATError(f"Cannot write in {self.path}: {error.strerror}. Choose another --output.") from error
            warn(f"{self.path} cannot be locked ({error.strerror}). Start no other run in it meanwhile.")

    def _read_metrics(self) -> dict[str, Any]:
        try:
            metrics = json.loads(self._metrics.read_bytes())
            if metrics["format_version"] > FORMAT_VERSION:
                raise QATError(f"A later release wrote {self.path}. Upgrade qat-plugin. {_ELSEWHERE}")
            return metrics | {"epochs": list(metrics["epochs"])}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise QATError(f"{self._metrics} is not a run's record ({error!r}). Choose a new --output.") from error

    @property
    def epochs_done(self) -> int:
        return len(self.metrics.get("epochs", []))

    @property
    def under_way(self) -> dict[str, Any]:
        """The epoch that is saved in part: the `steps` that are done, `of` how many, their `logs` and the `seeds`."""
        return self.metrics.get("under_way") or {"steps": 0}

    @property
    def checkpoint(self) -> Path:
        return self._checkpoint_of(self.metrics)

    def _checkpoint_of(self, metrics: dict[str, Any]) -> Path:
        epochs = len(metrics.get("epochs", []))
        steps = 0
        if part := metrics.get("under_way"):
            whole, steps = divmod(part["steps"], part["of"])
            epochs += whole
        return self.path / "checkpoints" / f"epoch-{epochs}{f'-step-{steps}' if steps else ''}.keras"

    @property
    def has_trained(self) -> bool:
        return bool(self.epochs_done or self.under_way["steps"] or "trained" in self.metrics)

    def with_own_defaults(self, settings: RunSettings) -> RunSettings:
        """Keep what the run has for these unless it is given: the release that began it may have had other defaults."""
        if not self.has_trained:
            return settings
        saved = self.metrics["settings"]
        if settings.learning_rate is None:
            settings = dataclasses.replace(settings, learning_rate=saved["learning_rate"])
        if settings.scheme is None and saved["scheme"] == "w8a8":
            settings = dataclasses.replace(settings, scheme="w8a8")
        return settings

    def resumes(self, settings: RunSettings) -> bool:
        """Whether there is work to go on from. Raises if the folder holds training done with other settings."""
        if "calibrated" not in self.metrics:
            return False
        # Not from settings.json, which is there to be edited.
        before, now = (dataclasses.asdict(s) for s in (RunSettings(**self.metrics["settings"]), settings))
        changed = [key for key in now if key not in FREE_KEYS and now[key] != before[key]]
        if not self.has_trained:
            return not changed
        # Files may have moved. `begin` tells by their content whether they are the same.
        if changes := [f"{key} was {before[key]!r}" for key in changed if key not in PATH_KEYS]:
            raise QATError(f"{self.path} holds a run with other settings: {', '.join(changes)}. {_ELSEWHERE}")
        if not self.checkpoint.exists():
            raise QATError(f"{self.checkpoint} is gone. qat-plugin export still takes a model.keras. {_ELSEWHERE}")
        return True

    def models(self) -> set[Path]:
        """The model files that the run has written."""
        if "calibrated" not in self.metrics:
            return set()
        from_a_name = [self.float_model] if self.metrics["settings"]["weights"] else []
        return {self.model, self.calibrated_model, *from_a_name, *self._checkpoints()}

    def description(self) -> Description:
        settings = RunSettings(**self.metrics["settings"])
        # Arrays may have been scaled already, and an earlier release did not record whether they were.
        holds_pixels = self.metrics.get(
            "holds_pixels", settings.preprocessing != "raw" or not settings.data.endswith(".npz")
        )
        return Description(self.metrics["data"]["classes"], settings.scaling() if holds_pixels else None)

    def require_no_input(self, settings: RunSettings) -> None:
        inputs = [Path(name) for name in (settings.model, settings.weights) if name]
        # A model that is given by name is saved too.
        from_a_name = [self.float_model] if settings.weights else []
        for output in self.model, self.calibrated_model, *from_a_name, *self._checkpoints():
            require_no_input(output, *inputs)

    def _checkpoints(self) -> set[Path]:
        return {file for file in self.checkpoint.parent.glob("*") if _CHECKPOINT.fullmatch(file.name)}

    def begin(self, settings: RunSettings, inputs: dict[str, Any], resuming: bool) -> None:
        """`inputs` describe the model and the data, which a resumed run must find as they were."""
        if not self.metrics:
            self._acquire_lock()
            if self._metrics.exists():
                raise QATError(f"Another run began in {self.path} while this one read its data. {_ELSEWHERE}")
        if not resuming:
            self._drop_unused_start(settings)
            self.metrics = {"format_version": FORMAT_VERSION, **inputs, "epochs": []}
        if changed := [key for key in inputs if self.metrics.get(key) != inputs[key]]:
            raise QATError(f"The run in {self.path} did not begin with this {' and '.join(changed)}. {_ELSEWHERE}")
        self.record(settings=dataclasses.asdict(settings))
        _write_json(settings.as_json(), self.path / "settings.json")
        if not resuming:
            self._drop_earlier_results()

    def _drop_unused_start(self, settings: RunSettings) -> None:
        """A new run replaces one that trained nothing. Delete the old float model, which would pass for the new one."""
        from_a_name = self.metrics.get("settings", {}).get("weights")
        if from_a_name and self.float_model.resolve() != Path(settings.model):
            self.float_model.unlink(missing_ok=True)

    def _drop_earlier_results(self) -> None:
        """They are of another model, and would pass for this run's. What qat-plugin did not write stays."""
        for file in self.model, self.calibrated_model, *self._checkpoints():
            file.unlink(missing_ok=True)
        for name in self.report.name, *FILE_NAMES.values():
            remove_export(self.path / name)

    def record(self, **figures: Any) -> None:
        _write_json(self.metrics | figures, self._metrics)
        self.metrics |= figures

    def record_with(self, qmodel: keras.Model, **figures: Any) -> None:
        """Record the figures, and save the model and optimizer that they belong to as the checkpoint."""
        save_model(qmodel, self._checkpoint_of(self.metrics | figures))
        self.record(**figures)
        for earlier in self._checkpoints() - {self.checkpoint}:
            earlier.unlink()
        # What a killed process was writing.
        for draft in self.checkpoint.parent.glob(".qat-*"):
            shutil.rmtree(draft)
