"""What the library raises and warns of on purpose."""

import contextlib
import difflib
import importlib.util
import os
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from types import ModuleType

from qat_plugin.platforms import why_not_here

MOST_NAMED = 8
# A context manager that decorates a function puts a call in contextlib.py in between.
_NOT_THE_USERS = (os.path.dirname(__file__) + os.sep, os.path.splitext(contextlib.__file__)[0])
_HOLDERS: ContextVar[tuple[tuple[str, list[str]], ...]] = ContextVar("holders", default=())


# No __init__ and no second base: AutoGraph keeps an exception's type only if it is this plain.
class QATError(Exception):
    """Base of every error that the library raises on purpose."""


class DeviceError(QATError):
    """A device cannot run a layer, whatever its weights and the options of `export`."""


class QATWarning(UserWarning):
    """The call worked, but its result differs from what the caller may assume."""


def warn(message: str) -> None:
    """From Python 3.12 on, the warning points at the user's own line, however deep in the package it arises."""
    for start, held in _HOLDERS.get():
        if message.startswith(start):
            held.append(message)
            return
    if sys.version_info >= (3, 12):
        warnings.warn(message, QATWarning, skip_file_prefixes=_NOT_THE_USERS)
    else:
        # With no line to tell two calls apart, Python must not drop the second warning as a repeat.
        warnings.warn_explicit(message, QATWarning, filename="qat_plugin", lineno=0, registry=None)


@contextlib.contextmanager
def held_warnings(start: str = "") -> Iterator[list[str]]:
    """Collect our warnings that begin with `start`. Unlike `catch_warnings`, this leaves other threads alone."""
    held: list[str] = []
    token = _HOLDERS.set(((start, held), *_HOLDERS.get()))
    try:
        yield held
    finally:
        _HOLDERS.reset(token)


def some(names: Sequence[str], count: int | None = None) -> str:
    """The start of a list, for a message. `count` is its length, if `names` are only its start."""
    more = (count or len(names)) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def suggestion(wrong: str, known: Collection[str]) -> str:
    """A sentence that names what was probably meant, or else all that could be."""
    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(wrong.lower(), by_lower, n=1)
    return f"Did you mean {by_lower[near[0]]!r}?" if near else f"Choose from {', '.join(known)}."


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise _missing(module, f"did not import ({error})", extra, purpose) from error


def require_installed(package: str, *, extra: str, purpose: str) -> None:
    """For a package that only a worker imports."""
    if importlib.util.find_spec(package) is None:
        raise _missing(package, "is not installed", extra, purpose)


def _missing(package: str, trouble: str, extra: str, purpose: str) -> QATError:
    return QATError(f"{purpose} needs the package {package}, which {trouble}. {how_to_install(extra)}")


def how_to_install(extra: str) -> str:
    if reason := why_not_here(extra):
        return f"{reason} Save the model, and do this step there."
    return f'Install the extra qat-plugin[{extra}]; in a checkout: pip install ".[{extra}]"'
