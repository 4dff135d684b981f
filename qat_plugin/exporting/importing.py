"""From a frozen graph to the job that a writer gets. Behind this, nothing knows Keras."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Job, Nesting
from qat_plugin.exporting.signature import BatchSizes, Input
from qat_plugin.exporting.tf_graph import tracing_errors
from qat_plugin.frontend.graph import Graph, Node, Tensor, like, mask_of, substitute
from qat_plugin.frontend.history import maker
from qat_plugin.frontend.importing import Imported, is_foreign, op_of
from qat_plugin.frontend.inference import infer
from qat_plugin.frontend.masks import heeds_masks, in_place_of, makes_masks
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program, Shape, Value
from qat_plugin.layers.lookup import without_quantization
from qat_plugin.layers.wrapper import KernelWrapper, unwrapped
from qat_plugin.planning.floats import why_float

# These compute the same with a mask, and hand it on as it is.
_BLIND_TO_MASKS = ops.Quantize, ops.Weighted, ops.Pointwise, ops.Affine, ops.PRelu, ops.Identity


def job_for(graph: Graph, batch_size: Any, input_shape: Any, **options: Any) -> Job:
    inputs = inputs_of(graph, batch_size, input_shape)
    return Job(
        name=graph.name,
        program=_program(_on_inputs(graph, inputs)),
        inputs=inputs,
        output_names=_output_names(graph, [spec.name for spec in inputs]),
        batch_sizes=None if batch_size is None else BatchSizes.parse(batch_size),
        input_nesting=_nesting(graph.input_structure),
        output_nesting=_nesting(graph.output_structure),
        copy_mask=in_place_of,
        float_reasons={
            node.name: "integer weights, float arithmetic" if isinstance(node.op, KernelWrapper) else why_float(node)
            for node in graph.layers()
            if node.op.weights
        },
        in_float=lambda: job_for(without_quantization(graph), batch_size, input_shape, **options),
        **options,
    )


def inputs_of(graph: Graph, batch_size: Any, input_shape: Any) -> list[Input]:
    batch = None if batch_size is None else BatchSizes.parse(batch_size).fixed
    names = [maker(tensor).name for tensor in graph.inputs]
    return [
        Input(name, (batch, *shape), "float32" if "float" in tensor.dtype else tensor.dtype)
        for name, shape, tensor in zip(names, _shapes(graph, names, input_shape), graph.inputs, strict=True)
    ]


def _nesting(structure: Any) -> Nesting:
    is_kept = list(map(id, tree.flatten(structure))) == list(map(id, tf.nest.flatten(structure)))
    return Nesting(functools.partial(tree.pack_sequence_as, structure), tree.flatten, is_kept)


def _on_inputs(graph: Graph, inputs: list[Input]) -> Graph:
    """The graph with the shapes that it has in the file."""
    tensors = {
        tensor: keras.Input(batch_shape=spec.shape, dtype=spec.dtype, name=spec.name)
        for tensor, spec in zip(graph.inputs, inputs, strict=True)
    }
    nodes = []
    with tracing_errors([spec.shape for spec in inputs]):
        for node in graph.nodes:
            call, results = node.reading(tensors), node.outputs
            if [tensor.shape for tensor in call.inputs] != [tensor.shape for tensor in node.inputs]:
                results = tree.flatten(node.op.compute_output_spec(*call.args, **call.kwargs))
            op = op_of(call)
            if isinstance(op, ops.Einsum):
                results = [Tensor(op.result_shape(call.inputs[0].shape))]
            is_masked = any(mask_of(tensor) is not None for tensor in call.inputs)
            if is_foreign(unwrapped(node.op)) and not op.exact and not is_masked:
                results = list(map(_as_traced, results, _traced_results(call)))
            outputs = [like(new, mask_of(old) is not None) for old, new in zip(node.outputs, results, strict=True)]
            tensors.update(zip(node.outputs, outputs, strict=True))
            nodes.append(replace(call, outputs=outputs))
    sources, results = substitute((graph.inputs, graph.outputs), tensors)
    return Graph(graph.name, sources, results, graph.output_names, nodes)


def _traced_results(node: Node) -> list[Any]:
    """The user's own code need not return what it says, and our ops go by the shapes."""
    specs = [tf.TensorSpec(x.shape, "float32" if "float" in x.dtype else x.dtype) for x in node.inputs]
    return tf.function(_call_of(node), autograph=False).get_concrete_function(*specs).structured_outputs


