"""Find the parts of a tensor or a kernel that are "starved": they get almost no quantization levels."""

from dataclasses import dataclass

import numpy as np

from qat_plugin.guard.parts import VIEWS, in_three_axes, listed
from qat_plugin.numerics.grid import Grid

# A part is starved if it spreads over fewer levels than this. Levels are counted as if the range had 8 bits, so that
# the ordinary coarseness of fewer bits does not count.
_LEAST_STEPS = 1.5
_UNEVEN_EXAMPLES = 8.0
# The share of a softmax's sum that may round to zero.
_BEARABLE_LOSS = 0.02


@dataclass(frozen=True)
class Starved:
    # Broadcasts against the tensor, in three axes, or against the kernel's matrix.
    mask: np.ndarray
    view: str
    words: str
    share: float
    # The median spread of those parts.
    steps: float


def starved_values(values: np.ndarray, step: float, grid: Grid) -> Starved | None:
    values = in_three_axes(values)
    spreads = {view: values.std(axes, keepdims=True) / step for view, axes in VIEWS.items()}
    # One value has no spread, and an axis of one is no part of the tensor.
    sizes = {view: spread.size for view, spread in spreads.items()}
    views = [view for view, size in sizes.items() if size < values.size and (size > 1 or view == "channel")]
    # Examples count only if a few set the range for all.
    if "example" in views and spreads["example"].max() < _UNEVEN_EXAMPLES * np.median(spreads["example"]):
        views.remove("example")
    return _starved({view: spreads[view] for view in views}, grid) if views else None


def starved_shares(shares: np.ndarray, step: float, grid: Grid) -> Starved | None:
    """For attention's softmax. Over many keys, the small weights that round to zero add up."""
    exact = in_three_axes(shares) / (step * grid.finest_spacing)
    lost = float(exact[exact < 0.5].sum() / max(exact.sum(), 1))
    words = f"the small weights of attention, which are {lost:.0%} of their sum"
    return Starved(exact < _LEAST_STEPS, "share", words, lost, 0.5) if lost > _BEARABLE_LOSS else None


def starved_weights(columns: np.ndarray, steps: np.ndarray, grid: Grid) -> Starved | None:
    """`columns` is the kernel's matrix, with a column for each output channel."""
    squares = np.square(columns / steps)
    views = {"channel": 0, "input": 1}
    return _starved({view: np.sqrt(squares.mean(axis, keepdims=True)) for view, axis in views.items()}, grid)


def _starved(spreads: dict[str, np.ndarray], grid: Grid) -> Starved | None:
    least = _LEAST_STEPS * (grid.finest_spacing / 16 if grid.is_float else (grid.high - grid.low) / 255)
    masks = {view: (spread < least) & (spread > 0) for view, spread in spreads.items()}
    # Small examples make their channels and positions look small too.
    view = max(masks, key=lambda view: masks[view].mean() + (view == "example") * (masks[view].mean() > 0.5))
    if not masks[view].any():
        return None
    words = listed(view, np.flatnonzero(masks[view]), masks[view].size)
    either = np.logical_or.reduce(np.broadcast_arrays(*(spread < least for spread in spreads.values())))
    return Starved(either, view, words, float(masks[view].mean()), float(np.median(spreads[view][masks[view]])))
