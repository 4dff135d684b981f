"""The models of keras.applications, by name."""

import inspect
from collections.abc import Callable
from typing import Any

import keras

from qat_plugin.errors import QATError, suggestion
from qat_plugin.preprocessing import scaling_of


def application_named(name: str) -> Callable[..., keras.Model]:
    known = {key.lower(): value for key, value in vars(keras.applications).items() if inspect.isfunction(value)}
    if name.lower() not in known:
        names = [application.__name__ for application in known.values()]
        raise QATError(f"{name} is neither a file nor a model of keras.applications. {suggestion(name, names)}")
    return known[name.lower()]


def own_preprocessing(application: Callable[..., keras.Model]) -> str:
    """The name of what its `preprocess_input` does."""
    scaling = scaling_of(application.__globals__["preprocess_input"], (1, 1, 3))
    assert scaling
    assert scaling.name
    return scaling.name


def build(
    application: Callable[..., keras.Model], weights: str, size: tuple[int, int] | None, *, headless: bool
) -> keras.Model:
    """A `headless` model ends in its pooled features."""
    options: dict[str, Any] = {"include_top": False, "pooling": "avg"} if headless else {}
    name = application.__name__
    try:
        model = application(weights=None if weights == "none" else weights, input_shape=size and (*size, 3), **options)
    except ValueError as error:
        raise QATError(f"Cannot build {name} with the weights {weights}: {str(error)[:400]}") from error
    except Exception as error:  # A failed download is a bare Exception.
        raise QATError(
            f"Cannot get {name}'s weights: {error}. Fetch the file elsewhere, and pass it as --weights."
        ) from error
    # Without a head, Keras leaves the size free.
    free = size is None and None in model.input_shape[1:]
    return build(application, weights, (224, 224), headless=headless) if free else model
