"""What the wrappers of tensorflow-model-optimization (tfmot) say about the layers inside them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from qat_plugin.errors import QATError

TFMOT_LAYERS = ("QuantizeAnnotate", "QuantizeLayer", "QuantizeWrapper", "QuantizeWrapperV2")
_QUANTIZERS = {"AllValuesQuantizer", "FixedQuantizer", "LastValueQuantizer", "MovingAverageQuantizer"}
_DEFAULT_CONFIGS = {
    f"Default{width}Bit{kind}"
    for width in "8N"
    for kind in (
        *(f"{layer}QuantizeConfig" for layer in ("", "Activation", "Conv", "ConvTranspose", "Output")),
        "QuantizeConfigRNN",
    )
}
# tfmot quantizes what goes into these and, but for gelu, not what comes out.
_QUANTIZED_BEFORE = ("gelu", "sigmoid", "softmax", "tanh")
INITIAL_LIMIT = 6.0


@dataclass
class TfmotQuantizer:
    bits: int
    narrow: bool = False
    per_axis: bool = False
    # A fixed quantizer has its limits in its config, and no variables.
    fixed: bool = False
    on_bias: bool = False
    low: Any = 0.0
    high: Any = 0.0

    @property
    def has_range(self) -> bool:
        """False while the limits are those that tfmot starts with: ±6, or zero."""
        initial = np.all(self.low == -INITIAL_LIMIT) and np.all(self.high == INITIAL_LIMIT) and not self.fixed
        return bool(not initial and np.isfinite(self.high - self.low).all() and np.any(self.high > self.low))

    @property
    def levels(self) -> int:
        return 2**self.bits - 1 if self.narrow else 2**self.bits

    def nudged(self) -> tuple[float, float]:
        """The ends of the range, which the op shifts until zero is one of its levels."""
        scale = float(np.max(self.high) - np.min(self.low)) / (self.levels - 1)
        zero_point = round(-float(np.min(self.low)) / scale)
        low = -scale * np.clip(zero_point, 0, self.levels - 1)
        return low + 0.0, low + scale * (self.levels - 1)


@dataclass
class Mark:
    """One wrapper. An annotation without a config has None for `weights`."""

    applied: bool
    weights: list[TfmotQuantizer] | None
    activation: TfmotQuantizer | None
    function: str | None = None
    output: TfmotQuantizer | None = None
    before_function: TfmotQuantizer | None = None

    @property
    def kernel(self) -> TfmotQuantizer | None:
        return next((quantizer for quantizer in self.weights or () if not quantizer.on_bias), None)

    def take_ranges(self, limits: Sequence[np.ndarray]) -> None:
        """`limits` are the wrapper's min and max variables. Only their order says what they belong to."""
        pairs = list(zip(limits[::2], limits[1::2], strict=True))
        for quantizer in self.weights or ():
            if not quantizer.fixed:
                quantizer.low, quantizer.high = pairs.pop(0)
        if self.activation is None:
            return
        found = [replace(self.activation, low=low, high=high) for low, high in pairs]
        if self.activation.fixed:
            found.append(self.activation)
        if found and self.function in _QUANTIZED_BEFORE:
            self.before_function = found.pop(0)
        self.output = found[-1] if found else None


def unwrap(entry: dict[str, Any]) -> tuple[dict[str, Any], Mark | None]:
    """The config of the plain layer inside a tfmot layer, and its mark. Other layers pass through."""
    config = entry["config"]
    if entry["class_name"] not in TFMOT_LAYERS:
        return _plain_activations(entry), None
    if entry["class_name"] == "QuantizeLayer":
        identity = {"class_name": "Identity", "config": {"name": config["name"]}}
        return identity, Mark(True, [], _stored_quantizer(config["quantizer"], config["name"]))
    inner = _plain_activations(config["layer"])
    weights, activation = _stored_config(config["quantize_config"], inner["config"]["name"])
    rounds_function = _class_of(config["layer"]["config"].get("activation")) == "QuantizeAwareActivation"
    function = inner["config"]["activation"] if rounds_function else None
    return inner, Mark(entry["class_name"] != "QuantizeAnnotate", weights, activation, function)


