"""How a kernel trains when its scales are stored, as they are below 8 bits.

Its float weights are latent: the loss sees only the level that each is nearest to. Plain straight-through training
does badly there in three ways.

- A weight whose best value lies between two levels crosses back and forth for ever, and ends on either. Damping lets
  it settle on the nearer.
- A usual fine-tuning rate does not carry a weight across half a level in a whole run. `rate_for_levels` does.
- A kernel cannot outgrow its range, and one that shrinks rounds to zeros. `refitted` keeps its scales up with it.
"""

import math
from typing import Any

from keras import ops

from qat_plugin.numerics.qtype import MIN_SCALE, QType
from qat_plugin.numerics.shared_trace import traced_once
from qat_plugin.numerics.tracking import clipping_limit

_DAMPING = 50.0
# More would hold back weights that have good reason to move.
_MOST_DAMPING = 0.3
# At twice this, the noise of a constant rate undoes what adaptive rounding chose.
_LEVELS_PER_STEP = 0.015
_MOST_RAISED = 20.0
# A batch norm's outputs have a spread of about 1. Its gamma and beta move a whole channel, so they get half that rate.
NORM_SPREAD = 0.5
# A scale is left alone while it is at most this many times too small. Changing it rounds all of its weights anew.
_SLACK_OF_FEW_BITS, _SLACK = 1.45, 1.05
# And while the largest weight's level reaches this share of its range.
_LEAST_USED = 0.65
# However far the largest weight stands out, a new range reaches this share of it.
_LEAST_COVERED = 0.4


def _level_over_spread(qtype: QType) -> float:
    """About the width of a level, where the weights are bell-shaped and their root mean square is 1."""
    return 3 / (qtype.high - qtype.low) ** 0.8


def damping_of(size: int, qtype: QType) -> float:
    """The strength of the damping in `latent_gradient`, for a kernel of `size` weights.

    It stands for the loss's curvature along one weight, in units of a level and of that weight's gradient noise.
    That is larger where levels are wider, and where fewer weights share the layer's effect.
    """
    return min(_DAMPING * _level_over_spread(qtype) / math.sqrt(size), _MOST_DAMPING)


@traced_once
def latent_gradient(gradient: Any, pooled: Any, latent: Any, rounded: Any, damping: Any, learned_scales: Any) -> Any:
    """From the gradient at the rounded weight, an estimate of that at the latent one (Lee et al. 2021).

    `pooled` is the replicas' mean gradient, with which the result does not depend on how a batch is split. `damping` is
    over the scales. `learned_scales` answer the outward push on clipped weights, which would run from them. So if those
    are given, that push is left out.
    """
    off_level = latent - rounded
    damped = gradient + ops.abs(pooled) * off_level * damping
    if learned_scales is None:
        return damped
    is_pushed_out = (ops.abs(off_level) > learned_scales / 2) & (pooled * off_level < 0)
    return ops.where(is_pushed_out, 0.0, damped)


@traced_once
def rate_for_levels(rate: Any, peak_rate: float, spread: Any, qtype: QType) -> Any:
    """For an optimizer whose step is about its rate, and weights whose root mean square is `spread`.

    A run that peaks below the rate that suits the levels is raised by one factor throughout. Its decay must keep
    its shape, as that is when the weights settle.
    """
    suitable = spread * (_LEVELS_PER_STEP * _level_over_spread(qtype))
    raised = rate * ops.minimum(suitable / max(peak_rate, MIN_SCALE), _MOST_RAISED)
    # A callback may take the rate above the peak that was foreseen.
    return ops.maximum(rate, ops.minimum(raised, suitable))


@traced_once
def rate_for_kernel(rate: Any, peak_rate: float, weights: Any, qtype: QType) -> Any:
    return rate_for_levels(rate, peak_rate, ops.sqrt(ops.mean(ops.square(weights))), qtype)


@traced_once
def peak_and_spread(weights: Any, axis: int) -> tuple[Any, Any]:
    """The largest magnitude and the root mean square along `axis`."""
    squares = ops.square(weights)
    return ops.sqrt(ops.max(squares, axis)), ops.sqrt(ops.mean(squares, axis))


@traced_once
def refitted(state: tuple[Any], measured: tuple[Any, Any, Any], qtype: QType) -> tuple[Any]:
    """The stored scales in `state`, fitted anew where they no longer suit their weights.

    `measured` has the scales with their gains, and the peak and the root mean square of their weights.
    """
    (stored,), (scales, peaks, spreads) = state, measured
    reach = scales * ((qtype.high - qtype.low) / 2)
    wanted = ops.clip(clipping_limit(spreads, qtype), peaks * _LEAST_COVERED, peaks)
    edge = scales * (0.5 - qtype.low)
    is_small = wanted > edge * (_SLACK_OF_FEW_BITS if qtype.has_few_bits else _SLACK)
    is_large = peaks + scales / 2 < reach * _LEAST_USED
    # A channel of zeros keeps its scale, and so does one that has diverged.
    is_usable = ops.isfinite(spreads) & (peaks > MIN_SCALE * qtype.high)
    return (stored * ops.where((is_small | is_large) & is_usable, wanted / reach, 1.0),)
