"""Trace into a subclassed layer or model, but only where the trace provably computes the same."""

import inspect
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph, Node, Tensor, is_tensor, mask_of, stand_ins, substitute, tensors_in
from qat_plugin.tracing.history import recorded_graph
from qat_plugin.tracing.keras_private import calls_of, own_variables
from qat_plugin.tracing.penalties import adds_a_loss


class Untraceable(Exception):
    """The message completes the sentence "... cannot be traced, because"."""


def open_block(node: Node, *, with_effects: bool = False) -> Graph:
    """The calls that the node's layer makes, on stand-ins for the node's inputs.

    `with_effects` also asks that the block keeps no tensor for later, and calls no layer for its loss alone.
    """
    block = node.op
    if own_variables(block):
        raise Untraceable("it has weights of its own beside its layers")
    if block.activity_regularizer is not None:
        raise Untraceable("it has an activity regularizer")
    # The block's code runs on a copy, so whatever it records or counts leaves the caller's alone.
    copier = Copier(dtype="float32", share_weights=True, in_float=True)
    scratch = replace(node, op=copier(block))
    remembered = remembered_tensors(scratch.op)
    earlier_calls = _call_count(copier)
    training = _record(scratch, True)
    inference = _record(scratch, False)
    needed = sum(isinstance(call.op, keras.Layer) for call in (*training.nodes, *inference.nodes))
    remembers = not remembered_tensors(scratch.op).keys() <= remembered.keys()
    has_idle_calls = _call_count(copier) - earlier_calls > needed
    if (with_effects and (remembers or has_idle_calls)) or (has_idle_calls and adds_a_loss(block)):
        raise Untraceable("its call() does more than compute its outputs")
    has_other_structure = with_effects and output_paths(training) != output_paths(inference)
    if has_other_structure or len(training.outputs) != len(inference.outputs):
        raise Untraceable("it returns other outputs in training than in inference")
    if len(training.nodes) > len(inference.nodes):
        # `if training: x = dropout(x)` is what dropout does anyway. The comparison below rules out the rest.
        dropouts = [call for call in training.nodes if isinstance(call.op, keras.layers.Dropout)]
        if len(training.nodes) - len(inference.nodes) <= len(dropouts):
            training = inference = training.with_nodes([replace(call, training=None) for call in training.nodes])
    if [type(call.op) for call in training.nodes] != [type(call.op) for call in inference.nodes]:
        raise Untraceable("its call() makes different calls in training and in inference")
    modes = [(a.training, b.training) for a, b in zip(training.nodes, inference.nodes, strict=True)]
    if any(pair in ((False, True), (False, None), (None, True)) for pair in modes):
        raise Untraceable("it passes a `training` of its own making to its layers")
    for index, mode in enumerate((True, False)):
        calls = [replace(call, training=pair[index]) for call, pair in zip(inference.nodes, modes, strict=True)]
        _compare(scratch, inference.with_nodes(calls), mode)
    originals = copier.originals()
    return inference.with_nodes(
        [
            replace(call, op=originals.get(id(call.op), call.op), training=a if a == b else None)
            for call, (a, b) in zip(inference.nodes, modes, strict=True)
        ]
    )


def output_paths(graph: Graph) -> list[Any]:
    return [path for path, _ in tree.flatten_with_path(graph.output_structure)]


def remembered_tensors(block: keras.Layer) -> dict[int, Any]:
    """The tensors stored in the block's attributes, by id."""
    values = list(vars(block).values())
    values += [item for value in values if isinstance(value, list | tuple) for item in value]
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    return {id(value): value for value in values if is_tensor(value)}


def _call_count(copier: Copier) -> int:
    return sum(len(calls_of(layer)) for layer in copier.layers())


def _record(node: Node, training: bool) -> Graph:
    block = node.op
    parameters = inspect.signature(block.call).parameters
    masked = any(mask_of(tensor) is not None for tensor in node.inputs)
    own_masks = type(block).compute_mask.__qualname__ != "Layer.compute_mask"
    takes_masks = any(name == "mask" or name.endswith("_mask") for name in parameters)
    if own_masks or (masked and takes_masks):
        raise Untraceable("it handles Keras masks itself")
    args, kwargs = stand_ins((node.args, node.kwargs))
    inputs = tensors_in((args, kwargs))
    if "training" in parameters:
        kwargs = {**kwargs, "training": training}
    try:
        with keras.StatelessScope(collect_losses=True) as scope:
            outputs = block.call(*args, **kwargs)
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        raise Untraceable(
            "its call() uses more than layers and keras.ops on whole tensors, such as tf.* functions, add_loss "
            f"or the batch size ({type(error).__name__}: {lines[0][:160]})"
        ) from error
    if scope.state_mapping or scope.losses:
        raise Untraceable("its call() draws random numbers, changes variables or adds a loss")
    if not all(isinstance(leaf, Tensor) for leaf in tree.flatten(outputs)):
        raise Untraceable("it returns something that does not depend on its inputs")
    if masked and block.supports_masking and any(mask_of(t) is None for t in tree.flatten(outputs)):
        raise Untraceable("it passes on a Keras mask that its layers drop")
    body = recorded_graph(inputs, outputs)
    if any(isinstance(x, keras.Variable) for call in body.nodes for x in tree.flatten((call.args, call.kwargs))):
        raise Untraceable("its call() reads a layer's weights directly")
    return body


def _compare(node: Node, body: Graph, training: bool) -> None:
    """Check the trace against the block. The weights are perturbed, to expose one that was traced as a constant."""

    class Replay(keras.Layer):
        def call(self, inputs: Any) -> Any:
            def visit(call: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                mode = {} if call.training is None else {"training": call.training}
                return call.op(*args, **kwargs, **mode)

            return body.run(inputs, visit)

    examples = {tensor: _example(tensor, seed) for seed, tensor in enumerate(node.inputs)}
    args, kwargs = substitute((node.args, node.kwargs), examples)
    moved = [(v, v * 1.0625 + 2**-8) for v in node.op.weights if "float" in v.dtype]
    try:
        with keras.StatelessScope(moved):
            expected = tree.flatten(node.op(*args, **kwargs, training=training))
        with keras.StatelessScope(moved):
            actual = Replay(dtype="float32")([examples[t] for t in node.inputs], training=training)
    except Exception as error:
        raise Untraceable(f"it does not run on a trial input ({type(error).__name__})") from error
    for pair in zip(actual, expected, strict=True):
        ours, theirs = map(ops.convert_to_numpy, pair)
        tolerance = 1e-5 * np.abs(np.nan_to_num(theirs * 1.0)).max(initial=0)
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, 1e-4, tolerance, equal_nan=True):
            raise Untraceable(f"its trace gives other results in {'training' if training else 'inference'}")


def _example(tensor: Tensor, seed: int) -> Any:
    shape = [size or (32 if axis else 2) for axis, size in enumerate(tensor.shape)]
    values = np.random.default_rng(seed).normal(size=shape)
    if "float" in tensor.dtype:
        return ops.convert_to_tensor(values.astype("float32"))
    return ops.cast(values > -1, tensor.dtype)
