"""What decides a run's result: from flags, from a JSON file, and back into one."""

import argparse
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qat_plugin.cli.arguments.common import DEFAULT_SCHEME_HELP, DEVICE_HELP, EXPORT_HELP
from qat_plugin.cli.image_options import ImageOptions
from qat_plugin.cli.options import from_json, given, number, one_or_all, option, require_known
from qat_plugin.data.pipeline import AUGMENTATIONS
from qat_plugin.errors import QATError
from qat_plugin.exporting.devices.table import DEVICES
from qat_plugin.exporting.formats import FORMATS
from qat_plugin.planning.schemes import POLICIES, SCHEMES, Rule
from qat_plugin.planning.targets import TARGETS

FORMAT_VERSION = 1
PATH_KEYS = ("model", "weights", "data", "validation_data")
# These have no bearing on the weights, so they may change when a run is resumed.
FREE_KEYS = ("formats", "device", *EXPORT_HELP, "export_batch_size", "no_report", "save_minutes")
# Keras's class and its arguments. Each takes one-hot labels and probabilities.
METRICS: dict[str, tuple[str, dict[str, Any]]] = {
    "accuracy": ("CategoricalAccuracy", {}),
    "top5": ("TopKCategoricalAccuracy", {}),
    "f1": ("F1Score", {"average": "macro"}),
    "auc": ("AUC", {"multi_label": True}),
    "loss": ("CategoricalCrossentropy", {}),
}


