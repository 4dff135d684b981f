"""Read the calls that Keras recorded between symbolic tensors."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import keras

from qat_plugin.tracing.declared_results import with_true_results
from qat_plugin.tracing.graph import KNOWN_CALL, Graph, Node, StandInMask, Tensor
from qat_plugin.tracing.keras_private import added_keyword, calls_after, calls_of, maker, producing_call, takes_training


def first_source(tensor: Tensor) -> Tensor | None:
    """The first input of the call that produced `tensor`, or None for an input of the model."""
    return next(iter(producing_call(tensor).input_tensors), None)


def readers(tensor: Tensor) -> list[Any]:
    """The layers and operations that were called on `tensor`."""
    return [call.operation for call in calls_reading(tensor)]


def calls_reading(tensor: Tensor) -> list[Any]:
    return [call for call in calls_after(maker(tensor)) if any(given is tensor for given in call.input_tensors)]


def calls_between(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Node]:
    """Every call that `outputs` depend on, in an order that can run. Iterative, so depth costs no stack."""
    known = set(inputs)
    calls: list[Node] = []
    records = []
    pending = list(reversed(outputs))
    while pending:
        tensor = pending[-1]
        if tensor in known:
            pending.pop()
            continue
        record = producing_call(tensor)
        call = _read(maker(tensor), record)
        if missing := [source for source in call.inputs if source not in known]:
            pending.extend(reversed(missing))
        else:
            known.update(call.outputs)
            calls.append(call)
            records.append(record.arguments.kwargs)
    if _recorded_by_old_keras(calls, records):
        for call in calls:
            if call.training == _filled_in(call.op).get("training"):
                call.training = None
    return calls


def _recorded_by_old_keras(calls: list[Node], records: list[dict[str, Any]]) -> bool:
    """Keras 3.12 records a layer's default arguments as though the author had passed them, in its files too."""
    return (
        _this_keras_records_defaults()
        or any(record.get("mask", ...) is None for record in records)
        or all(_filled_in(call.op).keys() <= record.keys() for call, record in zip(calls, records, strict=True))
    )


@functools.cache
def _this_keras_records_defaults() -> bool:
    dropout = keras.layers.Dropout(0.0, name="probe", dtype="float32")
    dropout(Tensor((1, 1), dtype="float32"))
    return "training" in calls_of(dropout)[0].arguments.kwargs


def forget_default_mode(op: Any) -> None:
    """Take a default `training` out of the op's latest call: later Keras versions would obey it, and pass it on."""
    calls_of(op)[-1].arguments.kwargs.pop("training", None)


def recorded_graph(inputs: Sequence[Tensor], outputs: Any) -> Graph:
    calls = calls_between(inputs, keras.tree.flatten(outputs))
    return with_true_results(Graph("", list(inputs), outputs, None, calls))


def _read(op: Any, call: Any) -> Node:
    kwargs = dict(call.arguments.kwargs)
    training = kwargs.pop("training", None)
    # Keras 3.12 also records the masks that it fills in. Drop the empty ones and stand-ins: it fills them in again.
    for key in [key for key in kwargs if key.endswith("mask")]:
        if all(mask is None or isinstance(mask, StandInMask) for mask in keras.tree.flatten(kwargs[key])):
            del kwargs[key]
    known = added_keyword(call, KNOWN_CALL)
    return Node(op.name, op, tuple(call.arguments.args), kwargs, list(call.outputs), training, known=known)


def _filled_in(op: Any) -> dict[str, Any]:
    """The arguments that Keras 3.12 records for every call of `op`."""
    filled: dict[str, Any] = {"mask": None} if isinstance(op, keras.layers.BatchNormalization) else {}
    if takes_training(op):
        default = inspect.signature(op.call).parameters["training"].default
        if isinstance(default, bool):
            filled["training"] = default
    return filled
