"""Have TensorFlow's converter write the instructions that no emitter does, and splice its ops into our file."""

import graphlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.errors import DeviceError, QATError, some
from qat_plugin.exporting.job import Job
from qat_plugin.exporting.leftovers import Leftover, function_of
from qat_plugin.exporting.litert.flatbuffer import OP_NAMES, Builder, Tensor, subgraph_options
from qat_plugin.exporting.litert.new_axes import with_axes_added_by_their_own_op
from qat_plugin.exporting.litert.signs import with_signs_by_extremes
from qat_plugin.process_settings import shared_by_threads

# 16-bit values come as int32, which every op that moves values takes.
_OF_QVALUES = schema.TensorType.INT8, schema.TensorType.INT32


def convert(
    job: Job, builder: Builder, leftovers: Sequence[Leftover], tensors: Mapping[str, Tensor], exposed: Iterable[Tensor]
) -> None:
    """`tensors` has our tensor for each name in `leftovers`. `exposed` are those read from outside the file.

    The converter sees only floats. Where we feed one of its ops quantized values, that op only moves or compares them,
    so its results get the same scale and zero point.
    """
    read = {index for op in builder.graph.operators for index in op.inputs} | {tensor.index for tensor in exposed}
    wanted = [name for each in leftovers for name in each.outputs if tensors[name].index in read]
    function, given = function_of(job, leftovers, wanted, any_op=True)
    model = _converted(function, [each.node.name for each in leftovers])
    main = model.subgraphs[0]
    ours = builder.graph
    by_name = {main.tensors[index].name.decode(): index for index in (*main.inputs, *main.outputs)}
    places = {
        by_name[theirs.op.name]: tensors[name].index
        for theirs, name in zip(function.inputs, given, strict=True)
        if theirs.op.name in by_name
    }
    copies = []
    for index, name in zip(main.outputs, wanted, strict=True):
        buffer = main.tensors[index].buffer
        is_constant = buffer and model.buffers[buffer].data is not None
        if index in places or is_constant:
            copies.append((index, tensors[name]))
        else:
            places[index] = tensors[name].index
    for subgraph in model.subgraphs:
        for tensor in subgraph.tensors:
            data = model.buffers[tensor.buffer].data
            tensor.buffer = builder.buffer(b"" if data is None else data.tobytes())
    for index, tensor in enumerate(main.tensors):
        if index not in places:
            places[index] = len(ours.tensors)
            ours.tensors.append(tensor)
    for op in main.operators:
        op.inputs = [places.get(index, index) for index in op.inputs]
        op.outputs = [places.get(index, index) for index in op.outputs]
    for subgraph in model.subgraphs:
        for op in subgraph.operators:
            opcode = model.operatorCodes[op.opcodeIndex]
            name = OP_NAMES[max(opcode.builtinCode, opcode.deprecatedBuiltinCode)]
            version = opcode.version
            if subgraph is main and _propagate_quantization(ours.tensors, op):
                version = max(version, builder.version_of(ours, op, name))
            builder.set_opcode(subgraph, op, name, version)
            for key, index in subgraph_options(op).items():
                setattr(op.builtinOptions, key, index + len(builder.subgraphs))
    ours.operators += main.operators
    builder.subgraphs += model.subgraphs[1:]
    for index, result in copies:
        builder.copy(Tensor(places[index], result.shape, result.kind), result)
    _put_in_order(ours)


def _is_useful(record: logging.LogRecord) -> bool:
    """The converter asks for an argument that is ours to give, and that a function of constants does not need."""
    return "trackable_obj" not in record.getMessage()


@shared_by_threads
def _without_useless_log() -> Iterator[None]:
    logging.getLogger("absl").addFilter(_is_useful)
    yield
    logging.getLogger("absl").removeFilter(_is_useful)


@_without_useless_log()
def convert_function(function: Any) -> bytes:
    function = with_signs_by_extremes(with_axes_added_by_their_own_op(function))
    return tf.lite.TFLiteConverter.from_concrete_functions([function]).convert()


def _converted(function: Any, names: list[str]) -> Any:
    try:
        return schema.ModelT.InitFromPackedBuf(convert_function(function))
    except Exception as error:
        cause = next((line for line in str(error).splitlines() if "error" in line), str(error))
        names = [name for name in dict.fromkeys(names) if f'"{name}/' in str(error)] or names
        is_loop = "TensorList" in str(error)
        remedy = "A loop needs batch_size" if is_loop else "Take them out of the model"
        raise (QATError if is_loop else DeviceError)(
            f"TensorFlow's converter cannot write the float layers ({some(names)}): {cause[-300:]}. {remedy}, or "
            'use target="onnxruntime".'
        ) from error


def _propagate_quantization(tensors: list[Any], op: Any) -> bool:
    """Whether the op reads quantized values. If so, its float results get their type, scale and zero point."""
    integers = [tensors[index] for index in op.inputs if index >= 0 and tensors[index].type in _OF_QVALUES]
    quantized = [tensor for tensor in integers if tensor.quantization and tensor.quantization.scale is not None]
    if not quantized:
        return False
    for index in op.outputs:
        result = tensors[index]
        if result.type == schema.TensorType.FLOAT32:
            result.type = quantized[0].type
            result.quantization = quantized[0].quantization
    return True


def _put_in_order(graph: Any) -> None:
    writer = {tensor: index for index, op in enumerate(graph.operators) for tensor in op.outputs}
    sources = {index: [writer[x] for x in op.inputs if x in writer] for index, op in enumerate(graph.operators)}
    graph.operators = [graph.operators[index] for index in graphlib.TopologicalSorter(sources).static_order()]
