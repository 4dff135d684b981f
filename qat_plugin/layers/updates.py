"""Move the statistics of many layers as one vector, when the model's call ends.

A range or a batch norm's statistics are a few numbers, and the rule that moves them has dozens of ops. Run for each
layer, those would be most of the kernels of a training step, and most of the graph that its first step waits for.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from qat_plugin.numerics.compiling import computed_once, ops_are_fused
from qat_plugin.tracing.keras_private import stateless_scope
from qat_plugin.tracing.state import read

# Gives the variables' new values from their old ones, what was measured, and the settings. It works on vectors, and
# no element depends on another.
Rule = Callable[..., Sequence[Any]]


class _Update(NamedTuple):
    variables: Sequence[keras.Variable]
    measured: Any


class _Pending:
    """The updates that wait for the end of a call."""

    def __init__(self) -> None:
        self.place = _place()
        self._groups: dict[Hashable, tuple[Rule, tuple[Any, ...], Any, list[_Update]]] = {}
        self._variables: set[int] = set()

    def add(self, rule: Rule, settings: tuple[Any, ...], only_if: Any, new: _Update) -> None:
        self.catch_up(new.variables[0])
        self._variables.add(id(new.variables[0]))
        key = rule, settings, id(only_if), new.variables[0].dtype, new.variables[0].ndim
        *_, updates = self._groups.setdefault(key, (rule, settings, only_if, []))
        updates.append(new)

    def catch_up(self, variable: keras.Variable) -> None:
        if id(variable) in self._variables:
            self.apply()

    def apply(self) -> None:
        for group in self._groups.values():
            _apply(*group)
        self._groups.clear()
        self._variables.clear()


_PENDING: ContextVar[_Pending | None] = ContextVar("pending_updates", default=None)


def _place() -> tuple[Any, ...]:
    """The present StatelessScope and graph. An update cannot be put off beyond either, such as a loop's graph."""
    if keras.backend.backend() != "tensorflow":
        return (stateless_scope(),)
    import tensorflow as tf

    return stateless_scope(), tf.executing_eagerly() or tf.compat.v1.get_default_graph()


def _pending_here() -> _Pending | None:
    pending = _PENDING.get()
    return pending if pending and pending.place == _place() else None


@contextlib.contextmanager
def updating_together() -> Iterator[None]:
    """The updates that are asked for inside are made at the end of the outermost such block."""
    if _pending_here():
        yield
        return
    pending = _Pending()
    token = _PENDING.set(pending)
    try:
        yield
    finally:
        _PENDING.reset(token)
    pending.apply()


def catch_up(variable: keras.Variable) -> None:
    """Make the update that waits for `variable`, if any. So a layer's second call starts where its first one ended."""
    if pending := _pending_here():
        pending.catch_up(variable)


def update(
    variables: Sequence[keras.Variable], rule: Rule, measured: Any, settings: tuple[Any, ...], only_if: Any
) -> None:
    """Move `variables` by `rule`, now or later. So a layer asks for this after it has read them.

    They and the tensors in `measured` are all scalars, or all vectors of one length. `only_if` is a phase's switch.
    """
    pending = _pending_here()
    # XLA works out a vector's new values in the kernel that writes them, so joining vectors would only add kernels.
    if pending is None or (variables[0].ndim and ops_are_fused()):
        _apply(rule, settings, only_if, [_Update(variables, measured)])
    else:
        pending.add(rule, settings, only_if, _Update(variables, measured))


def _apply(rule: Rule, settings: tuple[Any, ...], only_if: Any, updates: list[_Update]) -> None:
    by_role = list(zip(*(each.variables for each in updates), strict=True))
    old = tuple(_joined(list(map(read, variables))) for variables in by_role)
    measured = tree.map_structure(lambda *parts: _joined(parts), *(each.measured for each in updates))
    new = rule(old, measured, *settings)
    if only_if is not True:
        new = [ops.where(only_if, *pair) for pair in zip(new, old, strict=True)]
    if by_role[0][0].ndim == 0 and ops_are_fused():
        values = _merged_with_old(by_role, new, old)
    else:
        values = list(map(_parted, new, by_role))
    for variable, value in zip(tree.flatten(by_role), tree.flatten(values), strict=True):
        variable.assign(value)


def _merged_with_old(by_role: Sequence[Sequence[keras.Variable]], new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """`where(changed, new, old)` for each scalar. XLA writes dozens of those in one kernel, but no plain slices."""
    new, changed = computed_once((new, list(map(ops.not_equal, new, old))))
    choices = zip(by_role, map(ops.unstack, changed), map(ops.unstack, new), strict=True)
    return [list(map(ops.where, flags, values, map(read, variables))) for variables, flags, values in choices]


def _joined(parts: Sequence[Any]) -> Any:
    if len(parts[0].shape) == 0:
        return ops.stack(list(parts))
    return parts[0] if len(parts) == 1 else ops.concatenate(list(parts))


def _parted(vector: Any, variables: Sequence[keras.Variable]) -> list[Any]:
    if variables[0].ndim == 0:
        return ops.unstack(vector, len(variables))
    ends = list(itertools.accumulate(variable.shape[0] for variable in variables))
    return list(ops.split(vector, ends[:-1])) if len(variables) > 1 else [vector]
