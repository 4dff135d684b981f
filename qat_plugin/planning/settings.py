"""Apply a scheme and its rules to a model's calls.

The first rule that matches a call, or a model or block around it, changes the scheme for that call. The result is the
call's `Choice`, which is all that the planner sees of names and classes.
"""

import dataclasses
import difflib
import fnmatch
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qat_plugin.errors import QATError
from qat_plugin.ir.ops import Weighted
from qat_plugin.ir.program import Instruction
from qat_plugin.planning.schemes import SCHEMES, DefaultScheme, Rule, Scheme, overrides
from qat_plugin.tracing.graph import Node
from qat_plugin.tracing.importing import Imported

_OF_KERNELS = {"weight_bits", "narrow_range", "per_channel", "block_size"}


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

    def __init__(self, scheme: str | Scheme | None, rules: Sequence[Rule] | Rule) -> None:
        if scheme is None:
            scheme = DefaultScheme()
        if isinstance(scheme, str) and scheme.lower() in SCHEMES:
            scheme = SCHEMES[scheme.lower()]
        if not isinstance(scheme, Scheme):
            raise QATError(f"Unknown scheme {scheme!r}. Choose from {', '.join(SCHEMES)}, or pass a Scheme.")
        self.scheme = scheme
        self.rules = list(rules) if isinstance(rules, Sequence) and not isinstance(rules, str) else [rules]
        for rule in self.rules:
            if not isinstance(rule, Rule):
                raise QATError(f"rules must hold Rule objects, such as Rule('conv1', skip=True), not {rule!r}.")

    @property
    def is_w8a8(self) -> bool:
        """Whether the scheme is that one, by name or by default."""
        return self.scheme in (Scheme(), DefaultScheme())

    def described(self) -> dict[str, Any]:
        """As JSON that stays the same when a later release adds a setting, or changes what a named scheme means."""
        named = Scheme() if self.is_w8a8 else self.scheme
        name = next((name for name, scheme in SCHEMES.items() if scheme == named), None)
        own = {key: value for key, value in vars(self.scheme).items() if value != getattr(Scheme(), key)}
        rules = [[getattr(x.pattern, "__name__", str(x.pattern)), x.skip, overrides(x)] for x in self.rules]
        return json.loads(json.dumps({"scheme": name or own, "rules": rules}, default=str))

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
        choices = {}
        for node, instruction in imported.instruction.items():
            if scheme := self.scheme_for(node):
                choices[instruction] = Choice(scheme, self.rule_for(node))
        return choices

    def _check_all_match(self, nodes: Sequence[Node]) -> None:
        for rule in self.rules:
            if any(matches(rule, node) for node in nodes):
                continue
            calls = [call for node in nodes for call in (*node.parents, node)]
            if isinstance(rule.pattern, str):
                wanted = rule.pattern
                names = {call.name for call in calls}
            else:
                wanted = rule.pattern.__name__
                names = {type(call.op).__name__ for call in calls}
            near = difflib.get_close_matches(wanted, sorted(names), n=5, cutoff=0)
            raise QATError(f"{rule!r} matches no layer. The nearest names are {', '.join(map(repr, near))}.")
