"""Assemble a `.tflite` file from tensors and builtin ops."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.exporting.litert.naming import layers_of_tensors, name_tensors
from qat_plugin.exporting.litert.versions import lowest_version
from qat_plugin.exporting.storage import stored, unstored
from qat_plugin.ir.program import Shape
from qat_plugin.numerics.formats import packed
from qat_plugin.numerics.qtype import QParams

OP_NAMES = {opcode: name for name, opcode in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
# Each op's table of options.
_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "REDUCE_MAX", "SUM"), "Reducer"),
    "ADD": "Add",
    "BATCH_MATMUL": "BatchMatMul",
    "CONCATENATION": "Concatenation",
    "CONV_2D": "Conv2D",
    "DEPTH_TO_SPACE": "DepthToSpace",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "DIV": "Div",
    "FLOOR_DIV": "FloorDiv",
    "FLOOR_MOD": "FloorMod",
    "FULLY_CONNECTED": "FullyConnected",
    "GATHER": "Gather",
    "GELU": "Gelu",
    "LEAKY_RELU": "LeakyRelu",
    "MUL": "Mul",
    "RANGE": "Range",
    "RESIZE_BILINEAR": "ResizeBilinear",
    "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighbor",
    "SHAPE": "Shape",
    "SOFTMAX": "Softmax",
    "SPLIT": "Split",
    "STRIDED_SLICE": "StridedSlice",
    "SUB": "Sub",
    "TRANSPOSE_CONV": "TransposeConv",
    "WHILE": "While",
}
# What a tensor that is not quantized has. As the kind of a new tensor, it means float32.
NO_QPARAMS = QParams(0.0, 0)
# The scale and zero point of a quantized tensor, or the name of another type.
Kind = QParams | str


@dataclass(frozen=True)
class Tensor:
    """A tensor of the file."""

    index: int
    shape: Shape
    kind: Kind

    @property
    def qparams(self) -> QParams:
        return NO_QPARAMS if isinstance(self.kind, str) else self.kind


class WrittenOp(NamedTuple):
    name: str
    # Its place in its subgraph.
    number: int
    layer: str
    # The name of its first result.
    result: str


def subgraph_options(op: Any) -> dict[str, int]:
    """The options of the schema's operator that give a subgraph's index."""
    return {key: index for key, index in vars(op.builtinOptions or op).items() if key.endswith("SubgraphIndex")}


class Builder:
    def __init__(self) -> None:
        self.graph = schema.SubGraphT(tensors=[], operators=[], name="main")
        # The bodies of loops and branches.
        self.subgraphs: list[Any] = []
        # Those besides the main graph's.
        self._signatures: list[Any] = []
        self._opcodes: dict[tuple[str, int], int] = {}
        # By content, so that equal constants are stored once. Buffer 0 stands for no data.
        self._buffers: dict[bytes, int] = {b"": 0}
        # New tensors belong to this layer.
        self.layer = ""
        self._layers: dict[Any, str] = {}

    def tensor(self, shape: Shape, kind: Kind) -> Tensor:
        kind = "float32" if kind == NO_QPARAMS else kind
        tensor = schema.TensorT([1 if size is None else size for size in shape], hasRank=True)
        if None in shape:
            tensor.shapeSignature = [-1 if size is None else size for size in shape]
        self.graph.tensors.append(tensor)
        self._layers[tensor] = self.layer
        result = Tensor(len(self.graph.tensors) - 1, tuple(shape), kind)
        if isinstance(kind, str):
            tensor.type = getattr(schema.TensorType, kind.upper())
            return result
        zero_point = stored(kind.zero_point, kind)
        tensor.type = getattr(schema.TensorType, zero_point.dtype.name.upper())
        return self.standing_for(result, kind.scale, int(zero_point))

    def tensor_at(self, index: int) -> Tensor:
        """Also one that the converter made."""
        tensor = self.graph.tensors[index]
        sizes = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
        shape = tuple(None if size < 0 else int(size) for size in (() if sizes is None else sizes))
        kind: Kind = _TYPE_NAMES[tensor.type]
        scales = getattr(tensor.quantization, "scale", None)
        if kind in ("int8", "int16") and scales is not None and len(scales) == 1:
            zero_point = unstored(np.array(tensor.quantization.zeroPoint[0], str(kind)))
            kind = QParams(float(scales[0]), int(zero_point), kind == "int16")
        return Tensor(int(index), shape, kind)

    def standing_for(self, x: Tensor, scale: float, zero_point: int = 0) -> Tensor:
        """Declare what the values of an integer tensor stand for."""
        self.graph.tensors[x.index].quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero_point])
        return x

    def constant(self, values: Any, dtype: str) -> Tensor:
        array = np.asarray(values, dtype)
        return self._filled(self.tensor(array.shape, dtype), array.tobytes())

    def is_constant(self, x: Tensor) -> bool:
        return self.graph.tensors[x.index].buffer != 0

    def values_of(self, x: Tensor) -> np.ndarray | None:
        """Those of a constant that is not quantized."""
        data = list(self._buffers)[self.graph.tensors[x.index].buffer]
        return np.frombuffer(data, str(x.kind)).reshape([size or 1 for size in x.shape]) if data else None

    def integers(self, values: Any) -> Tensor:
        return self.constant(values, "int32")

    def qvalues(self, qvalues: Any, qparams: QParams) -> Tensor:
        """A constant that is quantized as an activation is."""
        return self._filled(self.tensor(np.shape(qvalues), qparams), stored(qvalues, qparams).tobytes())

    def weights(self, qvalues: np.ndarray, scales: np.ndarray, axis: int, *, pack: bool = False) -> Tensor:
        value = self.tensor(qvalues.shape, "int4" if pack else qvalues.dtype.name)
        self.graph.tensors[value.index].quantization = schema.QuantizationParametersT(
            scale=np.array(scales, np.float32), zeroPoint=np.zeros(len(scales), np.int64), quantizedDimension=axis
        )
        return self._filled(value, packed(qvalues) if pack else qvalues.tobytes())

    def _filled(self, value: Tensor, data: bytes) -> Tensor:
        self.graph.tensors[value.index].buffer = self.buffer(data)
        return value

    def buffer(self, data: bytes) -> int:
        return self._buffers.setdefault(data, len(self._buffers))

    def set_opcode(self, graph: Any, op: Any, name: str, version: int = 0) -> None:
        """Without a `version`, the op gets the lowest that is right for its tensors and options."""
        key = name, version or self.version_of(graph, op, name)
        op.opcodeIndex = self._opcodes.setdefault(key, len(self._opcodes))

    @staticmethod
    def version_of(graph: Any, op: Any, name: str) -> int:
        inputs = [graph.tensors[index] for index in op.inputs if index >= 0]
        return lowest_version(name, inputs, graph.tensors[op.outputs[0]], op.builtinOptions)

    def copy(self, given: Tensor, result: Tensor) -> None:
        """Into a tensor that exists. Their shapes may differ by axes of size one."""
        self.layer = self._layers.get(self.graph.tensors[result.index], self.layer)
        self.op_into("RESHAPE", [given, self._new_shape(result.shape, given)], [result])

    def name(self, value: Tensor, name: str) -> Tensor:
        self.graph.tensors[value.index].name = name
        return value

    def op(self, name: str, inputs: Sequence[Tensor], shape: Shape, kind: Kind, **options: Any) -> Tensor:
        return self.op_into(name, inputs, [self.tensor(shape, kind)], **options)[0]

    def op_into(self, name: str, inputs: Sequence[Tensor], results: list[Tensor], **options: Any) -> list[Tensor]:
        operator = schema.OperatorT(inputs=[x.index for x in inputs], outputs=[x.index for x in results])
        if table := _OPTIONS.get(name):
            if results[0].qparams.is_wide and name in ("ADD", "SUB"):
                options["potScaleInt16"] = False
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")(**options)
        self.set_opcode(self.graph, operator, name)
        self.graph.operators.append(operator)
        return results

    def each(self, name: str, *operands: Tensor | int, kind: Kind | None = None) -> Tensor:
        """An elementwise op. Numbers are int32 constants, and the result is of the last operand's kind."""
        inputs = [x if isinstance(x, Tensor) else self.integers(x) for x in operands]
        by_axis = itertools.zip_longest(*(x.shape[::-1] for x in inputs), fillvalue=1)
        shape = [next((size for size in sizes if size != 1), 1) for sizes in by_axis]
        return self.op(name, inputs, tuple(shape[::-1]), kind or inputs[-1].kind)

    def reduce(self, name: str, x: Tensor, axis: int) -> Tensor:
        """The axis stays, with a size of one."""
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return self.op(name, [x, self.integers([axis])], shape, x.kind, keepDims=True)

    def gather(self, table: Tensor, positions: Tensor, axis: int = 0) -> Tensor:
        shape = (*table.shape[:axis], *positions.shape, *table.shape[axis + 1 :])
        return self.op("GATHER", [table, positions], shape, table.kind, axis=axis)

    def _shape_of(self, x: Tensor) -> Tensor:
        return self.op("SHAPE", [x], (len(x.shape),), "int32", outType=schema.TensorType.INT32)

    def sizes_of(self, x: Tensor, axes: int | Sequence[int]) -> Tensor:
        return self.gather(self._shape_of(x), self.integers(axes))

    def reshape(self, value: Tensor, shape: Shape, like: Tensor | None = None) -> Tensor:
        """The last free size is what remains. Those before it are the first free sizes of `like`, or of `value`."""
        if value.shape == tuple(shape):
            return value
        if self.is_constant(value):
            same = self.tensor(shape, value.kind)
            self.graph.tensors[same.index].buffer = self.graph.tensors[value.index].buffer
            return same
        return self.op("RESHAPE", [value, self._new_shape(shape, like or value)], tuple(shape), value.kind)

    def flattened(self, x: Tensor) -> Tensor:
        return self.reshape(x, (None if None in x.shape else math.prod(size or 0 for size in x.shape),))

    def _new_shape(self, shape: Shape, like: Tensor) -> Tensor:
        """In ops that the interpreter works out before it runs. XNNPACK and a GPU need that, and ADD is not one."""
        fixed = self.integers([-1 if size is None else size for size in shape])
        if shape.count(None) < 2:
            return fixed
        free, given = ([axis for axis, size in enumerate(each) if size is None] for each in (shape, like.shape))
        picks = np.arange(len(shape))
        picks[free[:-1]] = len(shape) + np.array(given[: len(free) - 1])
        both = self.op("CONCATENATION", [fixed, self._shape_of(like)], (len(shape) + len(like.shape),), "int32")
        return self.gather(both, self.integers(picks))

    def subgraph(self, like: Sequence[Tensor], compute: Callable[[list[Tensor]], list[Tensor]]) -> int:
        """Add a subgraph whose inputs are like these tensors, and return its index."""
        outer = self.graph
        self.graph = schema.SubGraphT(tensors=[], operators=[])
        inputs = [self.tensor(x.shape, x.kind) for x in like]
        outputs = compute(inputs)
        self.graph.inputs = [x.index for x in inputs]
        self.graph.outputs = [x.index for x in outputs]
        self.subgraphs.append(self.graph)
        self.graph = outer
        return len(self.subgraphs)

    def ops(self) -> list[WrittenOp]:
        """The ops, with the tensor names from the last call of `finish`."""
        names = [name for name, _ in self._opcodes]
        found = []
        for graph in (self.graph, *self.subgraphs):
            layers = layers_of_tensors(graph, self._layers)
            for number, op in enumerate(graph.operators):
                result = op.outputs[0]
                found.append(WrittenOp(names[op.opcodeIndex], number, layers[result], graph.tensors[result].name))
        return found

    def _signature(self, key: str, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], index: int) -> Any:
        self.graph.inputs = [value.index for value in inputs.values()]
        self.graph.outputs = [value.index for value in outputs.values()]
        maps = [
            [schema.TensorMapT(name, self.name(value, name).index) for name, value in side.items()]
            for side in (inputs, outputs)
        ]
        return schema.SignatureDefT(*maps, signatureKey=key, subgraphIndex=index)

    def set_aside(self, key: str, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        """Make the graph so far a further signature of the file, and start a new main graph."""
        self.graph.name = key
        self.subgraphs.append(self.graph)
        self._signatures.append(self._signature(key, inputs, outputs, len(self.subgraphs)))
        self.graph = schema.SubGraphT(tensors=[], operators=[], name="main")

    def finish(
        self,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        metadata: Mapping[str, bytes] | None = None,
        key: str = "serving_default",
    ) -> bytes:
        signatures = [self._signature(key, inputs, outputs, 0), *self._signatures]
        name_tensors([self.graph, *self.subgraphs], self._layers)
        opcodes = [(getattr(schema.BuiltinOperator, name), version) for name, version in self._opcodes]
        entries = [schema.MetadataT(name, self.buffer(data)) for name, data in (metadata or {}).items()]
        model = schema.ModelT(
            version=3,
            operatorCodes=[
                schema.OperatorCodeT(min(opcode, 127), None, version, opcode) for opcode, version in opcodes
            ],
            subgraphs=[self.graph, *self.subgraphs],
            description="qat_plugin",
            buffers=[_AlignedBuffer(data) for data in self._buffers],
            metadata=entries or None,
            signatureDefs=signatures,
        )
        builder = flatbuffers.Builder(sum(map(len, self._buffers)) + 2**20)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(memoryview(builder.Bytes)[builder.Head() :])


class _AlignedBuffer(schema.BufferT):
    """The schema asks for data on 16-byte boundaries, which its generated Python code leaves out."""

    def __init__(self, data: bytes) -> None:
        super().__init__(np.frombuffer(data, np.uint8) if data else None)

    def Pack(self, builder: Any) -> int:
        if self.data is not None:
            builder.Prep(16, len(self.data))
        return super().Pack(builder)
