"""How to quantize: a scheme for the whole model, and rules for parts of it.

The first rule that matches a call, or a model or block around it, changes the scheme for that call. The result is the
call's `Choice`, which is all that the planner sees of names and classes.
"""

import dataclasses
import difflib
import enum
import fnmatch
import glob
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from types import EllipsisType
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.frontend.graph import Node
from qat_plugin.frontend.importing import Imported
from qat_plugin.ir.ops import Weighted
from qat_plugin.ir.program import Instruction
from qat_plugin.numerics.grid import BYTE_BITS, NVFP4, WORD_BITS


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """Settings for every layer that no rule matches. `activation_bits=None` quantizes weights only.

    Unless a rule sets their width, the first and last layers get at least `first_last_bits` for weights and inputs,
    and the inputs of residual adds at least `residual_bits`. With `adaptive_rounding`, calibration chooses the codes
    of kernels below 8 bits. With `block_size`, matrices of at most 4 bits get a scale for so many weights.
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
    """Here 8 bits are FP8, and 4 bits are NVFP4."""


@dataclass(frozen=True, kw_only=True)
class FewBitScheme(Scheme):
    """Here kernels of 2 or 3 bits have the full range, unless a rule says otherwise."""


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
        is_class = isinstance(self.pattern, type) and issubclass(self.pattern, keras.Layer)
        if not (is_class or isinstance(self.pattern, str)):
            raise QATError(f"A rule's pattern is a glob such as 'block_1*' or a layer class, not {self.pattern!r}.")
        _check("skip", self.skip)
        for name, value in overrides(self).items():
            _check(name, value)
            if self.skip:
                raise QATError(f"skip=True leaves a layer in float, so {name} has no meaning. Drop one of them.")

    def __repr__(self) -> str:
        pattern = repr(self.pattern) if isinstance(self.pattern, str) else self.pattern.__name__
        settings = {"skip": True} if self.skip else overrides(self)
        return f"Rule({', '.join([pattern, *(f'{name}={value}' for name, value in settings.items())])})"


class NormScale(enum.Enum):
    """Where a batch norm's scale goes when the kernel before it has one step in all."""

    # It stays an op of its own.
    APART = "apart"
    # Into the kernel before that is rounded, in training too.
    IN_KERNEL = "in the kernel"
    # For a runtime that rounds each result, into a step per channel at export. So did tfmot, and formats 1 and 2.
    IN_STEPS = "in the steps"


@dataclass(frozen=True, repr=False, kw_only=True)
class TrainedRule(Rule):
    """Restates how a layer was trained, so that it keeps its codes."""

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
    if not (value is None and name != "weight_bits") and (type(value) is not int or not 2 <= value <= most):
        raise QATError(
            f"{name} must be a whole number from 2 to {most}, but is {value!r}. "
            "To keep a layer in float, use Rule(name, skip=True)."
        )


_OF_KERNELS = {"weight_bits", "narrow_range", "per_channel", "block_size"}
_FOUR = Scheme(weight_bits=4, first_last_bits=8, adaptive_rounding=True)
_FEWER = FewBitScheme(weight_bits=2, first_last_bits=8, adaptive_rounding=True)
SCHEMES = {
    "w8a8": Scheme(),
    "w8a16": Scheme(activation_bits=WORD_BITS),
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


def matches(rule: Rule, node: Node) -> bool:
    if isinstance(rule.pattern, type):
        return any(isinstance(call.op, rule.pattern) for call in (node, *node.parents))
    # A layer's name cannot hold "/", so paths are joined with dots. A pattern may use either.
    pattern = rule.pattern.replace("/", ".")
    return any(call.name == pattern or fnmatch.fnmatchcase(call.name, pattern) for call in (node, *node.parents))


@dataclass(frozen=True)
class Choice:
    """The scheme of one call, and the rule that it comes from."""

    scheme: Scheme
    rule: Rule | None

    def sets(self, setting: str) -> bool:
        """Whether a rule gives it, and not the model's scheme."""
        return self.rule is not None and setting in overrides(self.rule)


class Settings:
    """A scheme together with its rules."""

    def __init__(self, scheme: str | Scheme, rules: Sequence[Rule] | Rule) -> None:
        if isinstance(scheme, str) and scheme.lower() in SCHEMES:
            scheme = SCHEMES[scheme.lower()]
        if not isinstance(scheme, Scheme):
            raise QATError(f"Unknown scheme {scheme!r}. Choose from {', '.join(SCHEMES)}, or pass a Scheme.")
        self.scheme = scheme
        self.rules = list(rules) if isinstance(rules, Sequence) and not isinstance(rules, str) else [rules]
        for rule in self.rules:
            if not isinstance(rule, Rule):
                raise QATError(f"rules must hold Rule objects, such as Rule('conv1', skip=True), not {rule!r}.")

    def rule_for(self, node: Node) -> Rule | None:
        return next((rule for rule in self.rules if matches(rule, node)), None)

    def scheme_for(self, node: Node) -> Scheme | None:
        """None if the node is to stay in float."""
        rule = self.rule_for(node)
        if rule is None:
            return self.scheme
        return None if rule.skip else dataclasses.replace(self.scheme, **overrides(rule))

    def choices(self, imported: Imported) -> dict[Instruction, Choice]:
        """For the instructions that no rule skips. Raises if a rule would do nothing."""
        self._check_all_match(list(imported.instruction))
        kernels = [node for node, instruction in imported.instruction.items() if isinstance(instruction.op, Weighted)]
        for rule in self.rules:
            is_for_kernels = _OF_KERNELS.issuperset(overrides(rule) or {"skip"})
            if is_for_kernels and not any(matches(rule, node) for node in kernels):
                raise QATError(f"{rule!r} sets how kernels are quantized, but matches no layer that has one.")
        return {
            instruction: Choice(scheme, self.rule_for(node))
            for node, instruction in imported.instruction.items()
            if (scheme := self.scheme_for(node))
        }

    def _check_all_match(self, nodes: Sequence[Node]) -> None:
        for rule in self.rules:
            if any(matches(rule, node) for node in nodes):
                continue
            calls = [call for node in nodes for call in (*node.parents, node)]
            if isinstance(rule.pattern, str):
                wanted, names = rule.pattern, {call.name for call in calls}
            else:
                wanted, names = rule.pattern.__name__, {type(call.op).__name__ for call in calls}
            near = difflib.get_close_matches(wanted, sorted(names), n=5, cutoff=0)
            raise QATError(f"{rule!r} matches no layer. The nearest names are {', '.join(map(repr, near))}.")
