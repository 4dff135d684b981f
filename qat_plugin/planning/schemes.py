"""How to quantize: a scheme for the whole model, and rules for parts of it. Importing this loads no Keras."""

import dataclasses
import enum
import glob
from dataclasses import KW_ONLY, dataclass
from types import EllipsisType
from typing import Any

from qat_plugin.errors import QATError
from qat_plugin.numerics.qtype import BYTE_BITS, NVFP4, WORD_BITS


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """Settings for every layer that no rule matches. `activation_bits=None` quantizes weights only.

    Unless a rule sets their width, the first and last layers get at least `first_last_bits` for weights and inputs,
    and the inputs of residual adds at least `residual_bits`. With `adaptive_rounding`, calibration chooses the integer
    values of kernels below 8 bits. With `block_size`, matrices of at most 4 bits get one scale per that many weights.
    """

    weight_bits: int = 8
    activation_bits: int | None = 8
    narrow_range: bool = True
    per_channel: bool = True
    quantize_output: bool = False
    first_last_bits: int | None = None
    residual_bits: int | None = None
    adaptive_rounding: bool = False
    block_size: int | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _check(field.name, getattr(self, field.name))


@dataclass(frozen=True, kw_only=True)
class FloatScheme(Scheme):
    """A scheme in which 8 bits mean FP8, and 4 bits mean NVFP4."""


@dataclass(frozen=True, kw_only=True)
class FewBitScheme(Scheme):
    """A scheme in which kernels of 2 or 3 bits use the full range, unless a rule sets `narrow_range`."""


@dataclass(frozen=True, kw_only=True)
class DefaultScheme(Scheme):
    """That of a caller who names none: `w8a8`, but with 7 bits for a kernel whose sums a CPU could overflow."""


@dataclass(frozen=True)
class Rule:
    """Settings for the layers that `pattern`, a glob on the layer's path or a layer class, matches.

    The first rule that matches a layer, or a model or block around it, wins. What it leaves out comes from
    the scheme. `activation_bits` is the width of the layer's inputs.
    """

    pattern: str | type
    _: KW_ONLY
    weight_bits: int | EllipsisType = ...
    activation_bits: int | EllipsisType | None = ...
    narrow_range: bool | EllipsisType = ...
    per_channel: bool | EllipsisType = ...
    quantize_output: bool | EllipsisType = ...
    block_size: int | EllipsisType | None = ...
    skip: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.pattern, str) or (isinstance(self.pattern, type) and _is_a_layer(self.pattern))):
            raise QATError(f"A rule's pattern is a glob such as 'block_1*' or a layer class, not {self.pattern!r}.")
        _check("skip", self.skip)
        for name, value in overrides(self).items():
            _check(name, value)
            if self.skip:
                raise QATError(f"skip=True leaves a layer in float, so {name} has no meaning. Drop one of them.")

    def __repr__(self) -> str:
        pattern = repr(self.pattern) if isinstance(self.pattern, str) else self.pattern.__name__
        settings = {"skip": True} if self.skip else overrides(self)
        keywords = [f"{name}={value}" for name, value in settings.items()]
        return f"Rule({', '.join([pattern, *keywords])})"


def _is_a_layer(cls: type) -> bool:
    import keras

    return issubclass(cls, keras.Layer)


class NormScale(enum.Enum):
    """Where a batch norm's scale goes when the kernel before it is quantized per tensor."""

    # The norm stays an op of its own.
    APART = "apart"
    # The kernel is multiplied by it before rounding, in training too.
    IN_KERNEL = "in the kernel"
    # Export folds it into per-channel scales, if the runtime rounds each result. tfmot and formats 1 and 2 did so.
    IN_SCALES = "in the steps"


@dataclass(frozen=True, repr=False, kw_only=True)
class TrainedRule(Rule):
    """A rule that repeats the settings that a layer was trained with, so that it keeps its integer values."""

    norm_scale: NormScale


def _check(name: str, value: Any) -> None:
    if name == "block_size":
        if value is not None and (type(value) is not int or value < 1):
            raise QATError(f"block_size must be a number of weights, such as 64, or None, but is {value!r}.")
        return
    if not name.endswith("_bits"):
        if not isinstance(value, bool):
            raise QATError(f"{name} must be True or False, but is {value!r}.")
        return
    most = WORD_BITS if name in ("activation_bits", "residual_bits") else BYTE_BITS
    if value is None and name != "weight_bits":
        return
    if type(value) is not int or not 2 <= value <= most:
        raise QATError(
            f"{name} must be a whole number from 2 to {most}, but is {value!r}. "
            "To keep a layer in float, use Rule(name, skip=True)."
        )


POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")
_FOUR = Scheme(weight_bits=4, first_last_bits=8, adaptive_rounding=True)
_FEWER = FewBitScheme(weight_bits=2, first_last_bits=8, adaptive_rounding=True)
SCHEMES = {
    "w8a8": Scheme(),
    "w8a16": Scheme(activation_bits=WORD_BITS),
    "w7a8": Scheme(weight_bits=7, adaptive_rounding=True),
    "w4a8": _FOUR,
    "w4a4": dataclasses.replace(_FOUR, activation_bits=4, residual_bits=8),
    "w3a3": dataclasses.replace(_FEWER, weight_bits=3, activation_bits=3, residual_bits=8),
    "w2a8": _FEWER,
    "w2a2": dataclasses.replace(_FEWER, activation_bits=2, residual_bits=8),
    "w8": Scheme(activation_bits=None),
    "w4": dataclasses.replace(_FOUR, activation_bits=None),
    "w4-block": dataclasses.replace(_FOUR, activation_bits=None, narrow_range=False, block_size=64),
    "fp8": FloatScheme(),
    "nvfp4": FloatScheme(
        weight_bits=4, activation_bits=4, first_last_bits=8, adaptive_rounding=True, block_size=NVFP4.dynamic_block
    ),
}


def overrides(rule: Rule) -> dict[str, Any]:
    values = {field.name: getattr(rule, field.name, ...) for field in dataclasses.fields(Scheme)}
    return {name: value for name, value in values.items() if value is not ...}


def exactly(name: str) -> str:
    """The pattern that matches this name alone."""
    return glob.escape(name)
