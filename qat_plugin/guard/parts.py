"""Measure each output, and each part of it, against its own size, so that large values cannot hide small ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from keras import tree

from qat_plugin.ir.ops import Affine, Clip, Concatenate, Line
from qat_plugin.layers.activation import Quantizer
from qat_plugin.tracing.graph import Graph, Tensor
from qat_plugin.tracing.importing import keeps_quantization, op_of
from qat_plugin.tracing.modes import LayerWrapper
from qat_plugin.tracing.rows.arithmetic import activation_name

# The axes that are averaged over, in an array of examples by positions by channels.
VIEWS = {"channel": (0, 1), "position": (0, 2), "example": (1, 2)}
# Channels, or positions, within this factor in size are measured together. Singly, some would look damaged by chance.
_BAND = 4.0
# From this band on, 64 times smaller than the whole, even one channel or position among hundreds counts.
_DISTANT_BAND = 3
# An output with more channels than this is used as a whole: for its largest score, or as an embedding.
WIDE = 64
# Fewer values than this have no spread to speak of, so their size stands in for it.
_FEW = 8
# Smaller groups are ignored: they are a wide feature map's weakest channels, or examples that happen to be near zero.
_MIN_SHARE = {"channel": 1 / 256, "position": 1 / 256, "example": 1 / 2}
_BOUNDS = {
    **dict.fromkeys(("tanh", "hard_tanh", "softsign"), (-1.0, 1.0)),
    **dict.fromkeys(("sigmoid", "hard_sigmoid"), (0.0, 1.0)),
}
# Shares of a bounded output's range. Values within the first of a bound count as spreading over at least the second.
_SATURATED, _LEAST_SPREAD = 1 / 16, 1 / 8
# The squared error of a value that is not finite.
_HUGE = 1e60


def in_three_axes(values: np.ndarray) -> np.ndarray:
    """As examples by positions by channels."""
    values = values.reshape(-1, 1) if values.ndim < 2 else values
    return values.reshape(len(values), -1, values.shape[-1])


def describe_indices(view: str, indices: Sequence[int] | np.ndarray, total: int) -> str:
    """Such as "channels 4 to 6", or a count where the indices are many and scattered."""
    count = len(indices)
    if count == total:
        return f"all {view}s" if total > 1 else "all values"
    is_contiguous = indices[-1] - indices[0] < count
    if view == "example" or (count > 4 and not is_contiguous):
        return f"{count:,} of {total:,} {view}s"
    if count > 2 and is_contiguous:
        return f"{view}s {indices[0]} to {indices[-1]}"
    noun = f"{view}s" if count > 1 else view
    return f"{noun} {', '.join(map(str, indices))}"


def output_activation(graph: Graph, tensor: Tensor) -> str:
    """The name of the softmax or sigmoid whose result `tensor` holds, or nothing."""
    node = graph.producer.get(tensor)
    while node and (isinstance(node.op, Quantizer) or keeps_quantization(node)):
        node = graph.producer.get(node.inputs[0])
    if node is None:
        return ""
    layer = node.op.layer if isinstance(node.op, LayerWrapper) else node.op
    name = activation_name(layer, any_package=True)
    return name if name in ("softmax", "sigmoid") else ""


def _bounds(graph: Graph, tensor: Tensor) -> tuple[float, float] | None:
    """The least and the largest value that `tensor` can hold, if a function such as tanh sets those."""
    node = graph.producer.get(tensor)
    if node is None:
        return None
    if isinstance(node.op, Quantizer) or keeps_quantization(node):
        return _bounds(graph, node.inputs[0])
    layer = node.op.layer if isinstance(node.op, LayerWrapper) else node.op
    if bounds := _BOUNDS.get(activation_name(layer, any_package=True)):
        return bounds
    op = op_of(node)
    if isinstance(op, Clip):
        return op.bounds if np.isfinite(op.bounds).all() else None
    if not isinstance(op, Line | Affine | Concatenate) or not op.exact or op.is_normalization:
        return None
    # Not before, since reading a kernel rounds it.
    op = op_of(node, reads_weights=True)
    of_inputs = [bounds for source in node.inputs if (bounds := _bounds(graph, source))]
    if len(of_inputs) < len(node.inputs):
        return None
    lows, highs = np.transpose(of_inputs)
    if not isinstance(op, Concatenate):
        lows, highs = (end[0] * op.factor + op.offset for end in (lows, highs))
    ends = np.append(lows, highs)
    # Channels of unlike ranges, such as boxes beside scores, are separate quantities.
    return (ends.min(), ends.max()) if np.ptp(ends) <= _BAND * np.abs(highs - lows).min() else None


def _output_names(graph: Graph) -> list[str]:
    """An output's key in a dict, or else its layer's name."""
    paths = [path for path, _ in tree.flatten_with_path(graph.output_structure)]
    names = graph.output_names or [f"output_{index}" for index in range(len(paths))]
    keys = [path[-1] if path else None for path in paths]
    return [key if isinstance(key, str) else name for key, name in zip(keys, names, strict=True)]


@dataclass(frozen=True)
class OutputSlice:
    """A whole output, or some of its channels, positions or examples."""

    output: int
    output_name: str
    # Such as "channels 4 to 6". Empty for a whole output.
    words: str
    view: str
    indices: np.ndarray | slice
    # The float values' variance in the slice, which its squared error is measured against.
    variance: float

    @property
    def is_whole(self) -> bool:
        return not self.words

    def described(self, error: float) -> str:
        size = f"{error:.0%}" if error < 10 else "over 1000%"
        place = "" if self.is_whole else f" in {self.words}"
        return f"the output {self.output_name!r} is {size} off{place}"


class OutputSlices:
    """`expected` are the float function's outputs. An error of 1 is no better than a constant."""

    def __init__(self, graph: Graph, expected: Sequence[np.ndarray]) -> None:
        self._are_logits = graph.gives_logits
        self._expected = {
            index: self._as_compared(values) for index, values in enumerate(expected) if _is_measurable(values)
        }
        names = _output_names(graph)
        self.parts: list[OutputSlice] = []
        for index, values in self._expected.items():
            are_probabilities = self._are_logits or bool(output_activation(graph, graph.outputs[index]))
            slices = list(_slices(index, names[index], values, are_probabilities))
            bounds = None if are_probabilities else _bounds(graph, graph.outputs[index])
            self.parts += [_allowing_for_saturation(part, values, *bounds) for part in slices] if bounds else slices
        # For each part: whether its output is wide, and whether it is all of that output.
        self.is_wide = np.array([self._expected[part.output].shape[-1] > WIDE for part in self.parts], bool)
        self.is_whole = np.array([part.is_whole for part in self.parts], bool)

    def errors(self, actual: Sequence[np.ndarray]) -> np.ndarray:
        """One for each of `parts`."""
        means = {}
        for index, expected in self._expected.items():
            squares = _squared_errors(expected, self._as_compared(actual[index]))
            for view in {part.view for part in self.parts if part.output == index}:
                means[index, view] = squares.mean(VIEWS[view])
        return np.sqrt([means[part.output, part.view][part.indices].mean() / part.variance for part in self.parts])

    def _as_compared(self, values: np.ndarray) -> np.ndarray:
        """Logits become probabilities: a language model's have an offset per token that dwarfs their differences."""
        if not self._are_logits:
            return in_three_axes(values.astype(float))
        # In float32 and in place, or this would take longer than the model does.
        values = in_three_axes(values)
        values = (values - values.max(-1, keepdims=True)).astype(np.float32, copy=False)
        np.exp(values, out=values)
        values /= values.sum(-1, keepdims=True)
        return values


