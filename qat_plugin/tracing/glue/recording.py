"""Run a block's `call` in a TensorFlow graph, and note where it calls its layers."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
from keras import tree

from qat_plugin.process_settings import tracing_functions
from qat_plugin.tracing.blocks import Untraceable, remembered_tensors
from qat_plugin.tracing.glue.sizes import graph_that_keeps_sizes
from qat_plugin.tracing.graph import Node, Tensor, mask_of, results_in
from qat_plugin.tracing.keras_private import global_seed_state, mask_on, with_mask

# Stateful ops that have no effect in a run that succeeds.
_WITHOUT_EFFECT = {"Assert", "ReadVariableOp", "CheckNumerics"}


class Marked(NamedTuple):
    """A tensor of the graph, and the mask that it had at that moment."""

    tensor: Any
    mask: Any


@dataclass
class LayerCall:
    layer: keras.Layer
    # The arguments and keyword arguments, and the tensors in them.
    arguments: Any
    inputs: list[Marked]
    training: bool | None
    outputs: list[Marked] = field(default_factory=list)


@dataclass
class Recording:
    graph: Any
    inputs: list[Marked] = field(default_factory=list)
    calls: list[LayerCall] = field(default_factory=list)
    outputs: list[Marked] = field(default_factory=list)
    output_structure: Any = None
    # The variable behind each placeholder, and the last value of those that the block itself assigns.
    variables: dict[Any, keras.Variable] = field(default_factory=dict)
    assigned: dict[Any, Any] = field(default_factory=dict)
    # Whether the block's own code does more than compute its outputs.
    has_effects: bool = False


def record(node: Node, layers: list[keras.Layer], training: bool) -> Recording:
    """The node's block and its `layers` must be scratch copies."""
    import tensorflow as tf

    block = node.op
    recording = Recording(graph_that_keeps_sizes())
    recorder = _Recorder(recording)
    before = remembered_tensors(block)
    variables = [*block.variables, global_seed_state()]

    def placeholder(like: Any) -> Any:
        if not isinstance(like, Tensor | keras.Variable):
            return like
        is_float = "float" in like.dtype and isinstance(like, Tensor)
        tensor = tf.compat.v1.placeholder("float32" if is_float else like.dtype, like.shape)
        if isinstance(like, Tensor) and (mask := mask_of(like)) is not None:
            with_mask(tensor, tf.compat.v1.placeholder("bool", mask.shape))
        return tensor

    try:
        with recording.graph.as_default(), tracing_functions(inline=True), recorder.watching(layers):
            args, kwargs = tree.map_structure(placeholder, (node.args, node.kwargs))
            recording.inputs = _marked((args, kwargs))
            state = [(v, placeholder(v)) for v in variables]
            with keras.StatelessScope(state, collect_losses=True) as scope:
                state = [(v, scope.get_current_value(v)) for v in variables]
                results = block(*args, **kwargs, training=training)
                recording.output_structure = tree.map_structure(_in_graph, results)
    except Untraceable:
        raise
    except Exception as error:
        lines = [line.strip() for line in str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines()]
        cause = next((line for line in lines if line and not line.startswith("Exception encountered")), "")
        raise Untraceable(f"its call() does not run in a graph: {type(error).__name__}: {cause[:160]}") from error
    recording.outputs = _marked(recording.output_structure)
    if not recording.outputs or len(recording.outputs) != len(results_in(recording.output_structure)):
        raise Untraceable("it returns something else than dense tensors")
    for variable, value in state:
        recording.variables[value.ref()] = variable
        if scope.get_current_value(variable) is not value:
            recording.assigned[value.ref()] = scope.get_current_value(variable)
    own_ops = (op for op in recording.graph.get_operations() if op._id not in recorder.ops_of_layers)
    assigns_other_variables = len(scope.state_mapping) > len(set(map(id, variables)))
    recording.has_effects = (
        bool(recording.assigned or scope.losses or assigns_other_variables)
        or not remembered_tensors(block).keys() <= before.keys()
        or any(_has_an_effect(op) for op in own_ops)
    )
    return recording


def _has_an_effect(op: Any) -> bool:
    if "_gradient_op_type" in op.node_def.attr:
        # A custom gradient counts as an effect, except that of tf.nn.silu, which equals the ordinary gradient.
        return not any(factor.op.type == "Sigmoid" for factor in op.inputs[0].op.inputs)
    return op._is_stateful and op.type not in _WITHOUT_EFFECT


def is_traced(value: Any) -> bool:
    import tensorflow as tf

    return isinstance(value, tf.Tensor)


def _in_graph(value: Any) -> Any:
    import tensorflow as tf

    if isinstance(value, keras.Variable):
        return tf.convert_to_tensor(value.value)
    if isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        raise Untraceable("it hands on sparse or ragged tensors")
    return tf.identity(value) if isinstance(value, tf.__internal__.EagerTensor) else value


def _marked(structure: Any) -> list[Marked]:
    return [Marked(leaf, mask_on(leaf)) for leaf in tree.flatten(structure) if is_traced(leaf)]


def _watched(cls: type) -> type:
    def __call__(self: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["recorder"].call(self, functools.partial(cls.__call__, self), args, kwargs)

    return type(cls.__name__, (cls,), {"__call__": __call__, "__module__": cls.__module__})


class _Recorder:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.ops_of_layers: set[int] = set()
        self._is_inside_a_layer = False

    @contextlib.contextmanager
    def watching(self, layers: list[keras.Layer]) -> Iterator[None]:
        for layer in layers:
            vars(layer)["recorder"] = self
            layer.__class__ = _watched(type(layer))
        try:
            yield
        finally:
            for layer in layers:
                layer.__class__ = type(layer).__base__

    def call(self, layer: keras.Layer, own_call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        import tensorflow as tf

        if self._is_inside_a_layer:
            return own_call(*args, **kwargs)
        graph = self.recording.graph
        if tf.compat.v1.get_default_graph() is not graph:
            raise Untraceable(f"it calls {layer.name!r} inside a TensorFlow loop, condition or custom gradient")
        args, kwargs = tree.map_structure(_in_graph, (args, kwargs))
        given = {key: value for key, value in kwargs.items() if key != "training" and not _is_no_mask(key, value)}
        call = LayerCall(layer, (args, given), _marked((args, given)), kwargs.get("training"))
        first = graph.version + 1
        self._is_inside_a_layer = True
        try:
            # A scope of its own, so that the layer's assignments and losses do not count as the block's.
            with keras.StatelessScope():
                results = tree.map_structure(_fresh, own_call(*args, **kwargs))
        finally:
            self._is_inside_a_layer = False
        self.ops_of_layers.update(range(first, graph.version + 1))
        call.outputs = [Marked(leaf, mask_on(leaf) if is_traced(leaf) else None) for leaf in results_in(results)]
        self.recording.calls.append(call)
        return results


def _is_no_mask(key: str, value: Any) -> bool:
    return key.endswith("mask") and all(leaf is None for leaf in tree.flatten(value))


def _fresh(value: Any) -> Any:
    """A copy of the tensor and of its mask, so that a layer's output is distinct from all other tensors."""
    import tensorflow as tf

    value = _in_graph(value)
    if not is_traced(value):
        return value
    twin = tf.identity(value)
    if (mask := mask_on(value)) is not None:
        with_mask(twin, tf.identity(mask))
    return twin
