"""The size of the arena, the memory in which LiteRT Micro loads and runs a file.

Its tail holds what the interpreter keeps. Its head holds first the interpreter's notes while it loads, and then the
tensors and the kernels' scratch buffers, which share memory by a greedy plan. The reference kernels' head and the tail
are measured. The head under CMSIS-NN is planned here, in the same way, for each kind of Cortex-M.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.exporting.litert.flatbuffer import OP_NAMES, subgraph_options

_ALIGNMENT = 16
_TYPE = schema.TensorType
_ITEM_BYTES = {_TYPE.BOOL: 1, _TYPE.INT8: 1, _TYPE.UINT8: 1, _TYPE.INT16: 2, _TYPE.FLOAT16: 2, _TYPE.INT64: 8}
# While it plans, the interpreter notes this much of each tensor and scratch buffer, and more of those in the head.
_NOTE_BYTES = 32
_PLACE_BYTES = 40
# While it prepares an op, it holds up to two descriptions of each tensor, with a zero point for each scale.
_DESCRIPTION_BYTES = 128
# Helium's depthwise kernel takes this many channels at once, whatever the tensor has.
_HELIUM_CHANNELS = 124


class Core(NamedTuple):
    # The Cortex-M4, M7 and M33 have the DSP extension, and the M55 and M85 have Helium as well.
    has_dsp: bool = False
    has_helium: bool = False
    # Built for speed, a dense layer keeps its kernel's sums in the tail.
    keeps_sums: bool = False


CORES = Core(), Core(True), Core(True, True), Core(True, True, True)


@dataclass
class _Buffer:
    size: int
    first: int = -1
    last: int = -1


def bytes_with_cmsis(content: bytes, tail: int) -> int:
    """`tail` is that of the reference kernels on a 64-bit host. A board, with its smaller pointers, needs no more."""
    model = schema.ModelT.InitFromPackedBuf(content)
    running = (head_bytes(model, core) + _kept_sums(model, core) for core in CORES)
    return padded(tail + max(_loading_bytes(model), *running))


def padded(size: int) -> int:
    """The interpreter skips the start of an arena that is not aligned."""
    return _aligned(size) + _ALIGNMENT


def head_bytes(model: Any, core: Core) -> int:
    """From the largest buffer down, each gets the first gap among those that are in use at the same time."""
    placed: list[tuple[int, int, _Buffer]] = []
    for buffer in sorted(_buffers(model, core), key=lambda buffer: -buffer.size):
        offset = 0
        others = (each for each in placed if each[2].first <= buffer.last and buffer.first <= each[2].last)
        for start, end, _ in sorted(others, key=lambda each: each[0]):
            if start - offset >= buffer.size:
                break
            offset = max(offset, end)
        placed.append((offset, offset + buffer.size, buffer))
    return max(end for _, end, _ in placed)


def _aligned(size: int, unit: int = _ALIGNMENT) -> int:
    return math.ceil(size / unit) * unit


def _shape(tensor: Any) -> list[int]:
    return [] if tensor.shape is None else list(map(int, tensor.shape))


def _name(model: Any, op: Any) -> str:
    return OP_NAMES[model.operatorCodes[op.opcodeIndex].builtinCode]


def _buffers(model: Any, core: Core) -> list[_Buffer]:
    """In the interpreter's order, which settles ties. Each has the first and the last step at which it is in use."""
    tensors = {
        tensor: _Buffer(_aligned(math.prod(_shape(tensor)) * _ITEM_BYTES.get(tensor.type, 4)))
        for graph in model.subgraphs
        for tensor in graph.tensors
        if model.buffers[tensor.buffer].data is None
    }
    scratch: dict[Any, list[_Buffer]] = {op: [] for graph in model.subgraphs for op in graph.operators or []}
    steps = itertools.count()

    def use(graph: Any, indices: Any, step: int) -> None:
        for buffer in filter(None, (tensors.get(graph.tensors[index]) for index in indices if index >= 0)):
            buffer.first = step if buffer.first < 0 else buffer.first
            buffer.last = step

    def run(graph: Any) -> int:
        step = next(steps)
        use(graph, graph.inputs, step)
        for op in graph.operators or []:
            step = next(steps)
            use(graph, op.outputs, step)
            scratch[op] = [_Buffer(_aligned(size), step, step) for size in _scratch(model, graph, op, core)]
            for index in subgraph_options(op).values():
                step = run(model.subgraphs[index])
            use(graph, (*op.inputs, *op.outputs), step)
        use(graph, graph.outputs, step)
        return step

    run(model.subgraphs[0])
    return [buffer for buffer in itertools.chain(tensors.values(), *scratch.values()) if buffer.size]


