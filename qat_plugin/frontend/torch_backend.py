"""What differs where Keras's layers are torch modules."""

from typing import Any

import keras


def attributes_of(layer: Any) -> dict[str, Any]:
    """Torch keeps those that are layers in a table of its own."""
    modules = vars(layer).get("_modules", {}) if keras.backend.backend() == "torch" else {}
    return vars(layer) | {name: module for name, module in modules.items() if name != "_torch_params"}


def allow_dots_in_names() -> None:
    """Keras lists variables to torch by their paths, and torch refuses a dot, which joins our layers' names."""
    if keras.backend.backend() == "torch":
        from keras.src.backend.common.variables import Variable

        Variable.path = property(lambda variable: variable._path.replace(".", ":"))
