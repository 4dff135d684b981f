"""Accept a user's model: check it, and trace it as deeply as the rules ask."""

import contextlib
from collections.abc import Container
from dataclasses import replace
from typing import Any

import keras
from keras import tree

from qat_plugin.decompose.attention import consume_masks
from qat_plugin.decompose.splitting import Splitter
from qat_plugin.errors import QATError
from qat_plugin.layers.lookup import layers_of
from qat_plugin.planning.floats import is_users_block
from qat_plugin.planning.settings import Settings
from qat_plugin.planning.support import Target
from qat_plugin.tracing.blocks import Untraceable, open_block
from qat_plugin.tracing.bodies import BodyReader, has_no_call, models_in
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph, Kept, Node
from qat_plugin.tracing.importing import holds_kernels, is_unknown, op_of
from qat_plugin.tracing.keras_private import sublayers
from qat_plugin.tracing.penalties import adds_a_loss
from qat_plugin.tracing.registry import Recorded, with_reason
from qat_plugin.tracing.tasks import is_task
from qat_plugin.tracing.tracer import functional_of, inlined_model, trace, trace_call, trace_whole


def check_model(model: Any, keep_class: bool | None = None) -> None:
    if not isinstance(model, keras.Model):
        raise QATError(
            f"quantize takes a Keras model, but got a {type(model).__name__}. Open a file with "
            "qat_plugin.load_model(path); put a single layer in a keras.Sequential."
        )
    if has_no_call(model) and keep_class is False:
        raise QATError(
            f"The model {model.name!r} has no call(), so there is no Functional model to make of it. Leave out "
            "keep_class=False, and the models inside it are quantized."
        )
    if not (model.built or has_no_call(model)):
        raise QATError(
            f"The model {model.name!r} is not built, so it has no weights yet. "
            "Start it with keras.Input(shape), or call it on one batch."
        )
    for layer in layers_of(model, keras.Layer):
        if getattr(layer, "quantization_mode", None):
            raise QATError(f"Layer {layer.name!r} was already quantized by Keras. Start from the float model.")
    check_finite(model)


def check_finite(model: keras.Model) -> None:
    for variable in model.weights:
        if "float" in variable.dtype and not keras.ops.all(keras.ops.isfinite(variable.value)):
            raise QATError(
                f"The weight {variable.path!r} holds NaN or infinity. Go back to a checkpoint from before "
                "training diverged."
            )


def trace_for_quantizing(
    model: keras.Model, settings: Settings, target: Target, example: Any = None, keep_class: bool = False
) -> Graph:
    """`example` has the shapes and types of the inputs, which a subclassed model does not state."""
    opener = _Opener(settings, target)
    graph = _traced(model, opener, example, keep_class)
    if staying := _with_unread_losses(opener.seen, graph):
        opener = _Opener(settings, target, staying)
        graph = _traced(model, opener, example, keep_class)
    nodes = [replace(node, declared={**node.declared, **opener.reasons}) for node in graph.nodes]
    return consume_masks(graph.with_nodes(nodes))


def _traced(model: keras.Model, opener: "_Opener", example: Any, keep_class: bool) -> Graph:
    if (functional := functional_of(model)) is None:
        return _trace_subclass(model, opener, example, keep_class)
    return trace_whole(Node("", model, (functional.input,), {}), opener) if keep_class else trace(model, opener)


def _with_unread_losses(seen: list[Node], graph: Graph) -> set[keras.Layer]:
    """The nested models and blocks that add a loss on the way to a result which nothing reads, and a graph drops."""
    read = {tensor for node in graph.nodes for tensor in node.outputs}
    unread = (node for node in seen if node.parents and read.isdisjoint(node.outputs) and adds_a_loss(node.op))
    wholes = (node.parents[0] for node in unread)
    return {whole.op for whole in wholes if not whole.kept and (inlined_model(whole) or is_users_block(whole))}


def _trace_subclass(model: keras.Model, opener: "_Opener", example: Any, keep_class: bool) -> Graph:
    if has_no_call(model):
        inputs = [_own_inputs(inner) for inner in models_in(model)]
        return trace_whole(Node("", model, (inputs,), {}), opener)
    inputs = _inputs_of(model, example)
    with contextlib.suppress(Untraceable):
        if not keep_class:
            return trace_call(model, inputs, open_block(Node(model.name, model, (inputs,), {})), opener)
    try:
        return trace_whole(Node("", model, (inputs,), {}), opener)
    except Untraceable as reason:
        raise QATError(
            f"The model {model.name!r} ({type(model).__name__}) cannot be traced, because {reason}. Mend that, or "
            "quantize the models inside it one by one."
        ) from reason


