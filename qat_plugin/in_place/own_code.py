"""Which attributes a layer's own methods mention. That is read off their compiled code, so nothing has to run."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType

import keras

from qat_plugin.tracing.handlers import own_class
from qat_plugin.tracing.registry import is_from


@functools.cache
def names_in_call(cls: type) -> frozenset[str]:
    return _names_from(own_class(cls), ["call"])


@functools.cache
def names_in_other_methods(cls: type) -> frozenset[str]:
    """Those in the methods that the user added for callers to use, and in the steps and losses of a model."""
    glue = {"train_step", "test_step", "predict_step", "compute_loss", "compute_metrics"}
    bases = [base for base in _own_bases(own_class(cls)) if not (is_from("keras", base) or is_from("keras_hub", base))]
    public = [name for base in bases for name in vars(base) if not name.startswith("_")]
    return _names_from(own_class(cls), [name for name in public if name in glue or not hasattr(keras.Model, name)])


def _own_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base not in keras.Model.__mro__]


def _names_from(cls: type, methods: Iterable[str]) -> frozenset[str]:
    """What these methods mention, and the methods that they mention in turn."""
    found: set[str] = set()
    pending = list(methods)
    while pending:
        method = pending.pop()
        for base in _own_bases(cls):
            new = set(_names_in(_code_of(vars(base).get(method)))) - found
            found |= new
            pending += new
    return frozenset(found)


def _code_of(member: object) -> CodeType | None:
    function = member.fget if isinstance(member, property) else member
    return getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None


def _names_in(code: CodeType | None) -> Iterator[str]:
    if code is None:
        return
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            # For `getattr` and `get_layer`.
            yield constant
