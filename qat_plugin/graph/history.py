"""Read the calls that Keras recorded between symbolic tensors."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import keras

from qat_plugin.graph.ir import Graph, Node, StandInMask, Tensor


def maker(tensor: Tensor) -> Any:
    """The layer or operation that produced `tensor`."""
    return tensor._keras_history.operation


def calls_between(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Node]:
    """Every call that `outputs` depend on, in an order that can run. Iterative, so depth costs no stack."""
    known = set(inputs)
    calls: list[Node] = []
    pending = list(reversed(outputs))
    while pending:
        tensor = pending[-1]
        if tensor in known:
            pending.pop()
            continue
        op, index, _ = tensor._keras_history
        call = _read(op, op._inbound_nodes[index])
        if missing := [source for source in call.inputs if source not in known]:
            pending.extend(reversed(missing))
        else:
            known.update(call.outputs)
            calls.append(call)
    return calls


def recorded_graph(inputs: Sequence[Tensor], outputs: Any) -> Graph:
    return Graph("", list(inputs), outputs, None, calls_between(inputs, keras.tree.flatten(outputs)))


def _read(op: Any, call: Any) -> Node:
    kwargs = dict(call.arguments.kwargs)
    training = _fixed_mode(op, kwargs.pop("training", None))
    # Keras 3.12 also records the masks that it fills in. Empty ones, and those of stand-ins, it can fill in again.
    for key in [key for key in kwargs if key.endswith("mask")]:
        if all(mask is None or isinstance(mask, StandInMask) for mask in keras.tree.flatten(kwargs[key])):
            del kwargs[key]
    return Node(op.name, op, tuple(call.arguments.args), kwargs, list(call.outputs), training)


def _fixed_mode(op: Any, recorded: bool | None) -> bool | None:
    if recorded is None or not _records_defaults():
        return recorded
    parameter = inspect.signature(op.call).parameters.get("training")
    return None if parameter is not None and parameter.default == recorded else recorded


@functools.cache
def _records_defaults() -> bool:
    """Keras 3.12 records a layer's default `training` as though the author had passed it."""
    dropout = keras.layers.Dropout(0.0, name="probe")
    dropout(Tensor((1, 1)))
    return "training" in dropout._inbound_nodes[0].arguments.kwargs
