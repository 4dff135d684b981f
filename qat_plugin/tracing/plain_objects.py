"""Objects of the user's that are no layers, such as a namespace or a dataclass. Keras does not look inside them."""

import collections
import contextlib
import types
from collections.abc import Iterator
from typing import Any

import keras

_FRAMEWORKS = {"builtins", "jax", "jaxlib", "keras", "logging", "numpy", "qat_plugin", "tensorflow", "torch"}
# Any object of a program can be reached from any other through enough references.
MAX_DEPTH = 5


def is_plain_object(value: Any) -> bool:
    cls = type(value)
    if isinstance(value, type | types.ModuleType | keras.Operation) or cls.__module__.partition(".")[0] in _FRAMEWORKS:
        return False
    return hasattr(value, "__dict__") or hasattr(cls, "__slots__")


def fields_of(value: Any) -> dict[str, Any]:
    fields = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType) and "__slots__" in vars(cls):
                with contextlib.suppress(AttributeError):
                    fields[name] = slot.__get__(value)
    return fields


def state_in(value: Any) -> Iterator[keras.Layer | keras.Variable]:
    """The layers and variables in containers and plain objects, without those inside the layers."""
    seen, level = set(), [value]
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for item in level:
            if id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, keras.Layer | keras.Variable):
                yield item
            elif isinstance(item, dict):
                inner += item.values()
            elif isinstance(item, list | tuple | set | collections.deque):
                inner += item
            elif is_plain_object(item):
                inner += fields_of(item).values()
        level = inner


def holds_state(value: Any) -> bool:
    return next(state_in(value), None) is not None