def _scratch(model: Any, graph: Any, op: Any, core: Core) -> list[int]:
    """The bytes of each scratch buffer that the op's kernel asks for."""
    inputs = [graph.tensors[index] for index in op.inputs if index >= 0]
    x, other = inputs[0], inputs[:2][-1]
    result = _shape(graph.tensors[op.outputs[0]])
    is_int8 = x.type == _TYPE.INT8
    is_quantized = is_int8 or x.type == _TYPE.INT16
    match _name(model, op):
        case "CONV_2D" if is_quantized:
            return [_columns_bytes(_shape(other)[1:3], _shape(x)[-1], _shape(other)[-1], is_int8, core)]
        case "DEPTHWISE_CONV_2D" if is_int8:
            return [_depthwise_bytes(_shape(x), _shape(other), result, op.builtinOptions, core)]
        case "FULLY_CONNECTED" if not core.keeps_sums:
            return [_sums_bytes(graph, op, core)]
        case "BATCH_MATMUL" if is_int8 and core.has_helium:
            return [4 * result[-1]]
        case "AVERAGE_POOL_2D" if is_quantized and core.has_dsp and not core.has_helium:
            return [4 * result[-1]]
        case "MEAN" | "SUM" if is_quantized:
            return [4 * math.prod(result), 4 * len(_shape(x)), 4 * math.prod(_shape(other))]
        case "MEAN" | "SUM" | "REDUCE_MAX" | "REDUCE_MIN" | "REDUCE_ALL":
            return [4 * len(_shape(x)), 4 * math.prod(_shape(other))]
        case "MIRROR_PAD":
            return [4 * len(result)] * 2
        case "ADD_N":
            return [4 * len(inputs)]
    return []


def _columns_bytes(window: list[int], channels: int, group_channels: int, is_int8: bool, core: Core) -> int:
    """A convolution copies the inputs of four positions on Helium, and elsewhere those of two, widened to 16 bits."""
    count = math.prod(window) * channels
    if not is_int8:
        return 8 * _aligned(count, 8) if core.has_helium else 4 * count
    if count == group_channels:
        return 0
    return 4 * _aligned(count, 16 if core.has_helium else 4)


def _depthwise_bytes(x: list[int], kernel: list[int], result: list[int], options: Any, core: Core) -> int:
    window = kernel[1:3]
    if core.has_helium and x[-1] == 1 < result[-1]:
        # It runs as an ordinary convolution, on a copy of the kernel.
        return _columns_bytes(window, 1, 1, True, core) + math.prod(kernel)
    is_plain = (x[0], x[-1], options.dilationHFactor, options.dilationWFactor) == (1, result[-1], 1, 1)
    if is_plain and core.has_helium:
        return 4 * _HELIUM_CHANNELS * math.prod(window)
    return 2 * math.prod(kernel) if is_plain and core.has_dsp and window != [3, 3] else 0


def _sums_bytes(graph: Any, op: Any, core: Core) -> int:
    """On Helium, a dense layer sums each unit's weights, unless it runs as a convolution."""
    kernel = graph.tensors[op.inputs[1]]
    units, depth = _shape(kernel)
    is_convolution = len(_shape(graph.tensors[op.outputs[0]])) > 2 and depth % 4 == 0
    return 4 * units if core.has_helium and kernel.type == _TYPE.INT8 and not is_convolution else 0


def _kept_sums(model: Any, core: Core) -> int:
    ops = [(graph, op) for graph in model.subgraphs for op in graph.operators or []]
    sums = (_sums_bytes(graph, op, core) for graph, op in ops if _name(model, op) == "FULLY_CONNECTED")
    return sum(map(_aligned, sums)) if core.keeps_sums else 0


def _loading_bytes(model: Any) -> int:
    """It exceeds the tensors' own memory in a small model with many ops or many channels."""
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    ops = [(graph, op) for graph in model.subgraphs for op in graph.operators or []]
    # The reference kernels ask for no more than one buffer where CMSIS-NN may ask for one.
    requests = sum(len(_scratch(model, graph, op, CORES[2])) for graph, op in ops)
    in_the_head = sum(model.buffers[tensor.buffer].data is None for tensor in tensors) + requests
    planning = _NOTE_BYTES * (len(tensors) + requests) + _PLACE_BYTES * in_the_head
    preparing = max(_descriptions_bytes(graph, op) for graph, op in ops)
    # It lists the requests, with room for a dozen more.
    return max(planning, preparing) + _ALIGNMENT * (requests + 12)


def _descriptions_bytes(graph: Any, op: Any) -> int:
    tensors = [graph.tensors[index] for index in (*op.inputs, *op.outputs) if index >= 0]
    scales = (np.size(getattr(tensor.quantization, "scale", 1)) for tensor in tensors)
    return 2 * sum(_DESCRIPTION_BYTES + 4 * count for count in scales)