class _Opener:
    """Inlines a block if Keras's own trace shows what it computes. Otherwise it stays, as do the blocks inside it."""

    def __init__(self, settings: Settings, target: Target, staying: Container[keras.Layer] = ()) -> None:
        self._settings, self._split, self._read = settings, Splitter(), BodyReader()
        self._all_integer = target.integer_only
        self._staying = staying
        self.reasons: Recorded = {}
        self.seen: list[Node] = []

    def __call__(self, node: Node) -> Graph | None:
        if not node.name:
            return self._kept(node)
        if not isinstance(node.op, keras.Layer):
            return None
        self.seen.append(node)
        stays = node.op in self._staying or bool(node.parents and node.parents[-1].kept)
        if inlined_model(node) is not None:
            return self._kept(node) if stays else None
        if (scheme := self._settings.scheme_for(node)) is None:
            return None
        if not is_users_block(node):
            wants_integers = self._all_integer and scheme.activation_bits is not None
            return self._split(node) or self._kept_if_that_helps(node, wants_integers)
        try:
            return self._kept(node) if stays else self._apart_or_kept(node)
        except Untraceable as reason:
            self.reasons = with_reason(self.reasons, type(node.op), str(reason))
            return None

    def _kept_if_that_helps(self, node: Node, wants_integers: bool) -> Graph | None:
        """Keep an unknown layer with weights as a block, if it has kernels inside or only ops that LiteRT has."""
        is_a_part = any(parent.kept for parent in node.parents) and not node.parents[-1].kept
        has_a_loop = any(isinstance(layer, keras.layers.RNN) for layer in sublayers(node.op))
        if is_a_part or has_a_loop or not (node.op.weights and is_unknown(node)):
            return None
        with contextlib.suppress(Untraceable):
            if holds_kernels(node):
                return self._kept(node)
            # A kernel of its own is quantized only once `register_layer` has named it.
            graph = self._read(node).graph if wants_integers else None
            if graph and graph.nodes and all(map(_is_known_or_fixed, graph.nodes)):
                node.kept = Kept(graph)
                return graph
        return None

    def _apart_or_kept(self, node: Node) -> Graph:
        try:
            return open_block(node)
        except Untraceable:
            # Inside a layer that is itself split within a kept block, no layer is left that could hold quantizers.
            if any(parent.kept for parent in node.parents):
                raise
        return self._kept(node)

    def _kept(self, node: Node) -> Graph:
        graph = self._read(node).graph
        if node.name and inlined_model(node) is None and not any(map(holds_kernels, graph.nodes)):
            raise Untraceable("it calls none of its layers with a kernel at inference")
        node.kept = Kept(graph)
        return graph


def _is_known_or_fixed(node: Node) -> bool:
    return len(op_of(node).read_for_sizes) == len(node.inputs) or (bool(node.key) and not holds_kernels(node))


def _own_inputs(model: keras.Model) -> Any:
    """Symbolic inputs for a model inside one without `call`, or None if their shapes are unknown."""
    if (functional := functional_of(model)) is not None:
        return tree.map_structure(lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype), functional.input)
    return _inputs_of(model, None) if model.built and "input_shape" in (model.get_build_config() or {}) else None


def _inputs_of(model: keras.Model, example: Any) -> Any:
    def free_batch(shape: Any, dtype: str = "float32") -> Any:
        return keras.Input(tuple(shape)[1:], dtype=dtype.replace("float64", "float32"))

    if example is not None:
        inputs = tree.map_structure(lambda x: free_batch(x.shape, keras.backend.standardize_dtype(x.dtype)), example)
    elif (shape := (model.get_build_config() or {}).get("input_shape")) is not None:
        inputs = tree.map_shape_structure(free_batch, shape)
    else:
        raise QATError(f"The subclassed model {model.name!r} does not say what it takes. Pass calibration_data.")
    if isinstance(inputs, dict) and not any(map(tree.is_nested, inputs.values())):
        return {key: keras.Input(t.shape[1:], dtype=t.dtype, name=key) for key, t in inputs.items()}
    return inputs


def keeps_class_by_default(model: keras.Model, example: Any) -> bool:
    """Whether a Functional model would lose its loss, a step, outputs that it has in training, or a task's methods."""
    steps = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")
    has_own_steps = any(getattr(type(model), name) is not getattr(keras.Model, name) for name in steps)
    if has_own_steps or has_no_call(model) or is_task(model):
        return True
    if functional_of(model) is not None:
        return False
    inputs, scratch = _inputs_of(model, example), Copier(share_weights=True)(model)

    def outputs(training: bool) -> list[Any]:
        found = tree.flatten_with_path(scratch(inputs, training=training))
        return [(path, getattr(output, "shape", None)) for path, output in found]

    # What does not run here is left to the trace, whose error says more.
    with contextlib.suppress(Exception):
        return outputs(True) != outputs(False)
    return False
