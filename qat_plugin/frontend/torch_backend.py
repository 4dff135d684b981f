"""What differs where Keras's layers are torch modules."""

from typing import Any

import keras


def attributes_of(layer: Any) -> dict[str, Any]:
    """The layer's attributes, including the sublayers that torch keeps apart in `_modules`."""
    modules = vars(layer).get("_modules", {}) if keras.backend.backend() == "torch" else {}
    return vars(layer) | {name: module for name, module in modules.items() if name != "_torch_params"}


def allow_dots_in_names() -> None:
    """Keras registers variables with torch by path, and torch refuses the dots in our layer names. Use colons."""
    if keras.backend.backend() == "torch":
        from keras.src.backend.common.variables import Variable

        Variable.path = property(lambda variable: variable._path.replace(".", ":"))
