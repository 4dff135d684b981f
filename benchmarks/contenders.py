"""The models that accuracy.py fine-tunes: float, ours with any method switched off or on, tfmot's and Brevitas's."""

import argparse
import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from filelock import FileLock
from image_batches import BATCH, Images

import qat_plugin as qat
from qat_plugin.calibration.ranges import set_ranges
from qat_plugin.files.tfmot.original import import_tfmot
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import layers_of
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics import adaptive_rounding, kernel_training
from qat_plugin.numerics.channels import as_columns
from qat_plugin.numerics.kernel_scales import covering_scales
from qat_plugin.planning.settings import Settings

POLICIES = ("mixed_float16", "mixed_bfloat16")
SGD_MOMENTUM = 0.9
# Contenders that differ only in these share one calibration.
_TRAINING_OPTIONS = {
    "rate": "rate=R sets its first learning rate",
    "sgd": f"SGD with a momentum of {SGD_MOMENTUM}, not Adam",
    **dict.fromkeys(POLICIES, "train under this policy"),
    "constant": "the learning rate does not decay",
    "distill": "distil from the float model; distill=W,T sets the weight and the temperature",
    "unlabelled": "distil with no labels",
    "fixed-steps": "scales are not learned",
    "freeze-bn": "batch norm's statistics freeze after 80% of the run",
    "undamped": "weights that oscillate between two levels are not damped",
    "plain-rate": "a low rate is not raised for kernels",
    "no-schedule": "no QuantizationSchedule",
    "reestimate": "reestimate_batch_norm at the end",
}
OPTIONS = {
    "tfmot": "tfmot at the scheme's widths, with its first and last layers at 8 bits as ours are",
    "brevitas": "Brevitas, with our widths at our places; needs `pip install torch brevitas==0.13.4`",
    "linear-scales": "Brevitas learns its scales themselves, not their logarithms",
    "nearest": "no adaptive rounding",
    "apart": "no kernel's integer values make up for the rounding before it",
    "first-steps": "adaptive rounding does not search for scales",
    "narrow-range": "narrow range at 2 and 3 bits too",
    "narrow-ends": "first and last layers at the scheme's widths",
    "narrow-skips": "residual skips at the scheme's width",
    "max-start": "scales start at the largest value, not at the least squared error",
    "signed": "no unsigned formats",
    **_TRAINING_OPTIONS,
}
# The methods that have no switch, with the attribute and the value that undoes each.
_CONSTANTS = {
    "first-steps": (adaptive_rounding, "_SCALE_FACTORS", (1.0,)),
    "undamped": (kernel_training, "_MOST_DAMPING", 1e-9),
    "plain-rate": (kernel_training, "_MOST_RAISED", 1.0),
}
_DEFAULTS = {name: getattr(module, constant) for name, (module, constant, _) in _CONSTANTS.items()}
# Brevitas rounds each tensor of each batch twenty times to find its one scale.
_BREVITAS_BATCHES = 4


@dataclasses.dataclass(frozen=True)
class Contender:
    scheme: str
    options: dict[str, list[float]]
    text: str

    @classmethod
    def parse(cls, text: str) -> "Contender":
        scheme, *parts = text.split(":")
        pairs = [part.partition("=")[::2] for part in parts]
        if unknown := [name for name, _ in pairs if name not in OPTIONS]:
            raise argparse.ArgumentTypeError(f"unknown option {unknown[0]!r}; choose from {', '.join(OPTIONS)}")
        options = {name: [float(v) for v in values.split(",") if v] for name, values in pairs}
        if "rate" in options and len(options["rate"]) != 1:
            raise argparse.ArgumentTypeError(f"the rate of {text!r} needs one value, as in rate=1e-3")
        return cls(scheme, options, text)

    def before_training(self) -> str:
        """Its text without the options that only bear on training."""
        parts = self.text.split(":")
        return "+".join(part for part in parts if part.partition("=")[0] not in _TRAINING_OPTIONS)

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Training:
    steps: int
    rate: float
    sgd: bool
    constant: bool
    logits: bool
    xla: bool

    def schedule(self, library: Any) -> Any:
        return library.optimizers.schedules.CosineDecay(self.rate, self.steps, alpha=1.0 if self.constant else 0.0)


@dataclasses.dataclass(frozen=True)
class Job:
    model: Any
    # Gives the model to score once training is over.
    finish: Callable[[], Any]
    library: Any = keras
    callbacks: list[Any] = dataclasses.field(default_factory=list)
    labels: bool = True
    ours: bool = False

    def fit(self, batches: Any, training: Training) -> None:
        optimizers, schedule = self.library.optimizers, training.schedule(self.library)
        optimizer = optimizers.SGD(schedule, SGD_MOMENTUM) if training.sgd else optimizers.Adam(schedule)
        loss = self.library.losses.SparseCategoricalCrossentropy(from_logits=training.logits)
        self.model.compile(optimizer, loss if self.labels else None, jit_compile=training.xla)
        batches = batches if self.labels else ((x,) for x, _ in batches)
        self.model.fit(batches, steps_per_epoch=training.steps, callbacks=self.callbacks, shuffle=False, verbose=2)


class BrevitasJob(Job):
    def fit(self, batches: Any, training: Training) -> None:
        schedule = training.schedule(keras)
        rates = [float(schedule(step)) for step in range(training.steps)]
        self.model.fit(batches, rates, SGD_MOMENTUM if training.sgd else None)


