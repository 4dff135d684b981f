"""The models that accuracy.py fine-tunes: float, ours with any method switched off or on, and tfmot's."""

import argparse
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import keras
from oscillation import Dampening, Freezing

import qat_plugin as qat
from qat_plugin.calibration.ranges import set_ranges
from qat_plugin.files.tfmot.original import import_tfmot
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import layers_of
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics import adaptive_rounding
from qat_plugin.numerics.channels import as_columns
from qat_plugin.numerics.kernel_scales import covering_scales
from qat_plugin.planning.settings import Settings

POLICIES = ("mixed_float16", "mixed_bfloat16")
OPTIONS = {
    "tfmot": "tfmot at the scheme's widths, with its first and last layers at 8 bits as ours are",
    **dict.fromkeys(POLICIES, "train under this policy"),
    "distill": "distil from the float model; distill=W,T sets the weight and the temperature",
    "unlabelled": "distil with no labels",
    "nearest": "no adaptive rounding",
    "apart": "no kernel's integer values make up for the rounding before it",
    "first-steps": "adaptive rounding does not search for scales",
    "narrow-range": "narrow range at 2 and 3 bits too",
    "moving-steps": "scales are learned after adaptive rounding too",
    "narrow-ends": "first and last layers at the scheme's widths",
    "narrow-skips": "residual skips at the scheme's width",
    "fixed-steps": "scales are not learned",
    "max-start": "scales start at the largest value, not at the least squared error",
    "signed": "no unsigned formats",
    "freeze-bn": "batch norm's statistics freeze after 80% of the run",
    "no-schedule": "no QuantizationSchedule",
    "reestimate": "reestimate_batch_norm at the end",
    "dampen": "oscillation dampening; dampen=L sets its last weight",
    "freeze-codes": "iterative freezing of oscillating weights",
}
# The methods that have no switch, with the attribute and the value that undoes each.
_CONSTANTS = {
    "first-steps": (adaptive_rounding, "_SCALE_FACTORS", (1.0,)),
    "moving-steps": (QuantizedLayer, "_has_chosen_qvalues", lambda layer: False),
}
_DEFAULTS = {name: getattr(module, constant) for name, (module, constant, _) in _CONSTANTS.items()}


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
        return cls(scheme, {name: [float(v) for v in values.split(",") if v] for name, values in pairs}, text)

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Job:
    model: Any
    # Gives the model to score once training is over.
    finish: Callable[[], Any]
    library: Any = keras
    callbacks: list[Any] = dataclasses.field(default_factory=list)
    labels: bool = True
    ours: bool = False


def prepare(contender: Contender, arguments: argparse.Namespace, calibration: Any) -> Job:
    if "tfmot" in contender.options:
        return _tfmot(Settings(contender.scheme, ()).scheme, arguments)
    model = qat.load_model(arguments.model, compile=False)
    for norm in layers_of(model, keras.layers.BatchNormalization):
        norm.momentum = arguments.momentum or norm.momentum
    return Job(model, lambda: model) if contender.scheme == "float" else _ours(model, contender, calibration)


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


def _ours(model: keras.Model, contender: Contender, calibration: Any) -> Job:
    options = contender.options
    narrowed = {"narrow-ends": "first_last_bits", "narrow-skips": "residual_bits"}
    scheme = Settings(contender.scheme, ()).scheme
    scheme = dataclasses.replace(scheme, **{field: None for name, field in narrowed.items() if name in options})
    scheme = dataclasses.replace(scheme, adaptive_rounding=False) if "nearest" in options else scheme
    scheme = qat.Scheme(**dataclasses.asdict(scheme)) if "narrow-range" in options else scheme
    for name, (module, constant, value) in _CONSTANTS.items():
        setattr(module, constant, value if name in options else _DEFAULTS[name])
    policy = next((name for name in POLICIES if name in options), None)
    qmodel = qat.quantize(model, scheme, dtype_policy=policy)
    for quantizer in layers_of(qmodel, ActivationQuantizer) if "signed" in options else ():
        quantizer.qtype = dataclasses.replace(quantizer.qtype, unsigned=False)
    for layer in layers_of(qmodel, QuantizedLayer) if "max-start" in options else ():
        if layer.learned:
            layer.base_scale.assign(covering_scales(as_columns(layer.kernel, layer.channel_axes), layer.qtype, True))
    set_ranges(qmodel, calibration, "max" if "max-start" in options else "mse", propagate_error="apart" not in options)

    phases = {"fixed-steps": ("freeze_ranges", 0), "freeze-bn": ("freeze_batch_norm", 0.8)}
    schedule = qat.callbacks.QuantizationSchedule(**dict(phases[name] for name in phases.keys() & options))
    callbacks = [] if "no-schedule" in options else [schedule]
    if options.keys() & {"distill", "unlabelled"}:
        given = dict(zip(("weight", "temperature"), options.get("distill", ()), strict=False))
        callbacks.append(qat.callbacks.Distillation(model, **given))

    remedies = {"dampen": Dampening, "freeze-codes": Freezing}
    callbacks[:0] = [remedy(*options[name]) for name, remedy in remedies.items() if name in options]

    def finish() -> keras.Model:
        if "reestimate" in options:
            qat.reestimate_batch_norm(qmodel, calibration.repeat(2))
        return qat.freeze(qmodel)

    return Job(qmodel, finish, callbacks=callbacks, labels="unlabelled" not in options, ours=True)
