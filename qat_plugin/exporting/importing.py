"""From a frozen graph to the job that a writer gets. The writers never see Keras."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Job, Nesting
from qat_plugin.exporting.masks import MaskTrace, Seen, with_explicit_masks
from qat_plugin.exporting.signature import BatchSizes, Input
from qat_plugin.exporting.streaming import with_explicit_state
from qat_plugin.exporting.tf_graph import tracing_errors
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program, Value
from qat_plugin.layers.lookup import without_quantization
from qat_plugin.layers.wrapper import KernelWrapper, unwrapped
from qat_plugin.planning.floats import why_float
from qat_plugin.tracing.glue.sizes import BATCH_SIZES
from qat_plugin.tracing.graph import Graph, Node, Tensor, like, results_in, substitute
from qat_plugin.tracing.importing import Imported, op_of
from qat_plugin.tracing.inference import infer
from qat_plugin.tracing.keras_private import maker


def job_for(graph: Graph, batch_size: Any, input_shape: Any, **options: Any) -> Job:
    inputs = inputs_of(graph, batch_size, input_shape)
    return Job(
        name=graph.name,
        program=program_of(graph, inputs),
        inputs=inputs,
        output_names=output_names(graph),
        batch_sizes=None if batch_size is None else BatchSizes.parse(batch_size),
        input_nesting=_nesting(graph.input_structure),
        output_nesting=_nesting(graph.output_structure),
        float_reasons={
            node.name: "integer weights, float arithmetic" if isinstance(node.op, KernelWrapper) else why_float(node)
            for node in graph.layers()
            if node.op.weights
        },
        in_float=lambda: job_for(without_quantization(graph), batch_size, input_shape, **options),
        **options,
    )


def streaming(graph: Graph) -> Graph:
    return with_explicit_state(graph, output_names(graph))


def inputs_of(graph: Graph, batch_size: Any, input_shape: Any) -> list[Input]:
    batch = None if batch_size is None else BatchSizes.parse(batch_size).fixed
    names = [maker(tensor).name for tensor in graph.inputs]
    return [
        Input(
            name,
            (batch, *(None if isinstance(size, Sequence) else size for size in shape)),
            "float32" if "float" in tensor.dtype else tensor.dtype,
            tuple(tuple(size) for size in shape if isinstance(size, Sequence)),
        )
        for name, shape, tensor in zip(names, _shapes(graph, names, input_shape), graph.inputs, strict=True)
    ]


def _nesting(structure: Any) -> Nesting:
    keras_order = [id(tensor) for tensor in tree.flatten(structure)]
    tensorflow_order = [id(tensor) for tensor in tf.nest.flatten(structure)]
    is_kept = keras_order == tensorflow_order
    return Nesting(functools.partial(tree.pack_sequence_as, structure), tree.flatten, is_kept)


def program_of(graph: Graph, inputs: list[Input], *, reads_weights: bool = True) -> Program:
    """The graph as a program with the file's shapes, the weights, and each op's `call`."""
    with tracing_errors([spec.shape for spec in inputs]):
        is_plain = all(map(_is_plain, Imported(graph).program.nodes))
        specs, masks = ({}, {}) if is_plain else _traced(graph, inputs)
        shaped = _on_inputs(graph, inputs, _with_lost_sizes(graph, inputs, specs))
    imported = Imported(shaped, reads_weights=reads_weights)
    nodes = []
    made = set[Value]()
    for node, (call, instruction) in zip(graph.nodes, imported.instruction.items(), strict=True):
        instruction = replace(instruction, op=_with_call(instruction.op, call))
        nodes += with_explicit_masks(node, instruction, masks[node], made) if masks else [instruction]
    return Program(imported.program.inputs, imported.program.outputs, list(map(_with_fixed_sizes, nodes)))


def _with_fixed_sizes(node: Instruction) -> Instruction:
    """A block's reshape to free sizes is a plain one, once the file's inputs fix them."""
    if not (isinstance(node.op, ops.Rearrange) and node.op.is_reshape) or None in node.result.shape[1:]:
        return node
    sizes = [size or -1 for size in node.result.shape]
    op = ops.Reshape(origin=node.op.origin, call=lambda x: [tf.reshape(x, sizes)])
    return replace(node, op=op, inputs=node.inputs[:1])


def _is_plain(node: Instruction) -> bool:
    """Whether Keras declares the right shapes and types for its results, and it makes no mask."""
    return node.op.exact and node.is_float and not (isinstance(node.op, ops.Lookup) or node.op.masked)


def _traced(graph: Graph, inputs: list[Input]) -> tuple[dict[Tensor, tf.TensorSpec], dict[Node, Seen]]:
    """What the calls really return. Keras declares integers as floats, and a user's layer may declare wrongly."""
    found = {}
    masks = {}
    trace = MaskTrace()

    def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = zip(tree.flatten((node.args, node.kwargs)), tree.flatten((args, kwargs)), strict=True)
        arriving = trace.masks_on([tensor for declared, tensor in leaves if isinstance(declared, Tensor)])
        results = results_in(infer(node, args, kwargs))
        found.update({x: tf.TensorSpec(y.shape, y.dtype) for x, y in zip(node.outputs, results, strict=True)})
        masks[node] = Seen(arriving, trace.masks_on(results))
        return results

    specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in inputs]
    tf.function(lambda *tensors: graph.run(tensors, visit), autograph=False).get_concrete_function(*specs)
    return found, masks


