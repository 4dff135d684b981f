"""Tell apart the calls of a layer that the user's own code calls more than once.

A call's path has an entry for each kept block around it, which says what that block calls, and which time.
A running block gives its layers their paths. A model that was cut from a Functional one has them in Keras's records of
its calls. A call from anywhere else, such as a training step, has an empty one.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from qat_plugin.tracing.graph import Node

CallPath = tuple[str, ...]

_PATH_OF: ContextVar[Callable[[Any], CallPath]] = ContextVar("path_of", default=lambda layer: ())


@contextlib.contextmanager
def giving_paths(path_of: Callable[[Any], CallPath]) -> Iterator[None]:
    """`path_of` is asked once for each call of a layer that is quantized in place."""
    token = _PATH_OF.set(path_of)
    try:
        yield
    finally:
        _PATH_OF.reset(token)


def path_of_this_call(layer: Any) -> CallPath:
    return _PATH_OF.get()(layer)


def path_inside(path: CallPath, block: str, key: str, call_number: int | None) -> CallPath:
    """The path of a call that the block named `block` makes, when it is itself called on `path`."""
    return *path, f"{block}/{key}/{call_number or 0}"


def outermost_path(call_number: int | None) -> CallPath:
    """The path of a kept block that a Functional model calls. Only one that is called several times has a number."""
    return () if call_number is None else (str(call_number),)


def kept_calls(node: Node) -> list[Node]:
    """The calls of the kept blocks around the node, and then the call that the innermost of them makes."""
    calls = [*node.parents, node]
    kept = [index for index, call in enumerate(calls) if call.kept]
    return calls[kept[0] : kept[-1] + 2] if kept else []


def path_of(calls: Sequence[Node], name_of: Callable[[Node], str]) -> CallPath:
    """`calls` are as `kept_calls` gives them, and `name_of` names a block."""
    path = calls[0].known.path if calls[0].known else outermost_path(calls[0].call_number)
    for block, call in itertools.pairwise(calls):
        path = path_inside(path, name_of(block), call.key, call.call_number)
    return path


def closest(path: CallPath, known: Sequence[Sequence[str]]) -> list[int]:
    """The indices of the known paths that share the longest ending with `path`: the calls that it may stand for."""

    def shared_length(other: Sequence[str]) -> int:
        pairs = list(zip(reversed(path), reversed(other), strict=False))
        return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))

    lengths = list(map(shared_length, known))
    longest = max(lengths, default=0)
    return [index for index, length in enumerate(lengths) if length == longest]
