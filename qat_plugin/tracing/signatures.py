"""The arguments that a layer was traced with, and whether another call's are like them."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from keras import tree

from qat_plugin.tracing.graph import Node, Tensor, is_tensor, stand_ins, tensors_in
from qat_plugin.tracing.keras_private import mask_on


@dataclass(frozen=True, eq=False)
class Signature:
    call: inspect.Signature
    # With a stand-in for each tensor, even where two arguments were the same one.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, node: Node) -> "Signature":
        args, kwargs = stand_ins((node.args, node.kwargs))
        return cls(inspect.signature(node.op.call), args, kwargs)

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @cached_property
    def _leaves(self) -> dict[Any, Any]:
        return self._by_path(self.args, self.kwargs)

    def is_that_of(self, node: Node) -> bool:
        given = self.matched(node.args, node.kwargs)
        if given is None or not self.fits(given):
            return False
        return [x.shape for x in given] == [x.shape for x in self.tensors]

    def matched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """The call's tensors in the order of `tensors`, or None if its other arguments differ from the traced ones."""
        given = self._by_path(args, kwargs)
        masks = [mask_on(value) for value in given.values() if is_tensor(value)]
        extra = (value for path, value in given.items() if path not in self._leaves)
        # Keras fills in the masks that travel with the tensors.
        if not all(any(value is mask for mask in masks) for value in extra):
            return None
        if not all(path in given and _is_like(given[path], own) for path, own in self._leaves.items()):
            return None
        by_stand_in = {own: given[path] for path, own in self._leaves.items() if isinstance(own, Tensor)}
        return [by_stand_in[tensor] for tensor in self.tensors]

    def fits(self, given: list[Any]) -> bool:
        """Whether they also have the sizes and the masks that the trace may have relied on."""
        return all(
            (mask_on(x) is None) == (mask_on(own) is None)
            and all(size in (None, other) for size, other in zip(own.shape, x.shape, strict=True))
            for x, own in zip(given, self.tensors, strict=True)
        )

    def _by_path(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
        bound = self.call.bind_partial(*args, **{key: value for key, value in kwargs.items() if key != "training"})
        bound.apply_defaults()
        leaves = tree.flatten_with_path({key: value for key, value in bound.arguments.items() if key != "training"})
        return {path: value for path, value in leaves if value is not None}


def _is_like(value: Any, own: Any) -> bool:
    if isinstance(own, Tensor):
        return hasattr(value, "shape") and len(value.shape) == own.ndim
    # Keras makes a tensor of an array before `call` gets it.
    return isinstance(own, np.ndarray) or (not is_tensor(value) and bool(np.all(value == own)))
