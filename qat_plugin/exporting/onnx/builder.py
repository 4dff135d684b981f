"""Collect ONNX nodes, and keep track of where each value of the program is.

ONNX has its channels first and Keras last. So a value's axes may be in any order in the file, and a Transpose is
written only where an op needs another one.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from qat_plugin.errors import QATError
from qat_plugin.ir.attention import attentions
from qat_plugin.ir.program import Instruction, Program, Value
from qat_plugin.numerics.formats import bit_patterns, packed
from qat_plugin.numerics.qtype import FP8, LEAST_BLOCK_QVALUE, QParams, QType, unit_of_scales

# For each axis of a tensor in the file, the program's axis that it is.
Order = tuple[int, ...]


class Tensor(NamedTuple):
    name: str
    order: Order


def plain_order(value: Value) -> Order:
    return tuple(range(value.rank))


def channels_first_order(value: Value, is_first_already: bool) -> Order:
    return plain_order(value) if is_first_already else (0, value.rank - 1, *range(1, value.rank - 1))


def type_of(qtype: QType) -> int:
    if qtype == FP8:
        return TensorProto.FLOAT8E4M3FN
    return TensorProto.FLOAT4E2M1 if qtype.is_float else TensorProto.INT4


class Builder:
    """With `in_integers`, activations are unsigned, and every op reads its own DQ so that the runtime fuses it.

    With `packs`, 4-bit weights that have a scale per channel are stored two a byte. With `avoids_overflow`, no
    kernel is written in a form that x86 CPUs without VNNI compute wrongly.
    """

    def __init__(self, program: Program, opset: int, *, in_integers: bool, packs: bool, avoids_overflow: bool) -> None:
        self.program = program
        self.opset = opset
        self.in_integers = in_integers
        self.packs = packs
        self.avoids_overflow = avoids_overflow
        self.nodes: list[NodeProto] = []
        self.initializers: dict[str, TensorProto] = {}
        self.tensors: dict[Value, Tensor] = {}
        # The floating type of each value, and that of the op which is being written.
        self.dtypes: dict[Value, type] = {}
        self.dtype: type = np.float32
        # The names of the nodes that do each layer's product, and the tensor with each quantizer's quantized values.
        self.products: dict[str, list[str]] = {}
        self.qvalues: dict[str, Tensor] = {}
        # By floating type: each embedding's weights, and the tensor that a tied head transposes.
        self.tables: dict[type, list[tuple[np.ndarray, str]]] = {np.float32: [], np.float16: []}
        # For a product of attention, a tensor that is false for the rows that have no key, and are to be zeros.
        self.empty_rows: dict[Instruction, str] = {}
        # The products that round a float input as they run: see `rounded_rows`.
        self.terms: dict[Instruction, int] = {}
        self.attentions = attentions(program)
        self._dequantized: set[str] = set()
        self._made: dict[Any, str] = {}
        self._count = 0

    def name(self, kind: str) -> str:
        self._count += 1
        return f"qat/{kind}_{self._count}"

    def node(self, op_type: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Gives the name of its output."""
        output = f"{self.name(op_type)}:0"
        self.nodes.append(helper.make_node(op_type, inputs, [output], name or output[:-2], **attributes))
        if op_type == "DequantizeLinear":
            self._dequantized.add(output)
        return output

    def node_with_outputs(self, op_type: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        name = self.name(op_type)
        outputs = [f"{name}:{index}" for index in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def reduction(self, op_type: str, x: str, axes: Sequence[int], *, keepdims: bool) -> str:
        if self.opset >= 18 or op_type == "ReduceSum":
            return self.node(op_type, x, self.integers(axes), keepdims=int(keepdims))
        return self.node(op_type, x, axes=axes, keepdims=int(keepdims))

    @contextlib.contextmanager
    def writing_into(self, nodes: list[NodeProto]) -> Iterator[list[NodeProto]]:
        before, self.nodes = self.nodes, nodes
        yield nodes
        self.nodes = before

    def product_name(self, layer: str) -> str:
        """For a node that does the layer's product. TensorRT's log is read by these names."""
        self.products.setdefault(layer, []).append(f"{self.name('weighted')}/{layer}")
        return self.products[layer][-1]

    def constant(self, values: Any, dtype: Any = None) -> str:
        """In the type of the op, unless another is given. Equal constants are stored once."""
        array = np.asarray(values, dtype or self.dtype)
        key = array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._made:
            self._made[key] = self.own_constant(array)
        elif self.in_integers and array.dtype == np.int8:
            # With session.x64quantprecision, ONNX Runtime fails on an int8 constant that two ops read. So each reader
            # gets a copy, which the runtime makes when it loads the file.
            self._made[key] = self.node("Reshape", self._made[key], self.integers(array.shape))
        return self._made[key]

    def own_constant(self, array: np.ndarray) -> str:
        """A new constant, even if an equal one is stored already."""
        name = self.name("constant")
        self.initializers[name] = numpy_helper.from_array(array, name)
        return name

    def small_constant(self, qvalues: np.ndarray, qtype: QType) -> str:
        """In FP8, FP4 or INT4, which NumPy lacks."""
        patterns = bit_patterns(qvalues, qtype) if qtype.is_float else qvalues
        data = packed(patterns) if qtype.packs else patterns.tobytes()
        data_type = type_of(qtype)
        key = data_type, qvalues.shape, hashlib.sha256(data).digest()
        if key not in self._made:
            name = self.name("constant")
            self._made[key] = name
            self.initializers[name] = TensorProto(name=name, data_type=data_type, dims=qvalues.shape, raw_data=data)
        return self._made[key]

    def unshared(self, name: str, rank: int) -> str:
        """A constant for one more reader. Each but the first gets a copy, which the runtime makes on loading."""
        key = "unshared", name
        # Reshape does not take INT4.
        self._made[key] = self.node("Transpose", self._made[key], perm=range(rank)) if key in self._made else name
        return self._made[key]

    def integers(self, values: Sequence[int]) -> str:
        return self.constant(values, np.int64)

    def broadcast(self, values: Any, order: Order) -> str:
        """A constant that broadcasts against a value, for a tensor in this order."""
        array = np.asarray(values)
        full = array.reshape((1,) * (len(order) - array.ndim) + array.shape).transpose(order)
        return self.constant(full.reshape(()) if full.size == 1 else full)

    def order_of(self, value: Value) -> Order:
        return self.tensors[value].order

    def read(self, value: Value, order: Order | None = None, *, as_qvalues: bool | None = None) -> str:
        """The name of `value` in the op's type, and in this order of axes if one is given.

        With `as_qvalues`, a quantized value comes straight from a DQ.
        """
        name, have = self.tensors[value]
        if order not in (None, have):
            source = self.requantized(value, name) if self.in_integers else name
            name = self.once("Transpose", source, perm=tuple(map(have.index, order or ())))
        if value.is_float and self.dtypes[value] is not self.dtype:
            name = self.once("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype)))
        if as_qvalues is None:
            as_qvalues = self.in_integers
        return self.requantized(value, name) if as_qvalues else name

    def requantized(self, value: Value, name: str) -> str:
        """Runtimes look for a DQ right at the op. Quantizing again with the same parameters changes no value."""
        qparams = self.program.qparams_of(value)
        if qparams is None or name in self._dequantized:
            return name
        quantizer = self.program.quantizer_of[value]
        if quantizer.op.qtype.dynamic_block:
            return self._in_dynamic_blocks(value, name, quantizer)
        return self._rounded(name, self.parameters(qparams, quantizer.op.qtype))

    def _rounded(self, name: str, parameters: list[str]) -> str:
        return self.once("DequantizeLinear", self.once("QuantizeLinear", name, *parameters), *parameters)

    def _in_dynamic_blocks(self, value: Value, name: str, quantizer: Instruction) -> str:
        """Round in blocks, at the product that reads the value only: finding the scales twice would cost time."""
        qtype = quantizer.op.qtype
        unit = float(unit_of_scales(quantizer.op.qparams.scale))
        block_count = (value.shape[-1] or 0) // qtype.dynamic_block
        sizes = self.integers([0] * (value.rank - 1) + [block_count, qtype.dynamic_block])
        magnitudes = self.once("Abs", self.once("Reshape", name, sizes))
        peaks = self.once("ReduceMax", magnitudes, self.integers([-1]), keepdims=0)
        scales = self.once("Mul", peaks, self.constant(1 / qtype.high))
        scales = self.once("Max", scales, self.constant(unit * LEAST_BLOCK_QVALUE))
        scales = self._rounded(scales, self.parameters(QParams(unit, 0), FP8))
        blocks = {"axis": value.rank - 1, "block_size": qtype.dynamic_block}
        qvalues = self.once("QuantizeLinear", name, scales, output_dtype=type_of(qtype), **blocks)
        dequantized = self.once("DequantizeLinear", qvalues, scales, **blocks)
        self.qvalues[quantizer.name] = Tensor(dequantized, plain_order(value))
        return dequantized

    def parameters(self, qparams: QParams, qtype: QType | None = None) -> list[str]:
        """The last two inputs of a Q or a DQ."""
        scale = np.maximum(qparams.scale, np.finfo(self.dtype).smallest_subnormal)
        if qtype == FP8:
            return [self.constant(scale), self.small_constant(np.zeros((), np.float32), FP8)]
        if qparams.is_wide:
            dtype: type = np.int16
        elif self.in_integers or qparams.zero_point:
            dtype = np.uint8
        else:
            dtype = np.int8
        return [self.constant(scale), self.constant(qparams.zero_point, dtype)]

    def require_fit(self, name: str, reach: float) -> None:
        if reach > float(np.finfo(self.dtype).max):
            raise QATError(f"The range of {name!r} is too large for float16. Export without float16=True.")

    def once(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        key = op_type, inputs, tuple(attributes.items())
        if key not in self._made:
            self._made[key] = self.node(op_type, *inputs, **attributes)
        return self._made[key]
