"""Give the finished ops of a microcontroller's file the shapes that CMSIS-NN, the kernels of a Cortex-M, gets right.

Most rules run the same op on another view of its tensors. They see the converter's ops as well as ours. All sizes are
fixed.
"""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from qat_plugin.errors import DeviceError
from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor
from qat_plugin.numerics.qtype import INT16

Sizes = tuple[int, ...]

_MOST_AXES = 4
_MOST_JOINED = 10
# Kernels hold some sizes in 16 bits. A transposition on Helium holds seven rows' offsets in those.
_LARGEST_SIZE = 2**16 - 1
_LONGEST_ROW = _LARGEST_SIZE // 7
# The ops that move, pick or blend values, and that LiteRT Micro has for no integers but int8.
_WITHOUT_INT16 = (
    "ARG_MAX",
    "ARG_MIN",
    "DEPTH_TO_SPACE",
    "GATHER",
    "MIRROR_PAD",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "RESIZE_BILINEAR",
    "SPACE_TO_DEPTH",
)


@dataclass(frozen=True)
class _Op:
    """An operator that is to be written again."""

    builder: Builder
    name: str
    operator: Any

    @property
    def inputs(self) -> list[Tensor]:
        return [self.builder.tensor_at(index) for index in self.operator.inputs if index >= 0]

    @property
    def result(self) -> Tensor:
        return self.builder.tensor_at(self.operator.outputs[0])

    def values_of(self, x: Tensor) -> np.ndarray:
        values = self.builder.values_of(x)
        if values is None:
            self.refuse("its result's shape depends on the data", "Give that call constant arguments")
        return values

    def keep(self) -> None:
        self.builder.graph.operators.append(self.operator)

    def on(self, inputs: Sequence[Tensor], shape: Sequence[int], **options: Any) -> Tensor:
        """The same op, with other tensors in place of its first inputs and its result."""
        result = self._tensor_like(self.result, shape)
        operator = copy.deepcopy(self.operator)
        operator.inputs = [*(x.index for x in inputs), *operator.inputs[len(inputs) :]]
        operator.outputs = [result.index]
        for key, value in options.items():
            setattr(operator.builtinOptions, key, value)
        self.builder.graph.operators.append(operator)
        return result

    def view(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.shape == tuple(shape):
            return x
        result = self._tensor_like(x, shape)
        self.builder.copy(x, result)
        return result

    def finish(self, x: Tensor) -> None:
        self.builder.copy(x, self.result)

    def refuse(self, reason: str, remedy: str) -> NoReturn:
        raise DeviceError(f"A Cortex-M cannot run the {self.name} of {self.builder.layer!r}: {reason}. {remedy}.")

    def _tensor_like(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        tensors = self.builder.graph.tensors
        result = self.builder.tensor(tuple(map(int, shape)), x.kind)
        tensors[result.index].quantization = tensors[x.index].quantization
        return result


def _sizes(x: Tensor) -> Sizes:
    return tuple(size or 1 for size in x.shape)


def _transpose(op: _Op) -> None:
    """With five axes it is wrong. Where it swaps the last two, it assumes that it does so, and that rows are short."""
    x, order_tensor = op.inputs
    given = op.values_of(order_tensor).ravel().tolist()
    sizes, order = _merged_runs(_sizes(x), given)
    swaps_rows = len(given) == 2 or (len(given) == _MOST_AXES and given[:2] == [0, 1])
    has_safe_rows = given != sorted(given) and max(_sizes(x)[-2:]) <= _LONGEST_ROW
    if len(given) <= _MOST_AXES and (has_safe_rows or not swaps_rows):
        op.keep()
        return
    for view, step in _transpositions(sizes, order):
        x = op.on([op.view(x, view), op.builder.integers(step)], [view[axis] for axis in step])
    op.finish(x)


def _merged_runs(sizes: Sizes, order: Sequence[int]) -> tuple[Sizes, list[int]]:
    """The same transposition without axes of size one, and with the axes that stay neighbours as one."""
    axes = [axis for axis, size in enumerate(sizes) if size > 1]
    runs: list[list[int]] = []
    for place in (axes.index(axis) for axis in order if axis in axes):
        if runs and runs[-1][-1] == place - 1:
            runs[-1].append(place)
        else:
            runs.append([place])
    before = sorted(runs)
    merged = tuple(math.prod(sizes[axes[place]] for place in run) for run in before)
    return merged, [before.index(run) for run in runs]


def _transpositions(sizes: Sizes, order: list[int]) -> list[tuple[Sizes, list[int]]]:
    """The shape and the order of each step. Of too many axes, one is moved to its place at a time."""
    if len(sizes) < 2:
        return []
    if len(sizes) == 2:
        return [((1, *sizes), [0, 2, 1])]
    if len(sizes) <= _MOST_AXES:
        return [(sizes, order)]
    steps = []
    axes = sorted(order)
    for place, axis in enumerate(order):
        now = axes.index(axis)
        if now != place:
            groups = axes[:place], axes[place:now], [axis], axes[now + 1 :]
            steps.append((tuple(math.prod(sizes[each] for each in group) for group in groups), [0, 2, 1, 3]))
            axes.insert(place, axes.pop(now))
    return steps


def _pad(op: _Op) -> None:
    """It reads only four axes, so more are padded one at a time."""
    x, widths = op.inputs[:2]
    sizes = list(_sizes(x))
    if len(sizes) <= _MOST_AXES:
        op.keep()
        return
    for axis, both in enumerate(op.values_of(widths).reshape(-1, 2)):
        if both.any():
            outer, inner = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
            inputs = [op.view(x, (outer, sizes[axis], inner)), op.builder.integers([(0, 0), both, (0, 0)])]
            sizes[axis] += both.sum()
            x = op.on(inputs, (outer, sizes[axis], inner))
    op.finish(x)


def _merged_broadcast(op: _Op, shapes: Sequence[Sizes], most: int) -> list[Sizes]:
    """The operands' shapes and the result's, with neighbouring axes as one where the same operand is repeated."""
    columns = list(itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1))[::-1]
    larger = [column for column in columns if max(column) > 1]
    runs = [list(run) for _, run in itertools.groupby(larger, key=lambda column: [size > 1 for size in column])]
    if len(runs) > most:
        op.refuse(
            "it broadcasts along too many separate axes", "Move the axes that an operand lacks next to each other"
        )
    merged = [tuple(math.prod(column[side] for column in run) for run in runs) for side in range(len(shapes))]
    return [*merged, np.broadcast_shapes(*merged)]


def _extreme(op: _Op) -> None:
    """It aborts on five axes, and skips values of an operand that is repeated along the last two."""
    shapes = list(map(_sizes, op.inputs))
    is_plain = all(shape == op.result.shape or math.prod(shape) == 1 for shape in shapes)
    if is_plain and len(op.result.shape) <= _MOST_AXES:
        op.keep()
        return
    *views, shape = _merged_broadcast(op, shapes, _MOST_AXES)
    op.finish(op.on(list(map(op.view, op.inputs, views)), shape))


def _product(op: _Op) -> None:
    """It refuses five axes."""
    if len(op.result.shape) <= _MOST_AXES:
        op.keep()
        return
    stacks = _merged_broadcast(op, [_sizes(x)[:-2] for x in op.inputs], _MOST_AXES - 2)
    *views, shape = ((*stack, *_sizes(x)[-2:]) for stack, x in zip(stacks, [*op.inputs, op.result], strict=True))
    op.finish(op.on(list(map(op.view, op.inputs, views)), shape))


def _dense(op: _Op) -> None:
    """It aborts on a result of five axes, and with a single scale, as one unit has, on a result of three."""
    *rows, units = _sizes(op.result)
    has_one_scale = op.inputs[1].qparams.scale
    if len(rows) < (2 if has_one_scale else _MOST_AXES):
        op.keep()
        return
    op.finish(op.on([], (math.prod(rows), units), keepNumDims=False))


def _softmax(op: _Op) -> None:
    """In 16 bits, that of a single value overflows to -1."""
    result = op.result
    if not (result.qparams.is_wide and result.shape[-1] == 1):
        op.keep()
        return
    rows = (math.prod(_sizes(result)), 1)
    one = op.builder.qvalues(INT16.high, result.qparams)
    op.finish(op.builder.each("MAXIMUM", op.on([op.view(op.inputs[0], rows)], rows), one))


def _concatenation(op: _Op) -> None:
    """LiteRT Micro joins ten tensors at most."""
    parts = op.inputs
    axis = op.operator.builtinOptions.axis
    op.operator.inputs = []
    while len(parts) > _MOST_JOINED:
        parts = [_joined(op, parts[start : start + _MOST_JOINED], axis) for start in range(0, len(parts), _MOST_JOINED)]
    op.operator.inputs = [x.index for x in parts]
    op.keep()


def _joined(op: _Op, parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(_sizes(op.result))
    shape[axis] = sum(_sizes(x)[axis] for x in parts)
    return op.on(parts, shape) if len(parts) > 1 else parts[0]


def _convolution(op: _Op) -> None:
    x, kernel = op.inputs[:2]
    is_pointwise = kernel.shape[1:] == (1, 1, x.shape[-1])
    is_int8 = x.qparams.scale and not x.qparams.is_wide
    if is_int8 and not is_pointwise and max(*_sizes(x), *_sizes(op.result)) > _LARGEST_SIZE:
        op.refuse(f"an axis has over {_LARGEST_SIZE:,} values", "Give the model a shorter input")
    op.keep()


_RULES: dict[str, Callable[[_Op], None]] = {
    "BATCH_MATMUL": _product,
    "CONCATENATION": _concatenation,
    "CONV_2D": _convolution,
    "FULLY_CONNECTED": _dense,
    "MAXIMUM": _extreme,
    "MINIMUM": _extreme,
    "PAD": _pad,
    "PADV2": _pad,
    "SOFTMAX": _softmax,
    "TRANSPOSE": _transpose,
}


def _write(op: _Op) -> None:
    x = op.inputs[0]
    is_wide = x.qparams.is_wide and op.name in _WITHOUT_INT16
    # The converter's ops get 16-bit values as int32, with a scale.
    scale = getattr(op.builder.graph.tensors[x.index].quantization, "scale", None)
    is_widened = x.kind == "int32" and scale is not None
    if is_wide or (is_widened and op.name in (*_WITHOUT_INT16, "TRANSPOSE")):
        _on_floats(op)
    else:
        _RULES.get(op.name, _Op.keep)(op)


def _on_floats(op: _Op) -> None:
    """The same integers as floats, which hold them exactly."""
    builder, operator, result = op.builder, op.operator, op.result
    operator.inputs = [builder.each("CAST", op.inputs[0], kind="float32").index, *operator.inputs[1:]]
    if op.name.startswith("ARG_"):
        op.keep()
        return
    found = builder.tensor(result.shape, "float32")
    operator.outputs = [found.index]
    _write(op)
    if op.name == "RESIZE_BILINEAR":
        found = builder.each("ROUND", found)
    builder.op_into("CAST", [found], [result])


def repair_for_cmsis(builder: Builder) -> None:
    main = builder.graph
    written = iter(builder.ops())
    for graph in main, *builder.subgraphs:
        builder.graph = graph
        operators, graph.operators = graph.operators, []
        for operator, op in zip(operators, written, strict=False):
            builder.layer = op.layer
            _write(_Op(builder, op.name, operator))
    builder.graph = main