def _as_traced(declared: Tensor, traced: Any) -> Tensor:
    shape = declared.shape if traced.shape.rank is None else tuple(traced.shape)
    if len(shape) == declared.ndim:
        shape = tuple(own if size is None else size for size, own in zip(shape, declared.shape, strict=True))
    return Tensor(shape, traced.dtype.name)


def _program(graph: Graph) -> Program:
    """With weights, with each op's `call`, and with the masks that Keras passes along unseen."""
    imported = Imported(graph, reads_weights=True)
    values: dict[Value, Value] = {value: value for value in imported.program.inputs}
    nodes = []
    for node, instruction in imported.instruction.items():
        inputs = [values[value] for value in instruction.inputs]
        op, mask = _with_call(instruction.op, node), next((value.mask for value in inputs if value.mask), None)
        if mask and heeds_masks(node.op) and not isinstance(op, _BLIND_TO_MASKS):
            op = replace(op, exact=False)
        for tensor, value in zip(node.outputs, instruction.outputs, strict=True):
            if op.exact:
                values[value] = replace(value, mask=mask if heeds_masks(node.op) else None)
            else:
                may_have_one = (mask and heeds_masks(node.op)) or mask_of(tensor) is not None or makes_masks(node.op)
                values[value] = replace(value, mask=object() if may_have_one else None)
        nodes.append(Instruction(node.name, op, inputs, [values[value] for value in instruction.outputs]))
    return Program(imported.program.inputs, [values[value] for value in imported.program.outputs], nodes)


def _with_call(op: ops.Op, node: Node) -> ops.Op:
    if isinstance(op, ops.Weighted):
        function = getattr(unwrapped(node.op), "activation", None)
        activation = op.activation and replace(op.activation, call=lambda x: [function(x)])  # type: ignore[misc]
        op = replace(op, activation=activation, exact=op.exact and "float" in node.inputs[0].dtype)
    return replace(op, call=_call_of(node))


def _call_of(node: Node) -> Callable[..., list[Any]]:
    def call(*tensors: Any, kernel: Any = None) -> list[Any]:
        args, kwargs = substitute((node.args, node.kwargs), dict(zip(node.inputs, tensors, strict=True)))
        if kernel is not None:
            return tree.flatten(node.op.call_with_kernel(kernel, *args, **kwargs))
        if type(node.op).__name__ in ("Argmax", "Argmin") and not isinstance(node.op, keras.Layer):
            return [_position_of_extreme(node.op, args[0])]
        return tree.flatten(infer(node, args, kwargs))

    return call


def _position_of_extreme(op: Any, x: Any) -> Any:
    """Keras's argmax and argmin mend negative zeros with bit casts, which ONNX lacks."""
    find = tf.argmax if type(op).__name__ == "Argmax" else tf.argmin
    if op.axis is None:
        return tf.reshape(find(tf.reshape(x, [-1]), 0, tf.int32), [1] * x.shape.rank * op.keepdims)
    positions = find(x, op.axis, tf.int32)
    return tf.expand_dims(positions, op.axis) if op.keepdims else positions


def _shapes(graph: Graph, names: list[str], given: Any) -> list[Shape]:
    shapes = {name: tuple(tensor.shape[1:]) for name, tensor in zip(names, graph.inputs, strict=True)}
    if given is not None and not isinstance(given, Mapping):
        if len(names) > 1:
            raise QATError(f"The model has several inputs, so input_shape must be a dict with keys from {names}.")
        given = {names[0]: given}
    for name, shape in (given or {}).items():
        if name not in shapes:
            raise QATError(f"input_shape names {name!r}, but the model's inputs are {names}.")
        fits = isinstance(shape, Sequence) and len(shape) == len(shapes[name])
        if not fits or any(own not in (None, size) for own, size in zip(shapes[name], shape, strict=True)):
            raise QATError(f"input_shape {shape} does not fit {name!r}, which is {shapes[name]} less its batch axis.")
        shapes[name] = tuple(shape)
    return list(shapes.values())


def _output_names(graph: Graph, taken: list[str]) -> list[str]:
    """Dict keys where the model returns a dict, and otherwise Keras's output names."""
    paths = [path for path, _ in tree.flatten_with_path(graph.output_structure)]
    names: list[str] = []
    for index, path in enumerate(paths):
        if any(isinstance(part, str) for part in path):
            stem = "_".join(map(str, path))
        else:
            stem = graph.output_names[index] if graph.output_names else f"output_{index}"
        names.append(f"{stem}_{index}" if stem in names or stem in taken else stem)
    return names
