"""From a program to an ONNX model."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from qat_plugin.exporting.job import Job
from qat_plugin.exporting.leftovers import Leftover
from qat_plugin.exporting.onnx import decoding, fusion, rounded_rows
from qat_plugin.exporting.onnx.builder import Builder, Tensor, plain_order
from qat_plugin.exporting.onnx.converter import convert
from qat_plugin.exporting.onnx.declared_kernels import insert_qvalues
from qat_plugin.exporting.onnx.large import move_out_if_large
from qat_plugin.exporting.onnx.protos import in_order, rename, walk
from qat_plugin.exporting.onnx.table import DECODING, ROWS, SELF_CONTAINED
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program, Value
from qat_plugin.lowering.biases import integer_biases
from qat_plugin.lowering.einsum import flat_rows
from qat_plugin.lowering.halving import halved_kernels
from qat_plugin.lowering.kernels import plain_kernels
from qat_plugin.lowering.layout import plain_broadcasts, reductions_keep_axes
from qat_plugin.lowering.padding import absorb_padding
from qat_plugin.lowering.quantizers import fuse_quantizers
from qat_plugin.lowering.transposed import without_transposed

_PASSES = plain_kernels, absorb_padding, plain_broadcasts, reductions_keep_axes
_INTEGER_PASSES = (
    without_transposed,
    integer_biases,
    flat_rows,
    fusion.spelled_out,
    fuse_quantizers,
    fusion.gates_into_ops,
)
# By opset, the IR version. Each opset is the first with what `_opset_for` asks of it.
_IR_VERSIONS = {17: 8, 19: 9, 20: 9, 21: 10, 23: 11}


@dataclass(frozen=True)
class Written:
    model: onnx.ModelProto
    path: Path
    program: Program
    # The names of the nodes that do each quantized layer's product.
    products: dict[str, list[str]]
    # The tensor that holds each quantizer's quantized values.
    qvalues: dict[str, Tensor]
    # The products that round their float inputs themselves.
    rounding: list[Instruction]


def write_model(job: Job, path: Path, *, packs: bool = False, for_an_engine: bool = False) -> Written:
    """If the model is too large for one file, its weights are written beside `path` at once."""
    program = job.program
    in_integers = job.target.quantizes_results
    for lower in (*_PASSES, *(_INTEGER_PASSES if in_integers else ())):
        program = lower(program)
    program = halved_kernels(program) if job.halves_kernels else program
    terms = rounded_rows.terms_by_product(program) if in_integers else {}
    opset = _opset_for(program, job.float16, packs or bool(terms))
    avoids_overflow = in_integers and not (job.device or job.assume_vnni)
    builder = Builder(program, opset, in_integers=in_integers, packs=packs, avoids_overflow=avoids_overflow)
    builder.terms = terms
    inputs = [builder.name("input") for _ in program.inputs]
    for value, name in zip(program.inputs, inputs, strict=True):
        builder.tensors[value] = Tensor(name, plain_order(value))
        builder.dtypes[value] = np.float32
    leftovers: list[Leftover] = []
    for node in program.nodes:
        _write(builder, node, leftovers, job.float16)
    builder.dtype = np.float32
    outputs = _outputs(builder, inputs)
    if leftovers:
        _add_leftovers(job, builder, leftovers, outputs)
    is_for_other_runtimes = not in_integers and (job.device or for_an_engine)
    if not is_for_other_runtimes:
        fusion.keep_in_float(builder)
    if job.halves_kernels:
        fusion.keep_attention_in_float(builder)
    if in_integers:
        fusion.keep_activations_apart(builder)
    if job.device:
        fusion.keep_reshapes_apart(builder)
        fusion.resize_sequences_as_images(builder)
    model = _model(job, builder, inputs, outputs, path)
    graph = model.graph
    if not (in_integers or is_for_other_runtimes):
        fusion.keep_quantizers_apart(graph)
    model.opset_import[0].version = opset
    if any(node.domain == decoding.DOMAIN for node in graph.node):
        model.opset_import.add(domain=decoding.DOMAIN, version=1)
    helper.set_model_props(model, job.metadata.as_properties())
    return Written(model, path, program, builder.products, builder.qvalues, list(terms))


def _opset_for(program: Program, float16: bool, packs: bool) -> int:
    formats = [node.op.format for node in program.nodes if getattr(node.op, "format", None)]
    qtypes = [*(each.type for each in formats), *(node.op.qtype for node in program.quantizer_of.values())]
    needs = {
        17: True,
        19: float16,
        20: any(getattr(node.op, "function", "").startswith("gelu") for node in program.nodes),
        # FP8 came with 19, but the runtime's optimizer also transposes it.
        21: packs
        or any(qtype.is_wide or qtype.is_float for qtype in qtypes)
        or any(each.block_size for each in formats),
        23: any(qtype.is_float and qtype.packs for qtype in qtypes),
    }
    return max(opset for opset, is_needed in needs.items() if is_needed)


def _write(builder: Builder, node: Instruction, leftovers: list[Leftover], float16: bool) -> None:
    is_a_table = isinstance(node.op, ops.Lookup)
    is_masked = node.op.masked and not isinstance(node.op, ops.Softmax)
    emit = ROWS.get(type(node.op)) if node.op.exact and node.is_float and not is_masked else None
    builder.dtype = np.float16 if float16 and _suits_float16(builder, node) else np.float32
    if emit and (result := emit(builder, node)):
        builder.tensors[node.result] = result
    elif isinstance(node.op, ops.SelfContained) and (node.op.format or is_a_table) and node.op.exact:
        builder.dtype = builder.dtype if is_a_table else np.float32
        _name_results(builder, node, SELF_CONTAINED[type(node.op)](builder, node))
    elif type(node.op) in DECODING:
        _name_results(builder, node, DECODING[type(node.op)](builder, node))
    else:
        builder.dtype = np.float32
        leftovers.append(_leftover(builder, node, leftovers))
    builder.dtypes.update(dict.fromkeys(node.outputs, builder.dtype))


def _name_results(builder: Builder, node: Instruction, names: list[str]) -> None:
    builder.tensors.update({x: Tensor(name, plain_order(x)) for x, name in zip(node.outputs, names, strict=True)})


def _suits_float16(builder: Builder, node: Instruction) -> bool:
    """Raw inputs stay in float32 up to the first kernel, and so does arithmetic that is not part of a usual network."""
    if isinstance(node.op, ops.Weighted | ops.Quantize) or any(node in each for each in builder.attentions):
        return True
    if isinstance(node.op, ops.Norm):
        # The squares of an RMS norm would overflow. The runtimes' own op takes them in float32.
        return node.op.centres and builder.dtypes[node.inputs[0]] is np.float16
    # An op without an origin is a piece that lowering made of a kernel or a pool.
    is_usual = not node.op.origin or _keeps_to_float16(node.op)
    return is_usual and all(builder.dtypes[value] is np.float16 for value in node.operands)


def _keeps_to_float16(op: ops.Op) -> bool:
    """Whether neither its constants nor, in a usual network, its results leave the range of float16."""
    if isinstance(op, ops.Line | ops.Affine):
        limits = np.finfo(np.float16)
        factor, offset = np.abs(op.factor).max(), np.abs(op.offset).max()
        return bool(float(limits.tiny) <= factor <= float(limits.max) and offset <= float(limits.max))
    if op.is_activation:
        return getattr(op, "function", "") != "exponential"
    only_moves = isinstance(op, ops.Move | ops.Concatenate)
    return only_moves or op.is_addition or op.is_multiplication or op.is_average_pool


def _leftover(builder: Builder, node: Instruction, earlier: list[Leftover]) -> Leftover:
    """Keras's call wants Keras's order of axes, unless it is pointwise."""
    is_pointwise = isinstance(node.op, ops.Pointwise) and node.op.exact
    inputs = []
    for value in node.inputs:
        order = builder.order_of(value) if is_pointwise else plain_order(value)
        is_theirs = any(builder.tensors[value].name in each.outputs for each in earlier)
        name = builder.read(value, order, as_qvalues=False if is_theirs else None)
        inputs.append((name, tuple(value.shape[axis] for axis in order)))
    for value in node.outputs:
        builder.tensors[value] = Tensor(builder.name("converted"), order if is_pointwise else plain_order(value))
    has_qvalues = getattr(node.op, "format", None) and not isinstance(node.op, ops.SelfContained)
    kernel = builder.name("kernel") if has_qvalues else None
    return Leftover(node, inputs, [builder.tensors[value].name for value in node.outputs], kernel)


def _outputs(builder: Builder, inputs: list[str]) -> list[str]:
    """A separate tensor for each output, so that it can take the output's name."""
    names: list[str] = []
    for value in builder.program.outputs:
        name = builder.read(value, plain_order(value), as_qvalues=False)
        names.append(builder.node("Identity", name) if name in (*inputs, *names) else name)
    return names


