"""Measure each output, and each part of it, against its own size, so that large values cannot hide small ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from keras import tree

from qat_plugin.frontend.graph import Graph, Tensor
from qat_plugin.frontend.importing import keeps_grid
from qat_plugin.frontend.modes import LayerWrapper
from qat_plugin.frontend.rows.arithmetic import activation_name
from qat_plugin.layers.activation import Quantizer

# The axes that are averaged over, in an array of examples by positions by channels.
VIEWS = {"channel": (0, 1), "position": (0, 2), "example": (1, 2)}
# Channels, or positions, within this factor in size are measured together. Singly, some would look damaged by chance.
_BAND = 4.0
# From this band on, 64 times smaller than the whole, even one channel or position among hundreds counts.
_APART = 3
# An output with more channels than this is used as a whole: for its largest score, or as an embedding.
WIDE = 64
# Fewer values than this have no spread to speak of, so their size stands in for it.
_FEW = 8
# Smaller groups are ignored: they are a wide feature map's weakest channels, or examples that happen to be near zero.
_LEAST_SHARE = {"channel": 1 / 256, "position": 1 / 256, "example": 1 / 2}


def in_three_axes(values: np.ndarray) -> np.ndarray:
    """As examples by positions by channels."""
    values = values.reshape(-1, 1) if values.ndim < 2 else values
    return values.reshape(len(values), -1, values.shape[-1])


def listed(view: str, indices: Sequence[int] | np.ndarray, total: int) -> str:
    """Such as "channels 4 to 6", or a count where the indices are many and scattered."""
    if len(indices) == total:
        return f"all {view}s" if total > 1 else "all values"
    if view == "example" or (len(indices) > 4 and indices[-1] - indices[0] >= len(indices)):
        return f"{len(indices):,} of {total:,} {view}s"
    if len(indices) > 2 and indices[-1] - indices[0] < len(indices):
        return f"{view}s {indices[0]} to {indices[-1]}"
    return f"{view}{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"


def squashing(graph: Graph, tensor: Tensor) -> str:
    """The name of the softmax or sigmoid whose result `tensor` holds, or nothing."""
    node = graph.producer.get(tensor)
    while node and (isinstance(node.op, Quantizer) or keeps_grid(node)):
        node = graph.producer.get(node.inputs[0])
    op = node and (node.op.layer if isinstance(node.op, LayerWrapper) else node.op)
    name = activation_name(op, any_package=True)
    return name if name in ("softmax", "sigmoid") else ""


def output_names(graph: Graph) -> list[str]:
    paths = [path for path, _ in tree.flatten_with_path(graph.output_structure)]
    names = graph.output_names or [f"output_{index}" for index in range(len(paths))]
    return [path[-1] if path and isinstance(path[-1], str) else name for path, name in zip(paths, names, strict=True)]


@dataclass(frozen=True)
class Part:
    """A whole output, or some of its channels, positions or examples."""

    output: int
    output_name: str
    # Such as "channels 4 to 6". Empty for a whole output.
    words: str
    view: str
    indices: np.ndarray | slice
    # The float values' variance in the part, which its squared error is measured against.
    variance: float

    def described(self, error: float) -> str:
        size = f"{error:.0%}" if error < 10 else "over 1000%"
        return f"the output {self.output_name!r} is {size} off" + f" in {self.words}" * bool(self.words)


class Parts:
    """`expected` are the float function's outputs. An error of 1 is no better than a constant."""

    def __init__(self, graph: Graph, expected: Sequence[np.ndarray]) -> None:
        self._are_logits = graph.gives_logits
        self._expected = {
            index: self._as_read(values)
            for index, values in enumerate(expected)
            if values.size and values.dtype.kind not in "OSU" and not _is_ranking(values)
        }
        names = output_names(graph)
        self.parts = [
            part
            for index, values in self._expected.items()
            for part in _parts(
                index, names[index], values, self._are_logits or bool(squashing(graph, graph.outputs[index]))
            )
        ]
        self.widths = np.array([self._expected[part.output].shape[-1] for part in self.parts])
        self.is_whole = np.array([not part.words for part in self.parts], bool)

    def _as_read(self, values: np.ndarray) -> np.ndarray:
        """Logits become probabilities: a language model's have an offset per token that dwarfs their differences."""
        values = in_three_axes(values.astype(float))
        if self._are_logits:
            values = np.exp(values - values.max(-1, keepdims=True))
            values /= values.sum(-1, keepdims=True)
        return values

    def errors(self, actual: Sequence[np.ndarray]) -> np.ndarray:
        """One for each of `parts`."""
        means = {}
        for index, expected in self._expected.items():
            values = self._as_read(actual[index])
            # The shape of a list of detections, for one, depends on the values.
            with np.errstate(invalid="ignore"):
                difference = values - expected if values.shape == expected.shape else 0 * expected
            squares = np.where(np.isfinite(expected), np.nan_to_num(np.square(difference), nan=1e60, posinf=1e60), 0)
            means[index] = {view: squares.mean(axes) for view, axes in VIEWS.items()}
        return np.sqrt([means[part.output][part.view][part.indices].mean() / part.variance for part in self.parts])