def live_config(wrapper: Any) -> dict[str, Any] | None:
    """Ask a live wrapper's QuantizeConfig for its quantizers, which works for a user's class too."""
    config, layer = wrapper.quantize_config, wrapper.layer
    if config is None:
        return None

    def fields(quantizer: Any, on_bias: bool = False) -> dict[str, Any] | None:
        known = [cls.__name__ for cls in type(quantizer).__mro__ if cls.__name__ in {*_QUANTIZERS, "NoQuantizer"}]
        entry = {"class_name": known[0] if known else type(quantizer).__name__, "config": vars(quantizer)}
        found = _stored_quantizer(entry, layer.name)
        return asdict(replace(found, on_bias=on_bias)) if found else None

    weights = [fields(q, len(weight.shape) < 2) for weight, q in config.get_weights_and_quantizers(layer)]
    others = [*config.get_output_quantizers(layer), *(q for _, q in config.get_activations_and_quantizers(layer))]
    return {"weights": list(filter(None, weights)), "activation": fields(others[0]) if others else None}


def _class_of(value: Any) -> str | None:
    return value.get("class_name") if isinstance(value, dict) else None


def _plain_activations(value: Any) -> Any:
    if _class_of(value) == "QuantizeAwareActivation":
        return _plain_activations(value["config"]["activation"])
    if _class_of(value) == "NoOpActivation":
        return "linear"
    # A model's layers are unwrapped one by one, as they are built.
    if isinstance(value, dict) and "layers" not in value:
        return {key: _plain_activations(item) for key, item in value.items()}
    return value


def _stored_quantizer(entry: dict[str, Any] | None, layer: str) -> TfmotQuantizer | None:
    if entry is None or entry["class_name"] == "NoQuantizer":
        return None
    if entry["class_name"] not in _QUANTIZERS:
        raise QATError(
            f"The layer {layer!r} uses the quantizer {entry['class_name']}, whose format is unknown. Derive it from "
            "one of tfmot's, or copy the weights into the float model and quantize that."
        )
    config = entry["config"]
    if entry["class_name"] == "FixedQuantizer":  # It ignores its num_bits.
        return TfmotQuantizer(8, config["narrow_range"], fixed=True, low=config["init_min"], high=config["init_max"])
    return TfmotQuantizer(config["num_bits"], config["narrow_range"], config["per_axis"])


def _stored_config(
    entry: dict[str, Any] | None, layer: str
) -> tuple[list[TfmotQuantizer] | None, TfmotQuantizer | None]:
    """The quantizers of the weights, and that of the activations."""
    if entry is None:
        return None, None
    if "class_name" not in entry:  # From `live_config`.
        activation = entry["activation"] and TfmotQuantizer(**entry["activation"])
        return [TfmotQuantizer(**fields) for fields in entry["weights"]], activation
    name, config = entry["class_name"], entry["config"]
    if name == "NoOpQuantizeConfig":
        return [], None
    if name == "OutputOnlyConfig":
        return [], _stored_config(config["quantize_config"], layer)[1]
    if name == "FixedQuantizeConfig":
        weights, activation = _stored_config(config["config"], layer)
        if activation is None:
            return weights, None
        return weights, _stored_quantizer({"class_name": "FixedQuantizer", "config": config}, layer)
    if name not in _DEFAULT_CONFIGS:
        raise QATError(
            f"The layer {layer!r} uses the QuantizeConfig {name}, whose bit widths are in your code and not in the "
            f'file. Open the file with tf_keras.models.load_model inside quantize_scope({{"{name}": {name}}}), '
            "and pass that model to qat_plugin.from_tfmot."
        )
    bits = config.get("num_bits_weight", 8)
    per_axis = name.endswith("ConvQuantizeConfig")
    weights = [TfmotQuantizer(bits, True, per_axis) for _ in np.ravel(config.get("weight_attrs", []))]
    rounds = config.get("activation_attrs") or config.get("quantize_output", True)
    return weights, TfmotQuantizer(config.get("num_bits_activation", 8)) if rounds else None