def _squared_errors(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    # The shape of a list of detections, for one, depends on the values.
    if actual.shape != expected.shape:
        return np.zeros_like(expected)
    with np.errstate(invalid="ignore", over="ignore"):
        squares = actual - expected
        squares *= squares
    if np.isfinite(squares.sum()):
        return squares
    squares = np.nan_to_num(squares.astype(float), nan=_HUGE, posinf=_HUGE)
    return np.where(np.isfinite(expected), squares, 0)


def _slices(output: int, name: str, values: np.ndarray, are_probabilities: bool) -> Iterator[OutputSlice]:
    values = np.where(np.isfinite(values), values, 0)
    whole = float(_size_of_probabilities(values) if are_probabilities else _variance(values, None))
    if not whole:
        return
    yield OutputSlice(output, name, "", "channel", slice(None), whole)
    # Probabilities are measured only as a whole: a small one means "no", whatever its exact value.
    if are_probabilities:
        return
    for view in VIEWS:
        for indices, variances in _small_bands(values, view, whole):
            words = describe_indices(view, indices, len(variances))
            yield OutputSlice(output, name, words, view, indices, float(variances[indices].mean()))


def _allowing_for_saturation(part: OutputSlice, values: np.ndarray, low: float, high: float) -> OutputSlice:
    """Values at a bound hardly vary, as in an image's black border. What counts there is the whole range."""
    own = np.mean(values, VIEWS[part.view])[part.indices]
    span = high - low
    if np.minimum(own - low, high - own).mean() > _SATURATED * span:
        return part
    return replace(part, variance=max(part.variance, (_LEAST_SPREAD * span) ** 2))


def _small_bands(values: np.ndarray, view: str, whole: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The indices of each group that is far smaller than the variance `whole`, with the variances of all."""
    axes = VIEWS[view]
    count = np.prod(np.take(values.shape, axes))
    has_spread = count >= _FEW
    variances = _variance(values, axes) if has_spread else np.square(values).mean(axes)

    # After a ReLU, a channel that is mostly zero is small by nature, and is ignored. It still counts if the
    # output has few channels and this one is far smaller than its zeros explain.
    nonzero = np.count_nonzero(values, axes)
    counts = nonzero * 2 > count
    if view == "channel" and len(variances) <= WIDE:
        counts |= (nonzero >= _FEW) & (variances * _BAND**4 < whole)
    alive = np.flatnonzero(counts & (variances > 0))

    bands = np.floor(np.log(whole / variances[alive]) / np.log(_BAND**2))
    for band in np.unique(bands[bands > 0]):
        # With few values each, some are this small by chance, so a band needs more members to count.
        by_chance = 0 if has_spread else 2 / _BAND**band
        min_size = max(_MIN_SHARE[view], by_chance) * len(variances)
        if view == "example":
            indices = alive[bands >= band]
            min_size = max(min_size, _FEW)
        else:
            indices = alive[bands == band]
            # A band far below the rest, with a gap above it, is a separate quantity, however few it holds.
            if has_spread and band >= _DISTANT_BAND and band - 1 not in bands:
                min_size = 0
        if len(indices) >= min_size:
            yield indices, variances


def _size_of_probabilities(values: np.ndarray) -> float:
    """With few classes, measure from the nearer of 0 and 1, or a near-certain class would hide the rare one."""
    squares = np.square(values).mean((0, 1))
    if len(squares) <= WIDE:
        from_one = np.square(1 - values).mean((0, 1))
        squares = np.minimum(squares, from_one)
    return squares.mean()


def _is_measurable(values: np.ndarray) -> bool:
    is_text = values.dtype.kind in "OSU"
    return values.size > 0 and not is_text and not _is_ranking(values)


def _is_ranking(values: np.ndarray) -> bool:
    """Whether these are indices, as from top-k. Their size means nothing, and near ties swap them."""
    is_list = values.dtype.kind == "i" and values.ndim > 1 and values.shape[-1] > 1
    return is_list and bool(np.diff(np.sort(values)).all())


def _variance(values: np.ndarray, axes: tuple[int, ...] | None) -> np.ndarray:
    """A constant has no variance, so its square is used."""
    variance = values.var(axes)
    square = np.square(values).mean(axes)
    return np.where(variance > 1e-10 * square, variance, square)
