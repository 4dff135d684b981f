"""What the library raises and warns of on purpose."""

import importlib
from types import ModuleType


# No __init__ and no second base: AutoGraph keeps an exception's type only if it is this plain.
class QATError(Exception):
    """Base of every error that the library raises on purpose."""


class QATWarning(UserWarning):
    """The call worked, but its result differs from what the caller may assume."""


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise QATError(
            f"{purpose} needs the package {module}, which did not import ({error}). "
            f'Install the extra qat-plugin[{extra}]; in a checkout: pip install ".[{extra}]"'
        ) from error
