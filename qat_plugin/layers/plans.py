"""The plan stored in a weights file. Such a file has no configs, and a scale means nothing without its format."""

import itertools
import json
from typing import Any

import numpy as np

from qat_plugin.errors import QATError

# What one layer with weights is: its class, and for ours, how it rounds.
Entry = dict[str, Any]
MARK = "plan"
# The key of the scheme and the rules that a kept class was quantized with.
SETTINGS = "settings"
REMEDY = "Load it into quantize(model, Scheme(...), rules=..., target=...) with the settings that it was saved under."


class OtherPlanError(QATError, ValueError):
    """Also a ValueError, which is what Keras raises for weights that do not fit."""


def encoded(plan: list[Entry]) -> np.ndarray:
    return np.frombuffer(json.dumps(plan).encode(), np.uint8)


def decoded(array: Any) -> list[Entry]:
    return json.loads(np.asarray(array).tobytes())


def require_same_target(saved: list[Entry], own: list[Entry]) -> None:
    theirs, ours = ({entry["target"] for entry in plan if "target" in entry} for plan in (saved, own))
    if theirs and ours and theirs != ours:
        raise OtherPlanError(
            f"The file is of a model for {', '.join(theirs)}, and this one is for {', '.join(ours)}. {REMEDY} "
            "quantize(qmodel, target=...) then moves that model."
        )


def require_same(saved: list[Entry], own: list[Entry], names: list[str]) -> None:
    """`names` are those of the layers in `own`."""
    require_same_target(saved, own)
    for old, new, name in itertools.zip_longest(saved, own, names):
        if old == new:
            continue
        if old is None or new is None or old["class"] != new["class"]:
            there = old["class"] if old else "no more layers"
            here = f"{name!r} ({new['class']})" if new else "no more"
            raise OtherPlanError(f"The file has {there} where this model has {here}. {REMEDY}")
        if old["bits"] != new["bits"]:
            raise OtherPlanError(
                f"The file has {name!r} at {old['bits']} bits, and this model at {new['bits']}. {REMEDY}"
            )
        key = next(key for key in new | old if old.get(key) != new.get(key))
        raise OtherPlanError(
            f"The file has {name!r} with {key}={old.get(key)}, and this model with {new.get(key)}. {REMEDY}"
        )