def _add_leftovers(job: Job, builder: Builder, leftovers: list[Leftover], outputs: list[str]) -> None:
    read = {*outputs, *(name for node in builder.nodes for name in node.input)}
    wanted = [name for each in leftovers for name in each.outputs if name in read]
    converted = convert(job, leftovers, wanted, builder.opset)
    builder.nodes += converted.node
    builder.initializers.update({tensor.name: tensor for tensor in converted.initializer})
    insert_qvalues(builder, converted, leftovers)


def _model(job: Job, builder: Builder, inputs: list[str], outputs: list[str], path: Path) -> onnx.ModelProto:
    program = builder.program
    nodes = in_order(builder.nodes, outputs)
    needed = {*outputs, *(name for node in walk(nodes) for name in node.input)}
    graph = helper.make_graph(
        nodes,
        job.name,
        list(map(_value_info, inputs, program.inputs)),
        list(map(_value_info, outputs, program.outputs)),
    )
    model = helper.make_model(graph, producer_name="qat_plugin", ir_version=_IR_VERSIONS[builder.opset])
    constants = deque(builder.initializers.pop(name) for name in list(builder.initializers) if name in needed)
    move_out_if_large(constants, path)
    while constants:
        # A protobuf copies what it is given, so each original is freed before the next is copied.
        model.graph.initializer.add().CopyFrom(constants.popleft())
    names = [spec.name for spec in job.inputs] + job.output_names
    rename(model.graph, dict(zip([*inputs, *outputs], names, strict=True)))
    return model


def _value_info(name: str, value: Value) -> onnx.ValueInfoProto:
    """The free axes of an input get names."""
    shape: list[int | str | None] = list(value.shape)
    for axis, size in enumerate(value.shape):
        if size is None and value.name:
            shape[axis] = f"{value.name}_{axis}" if axis else "batch"
    data_type = getattr(TensorProto, value.dtype.upper().replace("FLOAT32", "FLOAT"))
    return helper.make_tensor_value_info(name, data_type, shape)
