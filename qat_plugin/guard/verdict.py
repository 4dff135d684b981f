"""What calibration found, kept for an export that has no data of its own.

A verdict holds for the weights that it was reached on, so it is saved with their fingerprint. A few of the examples
stay in memory, never in a file, and with those the model is judged again once its weights have changed.
"""

import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from qat_plugin.guard.damage import Damage, has_failed_to_mend
from qat_plugin.guard.diagnosis import find_damage
from qat_plugin.guard.examples import Examples
from qat_plugin.guard.simulation import Rounder, rounder_nodes
from qat_plugin.layers.mends import VERDICT
from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.inference import in_precision

# An attribute of the layer that has the verdict.
_EVIDENCE = "_calibration_evidence"


class Verdict(NamedTuple):
    damage: str = ""
    # Whether calibration found damage in other weights than these, which nothing is left to check.
    is_outdated: bool = False


@dataclass(frozen=True)
class _Evidence:
    examples: Examples
    # Of the weights that calibration found healthy, if it did.
    healthy_fingerprint: int | None
    # A model that was cut from the calibrated one, or built around it, takes other examples.
    outline: tuple[Any, ...]


def record_verdict(graph: Graph, damage: Damage | str | None, examples: Examples | None = None) -> None:
    """`graph` has the model's own layers."""
    forget_verdict(graph)
    layer, fingerprint = _rounders(graph)[0], _fingerprint(graph)
    if damage:
        layer.note(**{VERDICT: {"damage": str(damage), "fingerprint": fingerprint}})
    if examples:
        setattr(layer, _EVIDENCE, _Evidence(examples.reduced(), None if damage else fingerprint, _outline(graph)))


def forget_verdict(graph: Graph) -> None:
    for layer in _rounders(graph):
        layer.note(**{VERDICT: None})
        setattr(layer, _EVIDENCE, None)


def recorded_damage(graph: Graph) -> str:
    """What calibration found in these very weights, or nothing."""
    verdicts = _recorded(graph)
    fingerprint = _fingerprint(graph) if verdicts else None
    return next((verdict["damage"] for verdict in verdicts if verdict["fingerprint"] == fingerprint), "")


def kept_examples(graph: Graph) -> Examples | None:
    evidence = _evidence(graph)
    return evidence.examples if evidence else None


def present_verdict(graph: Graph) -> Verdict:
    if damage := recorded_damage(graph):
        return Verdict(damage)
    if evidence := _evidence(graph):
        if evidence.healthy_fingerprint == _fingerprint(graph):
            return Verdict()
        found = find_damage(in_precision(graph, "float32"), evidence.examples)
        # Training may have moved the ranges to data that is unlike these examples.
        if not (found and found.needs_calibration):
            return Verdict(str(found or ""))
    return Verdict(is_outdated=has_failed_to_mend(graph))


def _rounders(graph: Graph) -> list[Rounder]:
    return [node.op for node in rounder_nodes(graph)]


def _recorded(graph: Graph) -> list[dict[str, Any]]:
    return [layer.record[VERDICT] for layer in _rounders(graph) if VERDICT in layer.record]


def _evidence(graph: Graph) -> _Evidence | None:
    found = (vars(layer).get(_EVIDENCE) for layer in _rounders(graph))
    return next((evidence for evidence in found if evidence and evidence.outline == _outline(graph)), None)


def _outline(graph: Graph) -> tuple[Any, ...]:
    calls = sum(not isinstance(node.op, Rounder) for node in graph.nodes)
    return calls, *((tensor.shape, tensor.dtype) for tensor in graph.inputs)


def _fingerprint(graph: Graph) -> int:
    """It does not depend on the order of the weights, which differs between a flat model and a kept class."""
    arrays = (ops.convert_to_numpy(weight) for node in graph.layers() for weight in node.op.weights)
    return sum({zlib.crc32(np.ravel(array).view(np.uint8).data) for array in arrays if array.dtype != object})
