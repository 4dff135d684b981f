"""Room on the stack for Keras, which sorts a graph by recursing once per layer."""

import contextlib
import sys
from collections.abc import Iterator

_DEPTH = 200_000


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, _DEPTH))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)
