"""What users declare about their own layer classes. A quantized model saves these declarations."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.ir import ops

WEIGHTED = "weighted"
# The op that each other role of `register_layer` stands for. None is exact, as a role tells nothing of the arithmetic.
OP_OF_ROLE: dict[str, ops.Op] = {
    "normalization": ops.Opaque(is_normalization=True),
    "activation": ops.Opaque(is_activation=True),
    "add": ops.Add(exact=False),
    "multiply": ops.Multiply(exact=False),
    "average_pool": ops.Mean(axes=(), is_average_pool=True, exact=False),
    "concatenate": ops.Concatenate(axis=0, exact=False),
    "identity": ops.DeclaredMove(is_identity=True, keeps_every_value=True),
    "reshape": ops.DeclaredMove(keeps_every_value=True),
    "select": ops.DeclaredMove(),
    "other": ops.Opaque(),
}


class Declaration(NamedTuple):
    role: str
    kernel: str
    channel_axes: Sequence[int]


# By a class's name in saved files: its declaration as a list, or an empty one if it had none.
Recorded = Mapping[str, Sequence[Any]]
# The key of that mapping in our layers' `record`.
DECLARED = "declared"
_WHY_FLOAT = "why float: "

_registered: dict[type, Declaration] = {}


def register_layer(
    cls: type, role: str = "weighted", *, kernel: str = "kernel", channel_axis: int | Sequence[int] = -1
) -> None:
    """Tell `quantize` what a layer class of your own does. The quantized model remembers it, in its files too.

    A `"weighted"` layer feeds its first input and the variable in its attribute `kernel` to one convolution
    or matrix product; `channel_axis` is that variable's output-channel axis, or axes.
    """
    roles = [WEIGHTED, *OP_OF_ROLE]
    if not (isinstance(cls, type) and issubclass(cls, keras.Layer)):
        raise QATError(f"register_layer takes a subclass of keras.Layer, but got {cls!r}.")
    if role not in roles:
        raise QATError(f"Unknown role {role!r}. Choose from {', '.join(roles)}.")
    axes = np.ravel(channel_axis).tolist()
    _registered[cls] = Declaration(role, kernel, axes)


def is_from(package: str, code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith(f"{package}.")


def declaration_of(cls: type, recorded: Recorded) -> Declaration | None:
    """The model's own record takes precedence over this process's calls of `register_layer`."""
    if recorded and (name := _name_in(recorded, cls)):
        return Declaration(*recorded[name]) if recorded[name] else None
    return _registered.get(cls)


def record_of(layers: Iterable[keras.Layer], recorded: Recorded) -> Recorded:
    record = {name: list(entry) for name, entry in recorded.items() if name.startswith(_WHY_FLOAT)}
    classes = (cls for layer in layers for cls in type(layer).__mro__ if issubclass(cls, keras.Layer))
    for cls in dict.fromkeys(classes):
        declaration = declaration_of(cls, recorded)
        is_built_in = is_from("keras", cls) or is_from("qat_plugin", cls)
        if declaration or not is_built_in:
            record[_saved_name(cls)] = list(declaration or ())
    return record


def _saved_name(cls: type) -> str:
    return f"keras.{cls.__name__}" if is_from("keras", cls) else keras.saving.get_registered_name(cls)


def _name_in(recorded: Recorded, cls: type) -> str | None:
    """A class that is passed in `custom_objects` lacks the package that it was saved under, as in "Custom>Block"."""
    name = _saved_name(cls)
    return name if name in recorded else next((known for known in recorded if known.endswith(f">{name}")), None)


def with_reason(recorded: Recorded, cls: type, reason: str) -> Recorded:
    """Note why a block of this class stays in float."""
    return {**recorded, _WHY_FLOAT + cls.__name__: [reason]}


def reason_in(recorded: Recorded, cls: type) -> str | None:
    return next(iter(recorded.get(_WHY_FLOAT + cls.__name__, ())), None)