@dataclass(frozen=True, kw_only=True)
class RunSettings(ImageOptions):
    """None stands for a default that follows from the model."""

    model: str
    data: str
    validation_data: str | None = option("in place of DATA's own validation split", metavar="DATA")
    validation_split: float = option(
        "the share of each class to hold out, if there is no such split",
        0.1,
        type=number(float, above=0, below=1),
        metavar="X",
    )
    augment: str = option("flip left and right at random, or also crop as for ImageNet", "none", choices=AUGMENTATIONS)
    weights: str | None = option("for a keras.applications name: imagenet (the default), none, or a file")
    new_head: bool = option(
        "for a keras.applications name: first fit a new last layer to DATA's classes", False, action="store_true"
    )
    scheme: str | None = option(
        f"bits of the weights and the activations ({DEFAULT_SCHEME_HELP})", choices=list(SCHEMES)
    )
    max_drop: float | None = option(
        "widen the fewest bytes of the scheme that keep the metric within this of the float model's; 0.01 is a point",
        type=number(float, least=0),
        metavar="X",
    )
    metric: str = option("what the run chooses by, on the validation data", "accuracy", choices=list(METRICS))
    target: str | None = option("the runtime to train for (default: that of --formats)", choices=list(TARGETS))
    formats: list[str] | None = option(
        f"what to export, of {', '.join(FORMATS)} (default: onnx and tensorrt, or the target's own)",
        nargs="*",
        choices=list(FORMATS),
        metavar="FORMAT",
    )
    device: str | None = option(DEVICE_HELP, choices=list(DEVICES), metavar="DEVICE")
    export_batch_size: list[int] | None = option(
        "of the exports: one size, or MIN OPT MAX", type=number(int, least=1), nargs="+", metavar="N"
    )
    float16: bool = option(EXPORT_HELP["float16"], False, action="store_true")
    allow_fallback: bool = option(EXPORT_HELP["allow_fallback"], False, action="store_true")
    allow_damage: bool = option(EXPORT_HELP["allow_damage"], False, action="store_true")
    int8_io: bool | None = option(EXPORT_HELP["int8_io"], action=argparse.BooleanOptionalAction)
    int8_weights: bool = option(EXPORT_HELP["int8_weights"], False, action="store_true")
    assume_vnni: bool = option(EXPORT_HELP["assume_vnni"], False, action="store_true")
    no_report: bool = option("leave out report.html", False, action="store_true")
    save_minutes: float = option("how often to save within an epoch", 10, type=number(float, least=0), metavar="X")
    epochs: int = option("of fine-tuning; 0 only calibrates", 3, type=number(int, least=0), metavar="N")
    steps_per_epoch: int | None = option("batches in an epoch (default: all)", type=number(int, least=1), metavar="N")
    batch_size: int = option(
        "examples in a batch, over all GPUs and workers", 32, type=number(int, least=1), metavar="N"
    )
    learning_rate: float | None = option(
        "where Adam's cosine decay starts (default: 1e-4, or 5e-4 for w4a4 and narrower)",
        type=number(float, above=0),
        metavar="X",
    )
    distill: bool = option("also learn from the float model's outputs", False, action="store_true")
    unfreeze: bool = option(
        "trains the layers that the file has frozen, except batch norms", False, action="store_true"
    )
    dtype_policy: str | None = option("mixed_float16 suits most GPUs, and is loss-scaled", choices=POLICIES)
    seed: int = option(
        "of the order, the augmentation and dropout", 0, type=number(int, least=0, below=2**31), metavar="N"
    )
    # The arguments of each `Rule`. Only a file can give them.
    rules: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def export_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in EXPORT_HELP}
        return options | {"batch_size": one_or_all(self.export_batch_size)}

    def as_json(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        return {"format_version": FORMAT_VERSION, "model": self.model, "data": self.data} | values


def settings_from(options: argparse.Namespace) -> RunSettings:
    """Flags win over the file."""
    values = read_settings(options.settings) if options.settings else {}
    flags = _with_whole_paths(given(RunSettings, options), Path())
    if flags.keys() & (scaling := {"preprocessing", "mean", "std"}):
        values = {key: value for key, value in values.items() if key not in scaling}
    values |= flags
    if missing := [name for name in ("model", "data") if name not in values]:
        raise argparse.ArgumentError(None, f"give {' and '.join(missing)}, here or in the file of --settings")
    settings = RunSettings(**values)
    if settings.metric != "loss" and (settings.max_drop or 0) >= 1:
        raise QATError(f"The {settings.metric} runs from 0 to 1. For {settings.max_drop:g}%, pass a hundredth of that.")
    return settings


def read_settings(path: Path) -> dict[str, Any]:
    path = path.expanduser()
    try:
        values = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        return _with_whole_paths(_checked(values), path.parent)
    except (OSError, ValueError) as error:
        raise QATError(f'Cannot read {path}: {error}. Settings are JSON, as in {{"epochs": 3}}.') from error
    except QATError as error:
        raise QATError(f"In {path}: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise QATError(f"The key {repeated[0]!r} comes twice. Keep one.")
    return dict(pairs)


def _checked(values: Any) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise QATError('Settings are one object, as in {"epochs": 3}.')
    if (version := values.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise QATError(
            f"The format_version is {version!r}, and this release reads {FORMAT_VERSION}. Upgrade qat-plugin."
        )
    fields = {field.name: field for field in dataclasses.fields(RunSettings)}
    require_known(values, fields)
    rules = values.pop("rules", None) or []
    if not (isinstance(rules, list) and all(isinstance(rule, dict) for rule in rules)):
        raise QATError('rules is a list, as in [{"pattern": "conv1*", "weight_bits": 8}].')
    for rule in rules:
        require_known(rule, (field.name for field in dataclasses.fields(Rule)))
        Rule(**{"pattern": None} | rule)
    return {key: from_json(fields[key], value) for key, value in values.items() if value is not None} | {"rules": rules}


def _with_whole_paths(values: dict[str, Any], start: Path) -> dict[str, Any]:
    """Make paths absolute, so that they work from any folder. A model or weights that are no file stay a name."""
    absolute = {}
    for key in values.keys() & PATH_KEYS:
        path = (start / Path(values[key]).expanduser()).resolve()
        if key.endswith("data") or path.is_file():
            absolute[key] = str(path)
    return values | absolute
