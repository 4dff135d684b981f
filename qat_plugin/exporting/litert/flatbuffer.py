"""Assemble a `.tflite` file from tensors and builtin ops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.ir.program import Shape
from qat_plugin.numerics.formats import packed
from qat_plugin.numerics.grid import Scale

# Our codes count from 0, and LiteRT's from -128.
INT8_OFFSET = -128
OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
# Each op's table of options, and the version that LiteRT gives its int8 kernel.
_OPS = {
    "ADD": ("Add", 2),
    "AVERAGE_POOL_2D": ("Pool2D", 2),
    "BATCH_MATMUL": ("BatchMatMul", 2),
    "CAST": ("", 1),
    "CONCATENATION": ("Concatenation", 2),
    "CONV_2D": ("Conv2D", 3),
    "DEPTHWISE_CONV_2D": ("DepthwiseConv2D", 3),
    "DEQUANTIZE": ("", 2),
    "FULLY_CONNECTED": ("FullyConnected", 5),
    "GATHER": ("Gather", 2),
    "LEAKY_RELU": ("LeakyRelu", 2),
    "LOGISTIC": ("", 2),
    "MAXIMUM": ("", 2),
    "MAX_POOL_2D": ("Pool2D", 2),
    "MEAN": ("Reducer", 2),
    "MINIMUM": ("", 2),
    "MUL": ("Mul", 3),
    "PAD": ("", 2),
    "PADV2": ("", 2),
    "PRELU": ("", 1),
    "QUANTIZE": ("", 2),
    "REDUCE_MAX": ("Reducer", 2),
    "RESHAPE": ("", 1),
    "RESIZE_BILINEAR": ("ResizeBilinear", 3),
    "RESIZE_NEAREST_NEIGHBOR": ("ResizeNearestNeighbor", 3),
    "SHAPE": ("Shape", 1),
    "SOFTMAX": ("Softmax", 2),
    "STRIDED_SLICE": ("StridedSlice", 2),
    "SUB": ("Sub", 2),
    "SUM": ("Reducer", 2),
    "TANH": ("", 2),
    "TRANSPOSE": ("", 2),
    "TRANSPOSE_CONV": ("TransposeConv", 3),
}


_NO_SCALE = Scale(0.0, 0)


@dataclass(frozen=True)
class Tensor:
    """A tensor of the file."""

    index: int
    shape: Shape
    scale: Scale = _NO_SCALE


class Builder:
    def __init__(self) -> None:
        self.graph = schema.SubGraphT(tensors=[], operators=[], name="main")
        # The bodies of loops and branches.
        self.subgraphs: list[Any] = []
        self._opcodes: dict[tuple[str, int], int] = {}
        # By content, so that equal constants are stored once. Buffer 0 stands for no data.
        self._buffers: dict[bytes, int] = {b"": 0}

    def tensor(self, shape: Shape, kind: Scale | str) -> Tensor:
        """`kind` is the grid of an int8 tensor, or the name of another type."""
        tensor = schema.TensorT([1 if size is None else size for size in shape], hasRank=True)
        if None in shape:
            tensor.shapeSignature = [-1 if size is None else size for size in shape]
        self.graph.tensors.append(tensor)
        index = len(self.graph.tensors) - 1
        if isinstance(kind, str):
            tensor.type = getattr(schema.TensorType, kind.upper())
            return Tensor(index, shape)
        tensor.type = schema.TensorType.INT8
        tensor.quantization = schema.QuantizationParametersT(
            scale=[kind.step], zeroPoint=[kind.zero_point + INT8_OFFSET]
        )
        return Tensor(index, shape, kind)

    def integers(self, values: Any) -> Tensor:
        array = np.asarray(values, np.int32)
        return self._filled(self.tensor(array.shape, "int32"), array.tobytes())

    def codes(self, codes: Any, scale: Scale) -> Tensor:
        """A constant on an activation's grid."""
        array = (np.asarray(codes) + INT8_OFFSET).astype(np.int8)
        return self._filled(self.tensor(array.shape, scale), array.tobytes())

    def weights(self, codes: np.ndarray, steps: np.ndarray, axis: int, *, pack: bool = False) -> Tensor:
        value = self.tensor(codes.shape, "int4" if pack else codes.dtype.name)
        self.graph.tensors[value.index].quantization = schema.QuantizationParametersT(
            scale=np.array(steps, np.float32), zeroPoint=np.zeros(len(steps), np.int64), quantizedDimension=axis
        )
        return self._filled(value, packed(codes) if pack else codes.tobytes())

    def _filled(self, value: Tensor, data: bytes) -> Tensor:
        self.graph.tensors[value.index].buffer = self.buffer(data)
        return value

    def buffer(self, data: bytes) -> int:
        return self._buffers.setdefault(data, len(self._buffers))

    def opcode(self, name: str, version: int) -> int:
        return self._opcodes.setdefault((name, version), len(self._opcodes))

    def set_byte_scale(self, x: Tensor) -> None:
        """Declare that each value of a uint8 tensor stands for itself."""
        self.graph.tensors[x.index].quantization = schema.QuantizationParametersT(scale=[1.0], zeroPoint=[0])

    def copy(self, source: int, result: Tensor) -> None:
        sizes = self.integers([-1 if size is None else size for size in result.shape])
        self.graph.operators.append(schema.OperatorT(self.opcode("RESHAPE", 1), [source, sizes.index], [result.index]))

    def name(self, value: Tensor, name: str) -> Tensor:
        self.graph.tensors[value.index].name = name
        return value

    def op(
        self, name: str, inputs: Sequence[Tensor], shape: Shape, kind: Scale | str, *, version: int = 0, **options: Any
    ) -> Tensor:
        """`version` is needed where the op uses a feature that is newer than its int8 kernel."""
        table, usual = _OPS[name]
        result = self.tensor(shape, kind)
        opcode = self.opcode(name, max(version, usual))
        operator = schema.OperatorT(opcode, [value.index for value in inputs], [result.index])
        if table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")(**options)
        self.graph.operators.append(operator)
        return result

    def reshape(self, value: Tensor, shape: Shape) -> Tensor:
        if value.shape == tuple(shape):
            return value
        sizes = self.integers([-1 if size is None else size for size in shape])
        return self.op("RESHAPE", [value, sizes], tuple(shape), value.scale)

    def finish(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bytes:
        self.graph.inputs, self.graph.outputs = ([value.index for value in side.values()] for side in (inputs, outputs))
        maps = (
            [schema.TensorMapT(name, self.name(value, name).index) for name, value in side.items()]
            for side in (inputs, outputs)
        )
        codes = [(getattr(schema.BuiltinOperator, name), version) for name, version in self._opcodes]
        model = schema.ModelT(
            version=3,
            operatorCodes=[schema.OperatorCodeT(min(code, 127), None, version, code) for code, version in codes],
            subgraphs=[self.graph, *self.subgraphs],
            description="qat_plugin",
            buffers=[_AlignedBuffer(data) for data in self._buffers],
            signatureDefs=[schema.SignatureDefT(*maps, signatureKey="serving_default")],
        )
        builder = flatbuffers.Builder(sum(map(len, self._buffers)) + 2**20)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


class _AlignedBuffer(schema.BufferT):
    """The schema asks for data on 16-byte boundaries, which its generated Python code leaves out."""

    def __init__(self, data: bytes) -> None:
        super().__init__(np.frombuffer(data, np.uint8) if data else None)

    def Pack(self, builder: Any) -> int:
        if self.data is not None:
            builder.Prep(16, len(self.data))
        return super().Pack(builder)
