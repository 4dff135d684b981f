"""What the library raises and warns of on purpose."""

import difflib
import importlib
from collections.abc import Collection, Sequence
from types import ModuleType


# No __init__ and no second base: AutoGraph keeps an exception's type only if it is this plain.
class QATError(Exception):
    """Base of every error that the library raises on purpose."""


class QATWarning(UserWarning):
    """The call worked, but its result differs from what the caller may assume."""


def some(names: Sequence[str]) -> str:
    """The start of a list, for a message."""
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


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
        raise QATError(
            f"{purpose} needs the package {module}, which did not import ({error}). "
            f'Install the extra qat-plugin[{extra}]; in a checkout: pip install ".[{extra}]"'
        ) from error
