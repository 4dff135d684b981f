"""A recurrent layer's loop. Its products are integer, on a state of 16 bits, and its gates are float."""

from typing import Any

import numpy as np

from qat_plugin.exporting.devices.table import Device, Fault, has_fault
from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor
from qat_plugin.exporting.litert.kernels import pointwise_convolution
from qat_plugin.ir.cells import next_carried, state_count
from qat_plugin.ir.program import Instruction
from qat_plugin.lowering.loops import LoopArithmetic
from qat_plugin.numerics.formats import QuantizedArray
from qat_plugin.numerics.qtype import INT16, QParams

_NAMES = {"Min": "MINIMUM", "Sigmoid": "LOGISTIC", "Where": "SELECT_V2"}
_UP_TO_ONE = QParams(1 / INT16.high, 0, True)
_TINY = 1e-20


class _Arithmetic(LoopArithmetic):
    def __init__(self, builder: Builder, node: Instruction, device: Device | None) -> None:
        super().__init__(node.op)
        self._builder = builder
        self._name = node.name
        self._device = device

    def apply(self, name: str, *inputs: Tensor) -> Tensor:
        return self._builder.each(_NAMES.get(name, name.upper()), *inputs)

    def constant(self, values: Any) -> Tensor:
        return self._builder.constant(values, "float32")

    def split(self, x: Tensor, count: int) -> list[Tensor]:
        builder = self._builder
        parts = [builder.tensor((x.shape[0], (x.shape[1] or 0) // count), "float32") for _ in range(count)]
        return builder.op_into("SPLIT", [builder.integers(1), x], parts, numSplits=count)

    def multiplied(self, state: Tensor, kernel: QuantizedArray) -> Tensor:
        """The state and each column are scaled to a length of one. No product then lies beyond ±1, whatever comes."""
        builder = self._builder
        squares = builder.reduce("SUM", self.multiply(state, state), 1)
        length = builder.each("SQRT", self.add(squares, self.constant(_TINY)))
        lengths = np.maximum(np.linalg.norm(kernel.qvalues, axis=0), 1)
        x = builder.each("QUANTIZE", builder.each("DIV", state, length), kind=_UP_TO_ONE)
        product = self._product(x, kernel.qvalues.T, 1 / lengths)
        scaled = self.multiply(builder.each("DEQUANTIZE", product, kind="float32"), length)
        return self.multiply(scaled, self.constant(lengths * kernel.channel_scales()))

    def _product(self, x: Tensor, rows: np.ndarray, scales: np.ndarray) -> Tensor:
        builder = self._builder
        shape = (x.shape[0], len(rows))
        name = f"{self._name}/kernel"
        if not has_fault(self._device, Fault.DENSE):
            return builder.op(
                "FULLY_CONNECTED", [x, builder.name(builder.weights(rows, scales, 0), name)], shape, x.kind
            )
        kernel = builder.name(builder.weights(rows[:, None, None], scales, 0), name)
        # Its type makes the sums int32, which holds them, as the state's length is one.
        bias = builder.weights(np.zeros(len(rows), np.int32), scales * x.qparams.scale, 0)
        return pointwise_convolution(builder, x, [kernel, bias], shape, x.qparams)


def recurrent(builder: Builder, node: Instruction, inputs: list[Tensor], device: Device | None = None) -> list[Tensor]:
    """From and to float tensors."""
    op = node.op
    x, *states = inputs[: len(node.operands)]
    math = _Arithmetic(builder, node, device)
    batch, length, _ = x.shape
    units = op.layout.shape[0]
    returns_sequence = node.result.rank == 3
    sequences = [x]
    if op.masked:
        sequences.append(builder.reshape(inputs[-1], (batch, length, 1)))
    corner = builder.integers([0, 0, 0])
    sizes = builder.integers([-1, -1, units])
    like_result = builder.op("SLICE", [x, corner, sizes], (batch, length, units), "float32")
    zeros = builder.each("ZEROS_LIKE", like_result)
    start = builder.gather(zeros, builder.integers(0), 1)
    carried = states or [start] * state_count(op)
    if op.masked:
        carried = [start, *carried]

    def length_of(sequence: Tensor) -> Tensor:
        return builder.integers(length) if length else builder.sizes_of(sequence, 1)

    def last_time(sequence: Tensor) -> Tensor:
        return builder.integers(length - 1) if length else builder.each("SUB", length_of(sequence), 1)

    def goes_on(given: list[Tensor]) -> list[Tensor]:
        return [builder.each("LESS", given[0], length_of(given[1]), kind="bool")]

    def step(time: Tensor, sequences: list[Tensor], carried: list[Tensor]) -> list[Tensor]:
        now = [builder.gather(sequence, time, 1) for sequence in sequences]
        return next_carried(op, math, now[0], now[-1], carried)

    def body(given: list[Tensor]) -> list[Tensor]:
        count, *rest = given
        own = rest[: len(sequences)]
        old = rest[len(sequences) :][: len(carried)]
        gathered = rest[-1]
        time = builder.each("SUB", last_time(own[0]), count) if op.backwards else count
        new = step(time, own, old)
        if returns_sequence:
            place = builder.each("MUL", time if op.keeps_order else count, builder.integers([0, 1, 0]))
            update = [gathered, builder.reshape(new[0], (batch, 1, units)), place]
            new = [*new, builder.op("DYNAMIC_UPDATE_SLICE", update, gathered.shape, "float32")]
        return [builder.each("ADD", count, 1), *own, *new]

    if length == 1:
        last = step(builder.integers(0), sequences, carried)
        result = builder.reshape(last[0], node.result.shape)
    else:
        variables = [builder.integers(0), *sequences, *carried]
        if returns_sequence:
            variables.append(zeros)
        condition = builder.subgraph(variables, goes_on)
        numbers = {"condSubgraphIndex": condition, "bodySubgraphIndex": builder.subgraph(variables, body)}
        ends = builder.op_into("WHILE", variables, [builder.tensor(x.shape, x.kind) for x in variables], **numbers)
        last = ends[1 + len(sequences) :][: len(carried)]
        result = ends[-1] if returns_sequence else last[0]
    return [result, *last[-state_count(op) :]][: len(node.outputs)]
