"""Copy built layers, state and all.

A round trip through `get_config` would refuse a Lambda, untie tied weights, forget an adapted vocabulary and
trust every custom layer's config to be complete. Copying attributes does none of that.
"""

import collections
import copy
import types
from typing import Any

import keras

# What a layer inherits from `keras.Layer` and its copy must keep. The rest is wiring, which is made afresh.
_INHERITED = {
    "_allow_non_tensor_positional_args",
    "_auto_config",
    "_build_shapes_dict",
    "_call_context_args",
    "_call_has_context_arg",
    "_convert_input_args",
    "_input_spec",
    "_supports_masking",
    "_trainable",
    "activity_regularizer",
    "autocast",
    "built",
    "supports_jit",
}
_COMPILED = {"optimizer", "history", "_compiled_trainable_state"}


class Copier:
    """Copies each layer and variable once, so that what the originals share, the copies share."""

    def __init__(self, *, dtype: str | None = None, share_weights: bool = False) -> None:
        self._dtype = dtype
        self._share_weights = share_weights
        # The original is kept beside its copy so that its id cannot be reused.
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, op: Any, name: str | None = None, cls: type | None = None) -> Any:
        """A copy of a layer or operation, optionally renamed or as an instance of a related class."""
        if id(op) not in self._done:
            if isinstance(op, keras.Function | keras.Sequential):
                self._done[id(op)] = op, keras.models.clone_model(op, clone_function=self)
            elif isinstance(op, keras.Layer):
                self._layer(op, name or op.name, cls or type(op))
            else:
                twin = object.__new__(type(op))
                vars(twin).update(vars(op), _inbound_nodes=[], _outbound_nodes=[])
                self._done[id(op)] = op, twin
        twin = self._done[id(op)][1]
        twin.name = name or twin.name
        return twin

    def originals(self) -> dict[int, Any]:
        """The original of each copy, by the copy's id."""
        return {id(twin): original for original, twin in self._done.values()}

    def _layer(self, layer: keras.Layer, name: str, cls: type) -> None:
        twin = keras.Layer.__new__(cls)
        self._done[id(layer)] = layer, twin
        retyped = self._dtype is not None and "float" in layer.compute_dtype
        base = keras.Model if isinstance(layer, keras.Model) else keras.Layer
        base.__init__(twin, name=name, dtype=self._dtype if retyped else layer.dtype_policy)
        wiring = (set(vars(twin)) - _INHERITED) | (_COMPILED if base is keras.Model else set())
        with keras.name_scope(name):
            # Tracked first and in order, because saved files list a layer's variables by position.
            for store, (_, members) in layer._tracker.config.items():
                for member in members:
                    twin._tracker.add_to_store(store, self._value(member))
            for key, value in vars(layer).items():
                if key not in wiring and not key.startswith("_self_"):
                    setattr(twin, key, self._value(value))
        if retyped and isinstance(twin, keras.layers.Normalization):
            twin.finalize_state()

    def _value(self, value: Any) -> Any:
        if id(value) in self._done:
            return self._done[id(value)][1]
        if isinstance(value, keras.Operation):
            return self(value)
        if isinstance(value, keras.Variable | keras.random.SeedGenerator | keras.Metric):
            self._done[id(value)] = value, value if self._share_weights else self._state(value)
            return self._done[id(value)][1]
        if isinstance(value, dict):
            kind = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            return kind((key, self._value(item)) for key, item in value.items())
        if isinstance(value, list):
            return [self._value(item) for item in value]
        if isinstance(value, set):
            return set(value)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(self._value(item) for item in value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, keras.Layer):
            return types.MethodType(value.__func__, self(value.__self__))
        if isinstance(value, types.FunctionType) and value.__closure__:
            return self._closure(value)
        return value

    def _state(self, value: Any) -> Any:
        if isinstance(value, keras.Metric):
            return type(value).from_config(value.get_config())
        if isinstance(value, keras.random.SeedGenerator):
            generator = copy.copy(value)
            with keras.name_scope(value.name):
                generator.state = self._value(value.state)
            return generator
        variable = keras.Variable(
            keras.ops.convert_to_numpy(value),
            dtype="float32" if self._dtype and "float" in value.dtype else value.dtype,
            trainable=value.trainable,
            autocast=value._autocast,
            aggregation=value.aggregation,
            name=value.name,
        )
        variable.regularizer, variable.constraint = value.regularizer, value.constraint
        return variable

    def _closure(self, function: types.FunctionType) -> types.FunctionType:
        """Point a function that closes over a layer being copied, such as `self`, at the copy."""
        cells = tuple(
            types.CellType(self._done[id(cell.cell_contents)][1]) if id(cell.cell_contents) in self._done else cell
            for cell in function.__closure__ or ()
        )
        if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
            return function
        twin = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin
