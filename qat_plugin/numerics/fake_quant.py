"""Fake quantization: the real op going forward, and the gradients that training wants going back."""

from typing import Any

import keras
from keras import ops

from qat_plugin.numerics.grid import Grid


def snap(x: Any, step: Any, grid: Grid) -> Any:
    """Round float32 `x` to the grid. A vector `step` holds one step per index of the last axis."""
    # Bounds that are whole multiples of the step leave the op nothing to nudge.
    bounds = step * grid.low, step * grid.high
    options = {"num_bits": grid.bits, "narrow_range": grid.narrow}
    if keras.backend.backend() != "tensorflow":
        return keras.quantizers.fake_quant_with_min_max_vars(
            x, *bounds, **options, axis=-1 if len(step.shape) else None
        )
    # Keras emits the same ops, but behind reshapes and transposes that hide a constant range from converters.
    import tensorflow as tf

    if len(step.shape):
        return tf.quantization.fake_quant_with_min_max_vars_per_channel(x, *bounds, **options)
    return tf.quantization.fake_quant_with_min_max_vars(x, *bounds, **options)


def fake_quantize(x: Any, step: Any, grid: Grid, *, clips: bool = True, learned: bool = False) -> Any:
    """`snap`, with the straight-through gradient for `x` and, if `learned`, LSQ's for `step`.

    `clips=False` promises that the range covers `x`, which makes the backward pass free.
    """

    @ops.custom_gradient
    def quantize(x: Any, step: Any) -> Any:
        snapped = snap(x, step, grid)

        def gradient(*args: Any, upstream: Any = None) -> Any:
            upstream = args[0] if upstream is None else upstream
            passed = upstream
            if clips:
                inside = ops.logical_and(x >= step * grid.low, x <= step * grid.high)
                passed = ops.where(inside, upstream, 0.0)
            if not learned:
                return passed, ops.zeros_like(step)
            # Esser et al. 2020, eq. 3: the rounding error inside the range, the end code outside it.
            others = tuple(range(len(x.shape) - len(step.shape)))
            return passed, ops.sum(upstream * snapped - passed * x, axis=others) / step

        return snapped, gradient

    return quantize(x, step)