def _with_lost_sizes(
    graph: Graph, inputs: list[Input], traced: dict[Tensor, tf.TensorSpec]
) -> dict[Tensor, tf.TensorSpec]:
    """TensorFlow leaves the -1 of a reshape unknown beside a free batch size. Traces on two fixed ones tell it."""
    lost = [x for x, spec in traced.items() if None in x.shape[1:] and not spec.shape[1:].is_fully_defined()]
    if not lost or any(spec.shape[0] or None in spec.shape[1:] for spec in inputs):
        return traced
    first, second = (
        _traced(graph, [replace(spec, shape=(size, *spec.shape[1:])) for spec in inputs])[0] for size in BATCH_SIZES
    )
    return traced | {x: first[x].most_specific_common_supertype([second[x]]) or traced[x] for x in lost}


def _on_inputs(graph: Graph, inputs: list[Input], traced: dict[Tensor, tf.TensorSpec]) -> Graph:
    tensors = {
        tensor: keras.Input(batch_shape=spec.shape, dtype=spec.dtype, name=spec.name)
        for tensor, spec in zip(graph.inputs, inputs, strict=True)
    }
    nodes = []
    for node in graph.nodes:
        call = node.reading(tensors)
        results = node.outputs
        specs = [traced[tensor] for tensor in node.outputs if tensor in traced]
        has_traced_shapes = specs and all(spec.shape.rank and spec.shape[1:].is_fully_defined() for spec in specs)
        if isinstance(op := op_of(call), ops.Einsum):
            results = [Tensor(op.result_shape(call.inputs[0].shape))]
        elif not has_traced_shapes and _input_shapes(call) != _input_shapes(node):
            results = results_in(node.op.compute_output_spec(*call.args, **call.kwargs))
        outputs = list(map(_as_traced, results, specs)) if specs else list(map(like, results))
        tensors.update(zip(node.outputs, outputs, strict=True))
        nodes.append(replace(call, outputs=outputs))
    sources, results = substitute((graph.inputs, graph.outputs), tensors)
    return Graph(graph.name, sources, results, graph.output_names, nodes)


def _input_shapes(node: Node) -> list[Any]:
    return [tensor.shape for tensor in node.inputs]


def _as_traced(declared: Tensor, traced: tf.TensorSpec) -> Tensor:
    """The traced shape and type. Sizes that TensorFlow does not know come from Keras, except the batch size."""
    shape = declared.shape if traced.shape.rank is None else tuple(traced.shape)
    if len(shape) == declared.ndim:
        known = (own if size is None else size for size, own in zip(shape[1:], declared.shape[1:], strict=True))
        shape = (*shape[:1], *known)
    return Tensor(shape, traced.dtype.name)


