"""Settings that are declared once, as a dataclass's fields, for both flags and a JSON file."""

import argparse
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

from qat_plugin.errors import QATError, suggestion


def option(help: str, default: Any = None, **flag: Any) -> Any:
    """`flag` holds the arguments of `add_argument`."""
    stated = "" if default is None or default is False else f" (default: {default})"
    return dataclasses.field(default=default, metadata={"help": help + stated, **flag})


def number(kind: type, *, least: float = -math.inf, above: float = -math.inf, below: float = math.inf) -> Any:
    bounds = {"at least": least, "above": above, "below": below}
    limits = " and ".join(f"{words} {bound}" for words, bound in bounds.items() if math.isfinite(bound))

    def parse(text: str) -> float:
        try:
            if least <= (value := kind(text)) < below and value > above:
                return value
        except ValueError:
            pass
        noun = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text} is not a {noun} {limits}".strip())

    return parse


def add_options(parser: Any, fields: Iterable[dataclasses.Field]) -> None:
    for field in fields:
        if field.metadata:
            # Left off the namespace unless given, so that a default does not hide a file's value.
            parser.add_argument(f"--{field.name.replace('_', '-')}", default=argparse.SUPPRESS, **field.metadata)


def given(cls: type, options: argparse.Namespace) -> dict[str, Any]:
    values = {field.name: getattr(options, field.name, None) for field in dataclasses.fields(cls)}
    return {name: value for name, value in values.items() if value is not None}


def one_or_all(sizes: list[int] | None) -> Any:
    """A batch-size flag's values as `export` takes them: one number, or MIN OPT MAX."""
    return sizes[0] if sizes and len(sizes) == 1 else sizes


def require_known(keys: Iterable[str], known: Iterable[str]) -> None:
    names = list(known)
    for key in keys:
        if key not in names:
            raise QATError(f"Unknown key {key!r}. {suggestion(key, names)}")


def from_json(field: dataclasses.Field, value: Any) -> Any:
    """`value` from a JSON file, checked and parsed as its flag would be."""
    if "action" in field.metadata:
        if not isinstance(value, bool):
            raise QATError(f"{field.name} must be true or false, without quotes, but is {value!r}.")
        return value
    parse: Callable[[str], Any] = field.metadata.get("type", str)
    count = field.metadata.get("nargs")
    items = value if count and isinstance(value, list) else [value]
    has_wrong_type = any(isinstance(item, dict | list | bool | None) for item in items)
    is_too_short = count == "+" and not items
    if has_wrong_type or is_too_short:
        raise QATError(f"{field.name} cannot be {value!r}. It is {field.metadata.get('help', 'a path')}.")
    try:
        items = [parse(str(item)) for item in items]
    except argparse.ArgumentTypeError as error:
        raise QATError(f"{field.name}: {error}.") from error
    for item in items:
        if item not in (choices := field.metadata.get("choices", [item])):
            raise QATError(f"{field.name} cannot be {item!r}. Choose from {', '.join(choices)}.")
    return items if count else items[0]
