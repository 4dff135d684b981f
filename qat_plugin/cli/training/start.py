"""The model that a run starts from, and the settings that follow from it."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import keras

from qat_plugin.cli.exports import target_for
from qat_plugin.cli.model_file import open_model
from qat_plugin.cli.training import applications
from qat_plugin.cli.training.settings import RunSettings
from qat_plugin.errors import QATError
from qat_plugin.exporting.devices.table import DEVICES
from qat_plugin.exporting.formats import FORMATS
from qat_plugin.exporting.rehearsal import target_for_device
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import is_quantized, layers_of, require_trainable, target_of_files
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.qtype import BYTE_BITS, QType
from qat_plugin.planning.schemes import SCHEMES, Scheme
from qat_plugin.planning.targets import TARGETS

_OWN_FORMATS = {"tensorrt": ["onnx", "tensorrt"], "litert": ["litert"], "onnxruntime": ["onnx"]}


def is_file(settings: RunSettings) -> bool:
    """A path that does not exist counts too, so that the error is about a missing file and not an unknown name."""
    return not settings.model.isidentifier() or Path(settings.model).exists()


def open_start(settings: RunSettings, allow_code: bool) -> keras.Model | None:
    """None for a keras.applications name, as a resumed run need not fetch its weights again."""
    if not is_file(settings):
        return None
    if settings.weights or settings.new_head:
        raise QATError(
            "--weights and --new-head are for a keras.applications name. To give a model file other classes, "
            "start from recipes/transfer_learning.py."
        )
    return open_model(Path(settings.model), allow_code)


def build_start(settings: RunSettings) -> keras.Model:
    assert settings.weights
    application = applications.application_named(settings.model)
    return applications.build(application, settings.weights, settings.height_and_width(), headless=settings.new_head)


def fingerprint(settings: RunSettings) -> str:
    """Names as they are, and files by their content."""
    parts = [part for part in (settings.model, settings.weights) if part]
    return " ".join(_digest(Path(part)) if Path(part).is_file() else part.lower() for part in parts)


def _digest(file: Path) -> str:
    return f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"


def default_rate(scheme: Scheme) -> float:
    """Where calibration leaves little to win back, a higher rate only pulls the model away from the float one."""
    inputs = QType(scheme.activation_bits or BYTE_BITS)
    return 5e-4 if inputs.has_few_bits or QType(scheme.weight_bits).needs_every_qvalue else 1e-4


def _narrowest(qmodel: keras.Model) -> Scheme:
    weights, inputs = ([x.qtype.bits for x in layers_of(qmodel, kind)] for kind in (KernelWrapper, Quantizer))
    return Scheme(weight_bits=min(weights, default=BYTE_BITS), activation_bits=min(inputs, default=None))


def completed(settings: RunSettings, model: keras.Model | None) -> RunSettings:
    """With each default filled in, so that the saved settings mean the same to a later release."""
    defaults: dict[str, Any] = {
        "resize": "stretch",
        "scheme": "w8a8",
        "target": target_for(settings.formats or [], settings.device),
    }
    rate = default_rate(SCHEMES[settings.scheme or "w8a8"])
    if model is None:
        defaults |= {"weights": "imagenet", "resize": "crop"}
        own = applications.own_preprocessing(applications.application_named(settings.model))
        defaults["preprocessing"] = None if settings.states_scaling else own
    elif is_quantized(model):
        require_trainable(model, "train")
        given = [name for name in ("scheme", "rules", "dtype_policy", "distill") if getattr(settings, name)]
        if settings.max_drop is not None:
            given.append("max_drop")
        if given:
            raise QATError(f"{settings.model} is already quantized, so leave out {given[0]}, or give the float model.")
        defaults |= {"scheme": None, "target": target_of_files(model).name}
        rate = default_rate(_narrowest(model))
    target = settings.target or defaults["target"]
    if settings.device:
        # A quantized model moves to the device's target unless its own suits it.
        suits = any(target in FORMATS[name].targets for name in DEVICES[settings.device].formats)
        defaults["target"] = target = target_for_device(settings.device, target if suits else settings.target)
    if TARGETS[target].may_overflow:
        # Its default has no name.
        defaults["scheme"] = None
    defaults |= {"formats": _OWN_FORMATS[target], "learning_rate": rate}
    settings = dataclasses.replace(settings, **{k: v for k, v in defaults.items() if getattr(settings, k) is None})
    for name in settings.formats or []:
        if target not in FORMATS[name].targets:
            raise QATError(f"The format {name} cannot hold a model for {target}. Pass --target {target_for([name])}.")
    wanted = DEVICES[settings.device].formats if settings.device else ()
    if wanted and set(wanted).isdisjoint(settings.formats or []):
        raise QATError(
            f"The device {settings.device} takes the format {' or '.join(wanted)}. Pass --formats {wanted[0]}."
        )
    return settings