def _with_call(op: ops.Op, node: Node) -> ops.Op:
    if isinstance(op, ops.Weighted) and not isinstance(op, ops.SelfContained):
        function = getattr(unwrapped(node.op), "activation", None)
        activation = op.activation and replace(op.activation, call=lambda x: [function(x)])  # type: ignore[misc]
        op = replace(op, activation=activation, exact=op.exact and "float" in node.inputs[0].dtype)
    return replace(op, call=_call_of(node))


def _call_of(node: Node) -> Callable[..., list[Any]]:
    def call(*tensors: Any, kernel: Any = None) -> list[Any]:
        args, kwargs = substitute((node.args, node.kwargs), dict(zip(node.inputs, tensors, strict=True)))
        if kernel is not None:
            return results_in(node.op.call_with_kernel(kernel, *args, **kwargs))
        if type(node.op).__name__ in ("Argmax", "Argmin") and not isinstance(node.op, keras.Layer):
            return [_position_of_extreme(node.op, args[0])]
        if type(node.op).__name__ == "Pad" and getattr(node.op, "mode", "") == "symmetric":
            return [_padded_symmetrically(node.op, args[0])]
        return results_in(infer(node, args, kwargs))

    return call


def _padded_symmetrically(op: Any, x: Any) -> Any:
    """tf2onnx writes TensorFlow's op in nodes that TensorRT lacks."""
    for axis, (before, after) in enumerate(np.broadcast_to(op.pad_width, (x.shape.rank, 2)).tolist()):
        parts = [slice(None)]
        if before:
            parts.insert(0, slice(before - 1, None, -1))
        if after:
            parts.append(slice(-1, -after - 1, -1))
        earlier_axes = [slice(None)] * axis
        x = tf.concat([x[(*earlier_axes, part)] for part in parts], axis)
    return x


def _position_of_extreme(op: Any, x: Any) -> Any:
    """Keras's argmax and argmin mend negative zeros with bit casts, which ONNX lacks."""
    find = tf.argmax if type(op).__name__ == "Argmax" else tf.argmin
    if op.axis is None:
        position = find(tf.reshape(x, [-1]), 0, tf.int32)
        return tf.reshape(position, [1] * x.shape.rank if op.keepdims else [])
    positions = find(x, op.axis, tf.int32)
    return tf.expand_dims(positions, op.axis) if op.keepdims else positions


def _shapes(graph: Graph, names: list[str], given: Any) -> list[tuple[Any, ...]]:
    shapes = {name: tuple(tensor.shape[1:]) for name, tensor in zip(names, graph.inputs, strict=True)}
    if given is not None and not isinstance(given, Mapping):
        if len(set(shapes.values())) > 1:
            raise QATError(f"The model has several inputs, so input_shape must be a dict with keys from {names}.")
        given = dict.fromkeys(names, given)
    for name, shape in (given or {}).items():
        if name not in shapes:
            raise QATError(f"input_shape names {name!r}, but the model's inputs are {names}.")
        fits = isinstance(shape, Sequence) and len(shape) == len(shapes[name])
        if not fits or any(own not in (None, size) for own, size in zip(shapes[name], shape, strict=True)):
            raise QATError(f"input_shape {shape} does not fit {name!r}, which is {shapes[name]} less its batch axis.")
        ranges = [size for size in shape if isinstance(size, Sequence)]
        if not all(len(size) == 3 and 1 <= size[0] <= size[1] <= size[2] for size in ranges):
            raise QATError(f"A range in input_shape is a rising (min, opt, max), but got {shape}.")
        shapes[name] = tuple(shape)
    return list(shapes.values())


def output_names(graph: Graph) -> list[str]:
    """Dict keys where the model returns a dict, and otherwise Keras's output names."""
    paths = [path for path, _ in tree.flatten_with_path(graph.output_structure)]
    taken = [maker(tensor).name for tensor in graph.inputs]
    names = list[str]()
    for index, path in enumerate(paths):
        if any(isinstance(part, str) for part in path):
            stem = "_".join(map(str, path))
        else:
            stem = graph.output_names[index] if graph.output_names else f"output_{index}"
        names.append(f"{stem}_{index}" if stem in names or stem in taken else stem)
    return names