def _parts(output: int, name: str, values: np.ndarray, probabilities: bool) -> Iterator[Part]:
    values = np.where(np.isfinite(values), values, 0)
    # Probabilities are measured only as a whole: a small one means "no", whatever its exact value.
    whole = float(_size_of_probabilities(values) if probabilities else _variance(values, None))
    if whole:
        yield Part(output, name, "", "channel", slice(None), whole)
    for view, axes in VIEWS.items() if whole and not probabilities else ():
        count = np.prod(np.take(values.shape, axes))
        variances = _variance(values, axes) if count >= _FEW else np.square(values).mean(axes)
        # After a ReLU, a channel that is mostly zero is small by nature, and is ignored. It still counts if the
        # output has few channels and this one is far smaller than its zeros explain.
        firing = np.count_nonzero(values, axes)
        stands_out = (view == "channel" and len(variances) <= WIDE) & (firing >= _FEW) & (variances * _BAND**4 < whole)
        alive = np.flatnonzero(((firing * 2 > count) | stands_out) & (variances > 0))
        bands = np.floor(np.log(whole / variances[alive]) / np.log(_BAND**2)).clip(0)
        for band in np.unique(bands[bands > 0]):
            indices = alive[bands >= band if view == "example" else bands == band]
            # A band far below the rest, with a gap above it, is a separate quantity, so it counts however small it is.
            is_apart = view != "example" and count >= _FEW and band >= _APART and band - 1 not in bands
            # With few values per part, some parts are this small by chance, so a band needs more members to count.
            least = max(_LEAST_SHARE[view], 2 / _BAND**band if count < _FEW else 0) * len(variances)
            if is_apart or len(indices) >= (max(least, _FEW) if view == "example" else least):
                words = listed(view, indices, len(variances))
                yield Part(output, name, words, view, indices, float(variances[indices].mean()))


def _size_of_probabilities(values: np.ndarray) -> float:
    """With few classes, measure from the nearer of 0 and 1, or a near-certain class would hide the rare one."""
    squares = np.square(values).mean((0, 1))
    return (np.minimum(squares, np.square(1 - values).mean((0, 1))) if len(squares) <= WIDE else squares).mean()


def _is_ranking(values: np.ndarray) -> bool:
    """Whether these are indices, as from top-k. Their size means nothing, and near ties swap them."""
    is_list = values.dtype.kind == "i" and values.ndim > 1 and values.shape[-1] > 1
    return is_list and bool(np.diff(np.sort(values)).all())


def _variance(values: np.ndarray, axes: tuple[int, ...] | None) -> np.ndarray:
    """A constant has no variance, so its square is used."""
    variance, square = values.var(axes), np.square(values).mean(axes)
    return np.where(variance > 1e-10 * square, variance, square)
