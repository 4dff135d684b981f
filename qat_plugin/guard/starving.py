"""Find the values of a tensor or a kernel that are "starved": they get almost no quantization levels."""

from dataclasses import dataclass

import numpy as np

from qat_plugin.guard.parts import VIEWS, describe_indices, in_three_axes
from qat_plugin.numerics.qtype import QType

# Values are starved if they spread over fewer levels than this. Levels are counted as if the range had 8 bits, so that
# the ordinary coarseness of fewer bits does not count.
_MIN_LEVELS = 1.5
# Examples are uneven if the widest spreads this many times as far as the median one.
_UNEVEN_EXAMPLES = 8.0
# The share of a softmax's sum that may round to zero.
_MAX_LOST_ATTENTION = 0.02


@dataclass(frozen=True)
class Starved:
    # Broadcasts against the tensor, in three axes, or against the kernel's matrix.
    mask: np.ndarray
    # What is starved: "channel", "position" or "example", a kernel's "input", or "attention".
    view: str
    description: str
    share: float
    # The median number of levels that they spread over.
    levels: float


def starved_values(values: np.ndarray, scale: float, qtype: QType) -> Starved | None:
    values = in_three_axes(values)
    spreads = {}
    for view, axes in VIEWS.items():
        spread = values.std(axes, keepdims=True) / scale
        # One value has no spread, and an axis of one is no part of the tensor.
        if spread.size == values.size or (spread.size == 1 and view != "channel"):
            continue
        # Examples count only if a few set the range for all.
        if view == "example" and spread.max() < _UNEVEN_EXAMPLES * np.median(spread):
            continue
        spreads[view] = spread
    return _starved(spreads, qtype) if spreads else None


def starved_attention(weights: np.ndarray, scale: float, qtype: QType) -> Starved | None:
    """For attention's softmax. Over many keys, the small weights that round to zero add up."""
    levels = in_three_axes(weights) / (scale * qtype.finest_spacing)
    lost = float(levels[levels < 0.5].sum() / max(levels.sum(), 1))
    if not lost > _MAX_LOST_ATTENTION:
        return None
    description = f"the small weights of attention, which are {lost:.0%} of their sum"
    return Starved(levels < _MIN_LEVELS, "attention", description, lost, levels=0.5)


def starved_weights(columns: np.ndarray, scales: np.ndarray, qtype: QType) -> Starved | None:
    """`columns` is the kernel's matrix, with a column for each output channel."""
    squares = np.square(columns / scales)
    spreads = {
        "channel": np.sqrt(squares.mean(0, keepdims=True)),
        "input": np.sqrt(squares.mean(1, keepdims=True)),
    }
    return _starved(spreads, qtype)


def _starved(spreads: dict[str, np.ndarray], qtype: QType) -> Starved | None:
    """`spreads` are in units of the scale. The view with the largest starved share describes the result."""
    level = qtype.finest_spacing / 16 if qtype.is_float else (qtype.high - qtype.low) / 255
    narrow = {view: spread < _MIN_LEVELS * level for view, spread in spreads.items()}
    masks = {view: narrow[view] & (spread > 0) for view, spread in spreads.items()}
    shares = {view: float(mask.mean()) for view, mask in masks.items()}
    # Small examples make their channels and positions look small too.
    view = "example" if shares.get("example", 0) > 0.5 else max(shares, key=shares.__getitem__)
    mask = masks[view]
    if not mask.any():
        return None
    description = describe_indices(view, np.flatnonzero(mask), mask.size)
    in_any_view = np.logical_or.reduce(np.broadcast_arrays(*narrow.values()))
    levels = float(np.median(spreads[view][mask]))
    return Starved(in_any_view, view, description, shares[view], levels)