def prepare(contender: Contender, arguments: argparse.Namespace, calibration: list[Images]) -> Job:
    if "tfmot" in contender.options:
        return _tfmot(_scheme(contender), arguments)
    model = qat.load_model(arguments.model, compile=False)
    for norm in layers_of(model, keras.layers.BatchNormalization):
        norm.momentum = arguments.momentum or norm.momentum
    if contender.scheme == "float":
        return Job(model, lambda: model)
    build = _brevitas if "brevitas" in contender.options else _ours
    weights = arguments.calibrated / f"{contender.before_training()}.weights.h5"
    return build(model, contender, np.concatenate([images for images, _ in calibration]), weights)


def _scheme(contender: Contender) -> qat.Scheme:
    options = contender.options
    narrowed = {"narrow-ends": "first_last_bits", "narrow-skips": "residual_bits"}
    scheme = Settings(contender.scheme, ()).scheme
    scheme = dataclasses.replace(scheme, **{field: None for name, field in narrowed.items() if name in options})
    scheme = dataclasses.replace(scheme, adaptive_rounding=False) if "nearest" in options else scheme
    return qat.Scheme(**dataclasses.asdict(scheme)) if "narrow-range" in options else scheme


def _calibrate_once(model: Any, calibrate: Callable[[], Any], weights: Path) -> None:
    with FileLock(weights.with_suffix(".lock")):
        if not weights.exists():
            calibrate()
            model.save_weights(weights)
    # Also the first time, so that a result does not depend on the runs before it.
    model.load_weights(weights)


def _brevitas(model: keras.Model, contender: Contender, calibration: np.ndarray, weights: Path) -> Job:
    from brevitas_peer import Network

    network = Network(qat.quantize(model, _scheme(contender)), log_scales="linear-scales" not in contender.options)
    batches = np.split(calibration[: _BREVITAS_BATCHES * BATCH], _BREVITAS_BATCHES)
    network.check_against(model, batches[0])
    _calibrate_once(network, lambda: network.calibrate(batches), weights)
    return BrevitasJob(network, lambda: network)


def _tfmot(scheme: qat.Scheme, arguments: argparse.Namespace) -> Job:
    quantization = import_tfmot().quantization.keras
    import tf_keras

    model = quantization.quantize_annotate_model(tf_keras.models.load_model(arguments.keras2, compile=False))
    widths = {"num_bits_weight": scheme.weight_bits, "num_bits_activation": scheme.activation_bits}
    model = quantization.quantize_apply(
        model, quantization.experimental.default_n_bit.DefaultNBitQuantizeScheme(**widths)
    )
    _widen_the_ends(model)
    return Job(model, lambda: model, tf_keras)


def _widen_the_ends(model: Any) -> None:
    """The first and last kernels, and all activations before the first and after the last but one.

    A config of one's own would switch off tfmot's fusion of that layer, so this changes the built quantizers.
    """

    def widened(quantizer: Any) -> Any:
        quantizer = copy.copy(quantizer)
        quantizer.num_bits = 8
        return quantizer

    kernels = [index for index, layer in enumerate(model.layers) if getattr(layer, "_weight_vars", None)]
    for layer in model.layers[kernels[0]], model.layers[kernels[-1]]:
        layer._weight_vars = [(kernel, widened(quantizer), ranges) for kernel, quantizer, ranges in layer._weight_vars]
    for layer in model.layers[: kernels[0]] + model.layers[kernels[-2] :]:
        for owner in layer, *getattr(layer, "_quantize_activations", ()):
            if getattr(owner, "quantizer", None):
                owner.quantizer = widened(owner.quantizer)
        if getattr(layer, "_output_quantizers", None):
            layer._output_quantizers = list(map(widened, layer._output_quantizers))


def _ours(model: keras.Model, contender: Contender, calibration: np.ndarray, weights: Path) -> Job:
    options = contender.options
    for name, (module, constant, value) in _CONSTANTS.items():
        setattr(module, constant, value if name in options else _DEFAULTS[name])
    policy = next((name for name in POLICIES if name in options), None)
    qmodel = qat.quantize(model, _scheme(contender), dtype_policy=policy)
    for quantizer in layers_of(qmodel, ActivationQuantizer) if "signed" in options else ():
        quantizer.qtype = dataclasses.replace(quantizer.qtype, unsigned=False)
    for layer in layers_of(qmodel, QuantizedLayer) if "max-start" in options else ():
        if layer.learned:
            layer.base_scale.assign(covering_scales(as_columns(layer.kernel, layer.channel_axes), layer.qtype, True))
    method, propagate = "max" if "max-start" in options else "mse", "apart" not in options
    _calibrate_once(qmodel, lambda: set_ranges(qmodel, calibration, method, propagate_error=propagate), weights)

    phases = {"fixed-steps": ("freeze_ranges", 0), "freeze-bn": ("freeze_batch_norm", 0.8)}
    schedule = qat.callbacks.QuantizationSchedule(**dict(phases[name] for name in phases.keys() & options))
    callbacks = [] if "no-schedule" in options else [schedule]
    if policy == "mixed_float16":
        callbacks.append(qat.callbacks.LossScaleMonitor())
    if options.keys() & {"distill", "unlabelled"}:
        given = dict(zip(("weight", "temperature"), options.get("distill", ()), strict=False))
        callbacks.append(qat.callbacks.Distillation(model, **given))

    def finish() -> keras.Model:
        if "reestimate" in options:
            qat.reestimate_batch_norm(qmodel, calibration)
        return qat.freeze(qmodel)

    return Job(qmodel, finish, callbacks=callbacks, labels="unlabelled" not in options, ours=True)
