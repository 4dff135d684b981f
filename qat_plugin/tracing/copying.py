"""Copy built layers, state and all.

A round trip through `get_config` would refuse a Lambda, untie tied weights, forget an adapted vocabulary and
trust every custom layer's config to be complete. Copying attributes does none of that.
"""

import collections
import copy
import functools
import types
from typing import Any

import keras

from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.handlers import INSTALLED, Holder, handler_of, own_class
from qat_plugin.tracing.keras_private import (
    attributes_of,
    autocasts,
    fields_never_copied,
    fresh_fields_of_clone,
    fresh_fields_of_layer,
    paths_for_torch,
    track,
    tracked_by,
    uncalled_copy,
    untrack,
    was_made_trainable,
)
from qat_plugin.tracing.plain_objects import fields_of, holds_state, is_plain_object, state_in
from qat_plugin.tracing.saving import StockFunctional


class Copier:
    """Copies each layer and variable once, so that what the originals share, the copies share."""

    def __init__(self, *, dtype: str | None = None, share_weights: bool = False, in_float: bool = False) -> None:
        """With `in_float`, the copy of a layer that is quantized in place is the layer that it was before."""
        self._in_float = in_float
        # The policy of the next copies; None keeps each layer's own.
        self.dtype = dtype
        self._share_weights = share_weights
        # The original is kept beside its copy so that its id cannot be reused.
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, op: Any, name: str | None = None, cls: type | None = None) -> Any:
        """A copy of a layer or operation, optionally renamed or as an instance of a related class."""
        if id(op) not in self._done:
            if isinstance(op, keras.Function | keras.Sequential):
                self._model(op)
            elif isinstance(op, keras.Layer):
                self._layer(op, name or op.name, cls or self._class_of(op))
            else:
                self._done[id(op)] = op, uncalled_copy(op)
        twin = self._done[id(op)][1]
        twin.name = name or twin.name
        return twin

    def knows(self, original: Any, twin: Any) -> None:
        """Wherever `original` turns up, use `twin`."""
        self._done[id(original)] = original, twin

    def layers(self) -> list[keras.Layer]:
        """The copies of layers."""
        return [twin for _, twin in self._done.values() if isinstance(twin, keras.Layer)]

    def originals(self) -> dict[int, Any]:
        """The original of each copy, by the copy's id."""
        return {id(twin): original for original, twin in self._done.values()}

    def _class_of(self, layer: keras.Layer) -> type:
        return own_class(type(layer)) if self._in_float else type(layer)

    def _left_out(self, layer: keras.Layer) -> set[str]:
        """The attributes that the copy does not get."""
        quantized = set(INSTALLED) if self._in_float and handler_of(layer) is not None else set()
        return quantized | fields_never_copied(layer)

    def _model(self, model: keras.Model) -> None:
        """Keras's clone has the graph, but neither the `call` of a subclass nor the attributes that a user set."""
        # Keras would compile the clone, and fail on a loss that it cannot serialize. 3.12 would call the subclass.
        plain = object.__new__(StockFunctional if isinstance(model, StockFunctional) else type(model))
        vars(plain).update(vars(model), compiled=False)
        twin = keras.models.clone_model(plain, clone_function=self)
        self._done[id(model)] = model, twin
        twin.__class__ = self._class_of(model)
        wiring = fresh_fields_of_clone(twin) | self._left_out(model)
        for key, value in attributes_of(model).items():
            if key not in wiring:
                setattr(twin, key, self._value(value))

    def _layer(self, layer: keras.Layer, name: str, cls: type) -> None:
        twin = keras.Layer.__new__(cls)
        self._done[id(layer)] = layer, twin
        retyped = self.dtype is not None and "float" in layer.compute_dtype
        base = keras.Model if isinstance(layer, keras.Model) else keras.Layer
        base.__init__(twin, name=name, dtype=self.dtype if retyped else layer.dtype_policy)
        wiring = fresh_fields_of_layer(twin, layer) | self._left_out(layer)
        dropped = {id(vars(layer).get(key)) for key in self._left_out(layer)}
        tracked = {
            kind: [member for member in members if id(member) not in dropped]
            for kind, members in tracked_by(layer).items()
        }
        with paths_for_torch(), keras.name_scope(name):
            # Tracked first and in order, because saved files list a layer's variables by position.
            for kind, members in tracked.items():
                for member in members:
                    track(twin, kind, self._value(member))
            for key, value in attributes_of(layer).items():
                if key not in wiring:
                    setattr(twin, key, self._value(value))
            if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.built:
                # The states are copied even when weights are shared, since running the copy changes them.
                twin.states = keras.tree.map_structure(self._state, layer.states)
            # Setting an attribute tracks what the original may hold untracked, such as an RNN's state.
            for kind, members in tracked.items():
                for extra in tracked_by(twin)[kind][len(members) :]:
                    untrack(twin, extra)
        if retyped and isinstance(twin, keras.layers.Normalization):
            twin.finalize_state()

    def _value(self, value: Any) -> Any:
        if id(value) in self._done:
            return self._done[id(value)][1]
        if isinstance(value, keras.Operation):
            return self(value)
        if isinstance(value, keras.Variable | keras.random.SeedGenerator | keras.Metric):
            twin = value if self._share_weights else self._state(value)
            self._done[id(value)] = value, twin
            return twin
        if isinstance(value, Graph):
            return value.with_ops(lambda node: self._value(node.op))
        if isinstance(value, Holder):
            twin = copy.copy(value)
            vars(twin).update(self._value(vars(value)))
            return twin
        if isinstance(value, keras.Optimizer) and not self._share_weights:
            return type(value).from_config(value.get_config())
        if isinstance(value, dict):
            kind = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            return kind((key, self._value(item)) for key, item in value.items())
        if isinstance(value, list):
            return [self._value(item) for item in value]
        if isinstance(value, set):
            return set(map(self._value, value))
        if isinstance(value, collections.deque):
            return collections.deque(map(self._value, value), value.maxlen)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(self._value(item) for item in value)
        if isinstance(value, types.MethodType) and holds_state(value.__self__):
            return types.MethodType(value.__func__, self._value(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(self._value(value.func), *self._value(value.args), **self._value(value.keywords))
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if is_plain_object(value) and holds_state(value):
            return self._plain_object(value)
        return self._of_tensorflow(value) if type(value).__module__.startswith("tensorflow.") else value

    def _plain_object(self, value: Any) -> Any:
        twin = copy.copy(value)
        self._done[id(value)] = value, twin
        for name, field in fields_of(value).items():
            # A frozen dataclass refuses `setattr`.
            object.__setattr__(twin, name, self._value(field))
        return twin

    def _of_tensorflow(self, value: Any) -> Any:
        import tensorflow as tf

        if isinstance(value, tf.Variable) and not self._share_weights:
            self._done[id(value)] = value, tf.Variable(value, value.trainable, aggregation=value.aggregation)
            return self._done[id(value)][1]
        return self._tf_function(value) if hasattr(value, "python_function") else value

    def _tf_function(self, function: Any) -> Any:
        """Clone a `tf.function` that uses copied state, because its traces hold the original's variables."""
        own = self._value(function.python_function)
        return function if own is function.python_function else function._clone(own)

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
            dtype="float32" if self.dtype and "float" in value.dtype else value.dtype,
            # TensorFlow gives no gradient to a variable that was made frozen, even once Keras unfreezes it.
            trainable=was_made_trainable(value),
            autocast=autocasts(value),
            aggregation=value.aggregation,
            name=value.name,
        )
        variable.trainable = value.trainable
        variable.regularizer = value.regularizer
        variable.constraint = value.constraint
        return variable

    def _is_shared(self, value: Any) -> bool:
        """Whether it holds a layer or variable that is being copied."""
        return any(id(state) in self._done for state in state_in(value))

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        """Point a function that uses a layer or a variable from around it, such as `self`, at the copy."""

        def is_state(value: Any) -> bool:
            return isinstance(value, keras.Layer | keras.Variable) or self._is_shared(value)

        def copied(cell: types.CellType) -> types.CellType:
            is_empty = cell == types.CellType()
            if is_empty or not is_state(cell.cell_contents):
                return cell
            return types.CellType(self._value(cell.cell_contents))

        scope = function.__globals__
        old_cells = function.__closure__ or ()
        used = {name: self._value(scope[name]) for name in function.__code__.co_names if is_state(scope.get(name))}
        cells = tuple(map(copied, old_cells))
        if not used and all(new is old for new, old in zip(cells, old_cells, strict=True)):
            return function
        twin = types.FunctionType(function.__code__, scope | used, None, function.__defaults__, cells)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin
