"""Carry what calibration changed in a model's layers along with its bare variables.

A weights file asks each layer for its changes. A list from `get_weights`, a state tree and a TensorFlow checkpoint do
not, and some of these layers have no variable at all. So a model with changes has one more weight, the last, which
describes them and is made on demand. A model without any has just the weights of its layers.
"""

import json
from typing import Any

import keras
import numpy as np

from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.dormancy import DORMANT
from qat_plugin.layers.lookup import forget_traces, layers_of
from qat_plugin.layers.mends import IDLE, MEND, Mendable
from qat_plugin.layers.plans import REMEDY, OtherPlanError
from qat_plugin.layers.wiring import note_few_bits_after_norms
from qat_plugin.tracing.keras_private import CheckpointsText, is_stateless
from qat_plugin.tracing.replicas import outside_any_strategy
from qat_plugin.tracing.state import is_traced_by_tensorflow

_NAME = "calibration_changes"
# The keys of a layer's record that change its arithmetic.
_KEYS = MEND, IDLE, DORMANT
_MARK = '{"qat_plugin"'
_NOT_TRAINED = "non_trainable_variables"


def follow_changes(model: keras.Model) -> None:
    """For when mends have come or gone."""
    forget_traces(model)
    if layers_of(model, ScheduledBatchNorm):
        note_few_bits_after_norms(trace_quantized(model, "calibrate"))


def described_changes(model: keras.Model) -> str:
    """Empty if nothing is changed."""
    records = [layer.record for layer in layers_of(model, Mendable)]
    changes = [[index, key, record[key]] for index, record in enumerate(records) for key in _KEYS if key in record]
    return json.dumps({"qat_plugin": 1, "layers": len(records), "changes": changes}, default=dict) if changes else ""


def _take(model: keras.Model, description: str) -> None:
    before, layers = described_changes(model), layers_of(model, Mendable)
    if description == before:
        return
    saved: Any = json.loads(description) if description else {"layers": len(layers), "changes": []}
    if saved["layers"] != len(layers):
        raise OtherPlanError(f"These weights are of a model that rounds in other places. {REMEDY}")
    # Earlier releases gave no description, and had no mends, but could have the other changes.
    cleared = dict.fromkeys(_KEYS if description else [MEND])
    for layer in layers:
        layer.note(**cleared)
    for index, key, entry in saved["changes"]:
        layers[index].note(**{key: entry})
    if described_changes(model) != before:
        follow_changes(model)


def _as_array(description: str) -> np.ndarray:
    """A character each, in a type that survives being averaged with its like."""
    return np.frombuffer(description.encode("ascii"), np.uint8).astype(np.int32)


def _as_description(value: Any) -> str:
    """Empty if `value` is any other weight."""
    if np.ndim(value) != 1:
        return ""
    codes = np.rint(keras.ops.convert_to_numpy(value).astype(np.float64))
    is_marked = np.array_equal(codes[: len(_MARK)], _as_array(_MARK))
    return codes.astype(np.uint8).tobytes().decode("ascii") if is_marked else ""


class _ChangesWeight(keras.Variable):
    """A model around the quantized one sees it too, and so refuses weights that have another number of changes."""

    def __init__(self, model: keras.Model, description: str) -> None:
        super().__init__(_as_array(description), dtype="int32", trainable=False, name=_NAME)
        self.owner = model

    def assign(self, value: Any) -> Any:
        if description := _as_description(value):
            _take(self.owner, description)
        return super().assign(value)


class CarriesChanges(CheckpointsText):
    """Mixin for models."""

    text_name = _NAME

    def checkpoint_text(self: Any) -> str:
        return described_changes(self)

    def restore_text(self: Any, text: str) -> None:
        _take(self, text)

    def _weights_of_layers(self: Any) -> list[keras.Variable]:
        """Without the descriptions of inner models, which this model's own covers."""
        return [weight for weight in super().weights if not isinstance(weight, _ChangesWeight)]  # type: ignore[misc]

    @property
    def weights(self: Any) -> list[keras.Variable]:
        weights = self._weights_of_layers()
        # A running step has no use for it, and may make no variable.
        if not (is_stateless() or is_traced_by_tensorflow()) and (description := described_changes(self)):
            weights.append(outside_any_strategy(_ChangesWeight)(self, description))
        return weights

    @property
    def trainable_weights(self: Any) -> list[keras.Variable]:
        """Each step on torch asks for these."""
        return [weight for weight in self._weights_of_layers() if weight.trainable] if self.trainable else []

    def set_weights(self: Any, weights: Any) -> None:
        arrays, variables = list(weights), self._weights_of_layers()
        description = ""
        if len(arrays) == len(variables) + 1:
            # Arithmetic on all of this model's weights may have wiped it out.
            description = _as_description(arrays[-1]) or described_changes(self)
        if description:
            arrays.pop()
        if len(arrays) != len(variables):
            raise OtherPlanError(f"{self.name!r} has {len(variables)} weights, but got {len(arrays)}. {REMEDY}")
        for variable, array in zip(variables, arrays, strict=True):
            if tuple(variable.shape) != tuple(np.shape(array)):
                raise OtherPlanError(f"{variable.path} has the shape {variable.shape}, not {np.shape(array)}. {REMEDY}")
        _take(self, description)
        for variable, array in zip(variables, arrays, strict=True):
            variable.assign(array)

    def get_state_tree(self: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = super().get_state_tree(*args, **kwargs)  # type: ignore[misc]
        if description := described_changes(self):
            state[_NOT_TRAINED][_NAME] = _as_array(description)
        return state

    def set_state_tree(self: Any, state_tree: dict[str, Any]) -> None:
        if _NOT_TRAINED in state_tree:
            _take(self, _as_description(state_tree[_NOT_TRAINED].get(_NAME)))
        super().set_state_tree(state_tree)  # type: ignore[misc]
