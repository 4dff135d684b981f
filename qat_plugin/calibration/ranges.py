"""Set activation ranges, and choose narrow kernels' integer values, from data and without training."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from qat_plugin.calibration.batches import Batches
from qat_plugin.calibration.mending import Histograms, mend
from qat_plugin.calibration.reconstruction import Reconstruction, not_finite
from qat_plugin.calibration.smoothing import sites_of, smooth
from qat_plugin.checkpoints.changes import follow_changes
from qat_plugin.errors import QATError
from qat_plugin.guard.damage import Damage, warn_of
from qat_plugin.guard.diagnosis import find_damage
from qat_plugin.guard.examples import Examples, Inputs
from qat_plugin.guard.float_ends import harmful_at_the_ends
from qat_plugin.guard.verdict import forget_verdict, record_verdict
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.layers.activation import ActivationQuantizer, Quantizer
from qat_plugin.layers.lookup import (
    dormant_layers,
    forget_traces,
    mends_of,
    require_trainable,
    target_of_quantizers,
    wake,
    without_dormant,
)
from qat_plugin.layers.mends import SMOOTHED, Change
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics.histogram import METHODS, Histogram
from qat_plugin.numerics.tracking import sample
from qat_plugin.process_settings import logging_left_unconfigured
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.inference import compiled, in_precision, infer
from qat_plugin.tracing.keras_private import finish_progress

_COUNTED_PER_EXAMPLE = 8192
_SAMPLES = 4096
_SMOOTHING_BATCHES = 2


@logging_left_unconfigured()
def calibrate(
    qmodel: keras.Model,
    data: Any,
    method: str = "mse",
    *,
    percentile: float = 99.99,
    max_samples: int | None = _SAMPLES,
) -> None:
    """Set every activation range of `qmodel` from `data`, which is whatever `fit` or `predict` takes.

    `method` is `"max"` (clip nothing), `"percentile"` (of the non-zero magnitudes) or `"mse"` (the least
    squared rounding error). At most `max_samples` examples are read, one batch at a time.

    Under a scheme with `adaptive_rounding`, the first calibration before training also chooses the kernels' integer
    values. For `litert`, the ops before the first kernel or after the last stay in float if rounding them does harm.
    Damage is an output, or a part of one, that rounding takes far from the float model's. The tensors that cause it
    are mended, in place of any earlier mends, and `summary` shows how. A `QATWarning` tells of damage that remains.
    """
    if method not in METHODS:
        raise QATError(f"Unknown calibration method {method!r}. Choose from {', '.join(METHODS)}.")
    if not 50 <= percentile <= 100:
        raise QATError(f"percentile must lie between 50 and 100, such as 99.99, but is {percentile}.")
    set_ranges(qmodel, data, method, percentile, max_samples, guarded=True)


def set_ranges(
    qmodel: keras.Model,
    data: Any,
    method: str = "mse",
    percentile: float = 100.0,
    max_samples: int | None = _SAMPLES,
    *,
    propagate_error: bool = True,
    guarded: bool = False,
    adjust_ranges: Callable[[], None] = lambda: None,
) -> None:
    """With `guarded`, damage is mended, and what remains is recorded and warned of.

    Without `propagate_error`, no kernel makes up for the rounding before it, so that each can be judged alone.
    `adjust_ranges` is called once they are set.
    """
    require_trainable(qmodel, "calibrate")
    dormant, mends = dormant_layers(qmodel), mends_of(qmodel)
    for layer in mends:
        layer.set_mend(None)
    if mends:
        forget_traces(qmodel)
    wake(qmodel, [*dormant, *(layer for layer, each in mends.items() if each.change is Change.FLOAT)])
    try:
        damage = _set_ranges(qmodel, data, method, percentile, max_samples, propagate_error, guarded, adjust_ranges)
    except BaseException:
        for layer in dormant:
            layer.set_dormant(True)
        for layer, each in mends.items():
            layer.set_mend(each)
        raise
    if mends or mends_of(qmodel):
        follow_changes(qmodel)
    warn_of(damage)


def _set_ranges(
    qmodel: keras.Model,
    data: Any,
    method: str,
    percentile: float,
    max_samples: int | None,
    propagate_error: bool,
    guarded: bool,
    adjust_ranges: Callable[[], None],
) -> Damage | None:
    source = trace_quantized(qmodel, "calibrate")
    graph = in_precision(source, "float32")
    batches = Batches(data, graph, "The calibration data", max_samples)
    stream = iter(batches)
    sites = sites_of(graph) if _is_untouched(graph) else []
    if sites:
        first = list(itertools.islice(stream, _SMOOTHING_BATCHES))
        factors = smooth(graph, sites, first)
        for own, copy in zip(source.nodes, graph.nodes, strict=True):
            if copy.op in factors:
                own.op.note(**{SMOOTHED: {"factor": factors[copy.op]}})
        stream = itertools.chain(first, stream)
    reconstruction = Reconstruction(graph)
    awaiting = {node.op for node in reconstruction.calls}
    has_ranges = any(isinstance(node.op, ActivationQuantizer) for node in graph.nodes)
    examples = Examples(graph)

    def all_inputs() -> Iterator[Inputs]:
        progress = keras.utils.Progbar(batches.count, verbose=int(has_ranges), interval=1, unit_name="batch")
        for batch in stream:
            examples.add(batch.inputs)
            reconstruction.add(batch.inputs)
            yield batch.inputs
            progress.add(1)
        finish_progress(progress)

    def fit_ranges(inputs: Iterable[Inputs], count: int = 0) -> Histograms:
        histograms = _histograms(graph, awaiting, inputs, count)
        for quantizer, histogram in histograms.items():
            quantizer.set_scale(*histogram.scale_and_zero_point(quantizer.qtype, method, percentile))
            if not histogram.peak:
                quantizer.mark_range_as_a_guess()
        adjust_ranges()
        return histograms

    histograms: Histograms = {}
    if has_ranges or awaiting:
        histograms = fit_ranges(all_inputs(), batches.count or 0)
    else:
        examples = Examples.of_the_start(graph, (batch.inputs for batch in stream))
    if target_of_quantizers(graph).integer_only:
        _settle_ends(qmodel, source, graph, examples, awaiting)
    forget_verdict(source)
    damage = None
    if guarded:
        damage = mend(
            source,
            graph,
            examples,
            histograms,
            set_ranges_again=lambda: fit_ranges(examples.in_batches()),
            # With four bits or fewer, the nearest integers are far worse than those that are about to be chosen.
            unrounded={wrapper for wrapper in awaiting if wrapper.qtype.packs},
            clips_on_purpose=method == "percentile",
        )
    # Last, so that no kernel makes up for rounding that will not happen.
    has_blocks = any(wrapper.block_size for wrapper in awaiting)
    reconstruction.choose_qvalues(propagate_error and not has_blocks)
    if guarded:
        damage = find_damage(without_dormant(graph), examples, after_mending=True) if awaiting else damage
        record_verdict(without_dormant(source), damage, examples)
    return damage


def _histograms(graph: Graph, awaiting: Collection[Any], batches: Iterable[Inputs], count: int) -> Histograms:
    """Of the values that reach each quantizer. `count` is the number of batches, if that is known."""
    # These layers share their variables with those of the model.
    histograms: Histograms = {
        node.op: Histogram() for node in graph.layers() if isinstance(node.op, ActivationQuantizer)
    }
    watched = [node for node in graph.nodes if node.op in histograms]

    def observe(inputs: list[Any]) -> list[Any]:
        found = []

        def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if node.op not in histograms:
                # A layer that awaits adaptive rounding runs in float: that is nearer its final result than rounding.
                return infer(replace(node, op=node.op.layer) if node.op in awaiting else node, args, kwargs)
            x = tree.flatten((args, kwargs))[0]
            found.append((sample(x, _COUNTED_PER_EXAMPLE), _ends(x)))
            return x

        graph.run(inputs, visit)
        return found

    run = compiled(graph, observe, count)
    for inputs in batches:
        observed = run(inputs) if watched else ()
        for node, (values, ends) in zip(watched, observed, strict=True):
            if not (np.isfinite(ends).all() and np.isfinite(values).all()):
                raise not_finite(node)
            # Under a strategy, each replica gives the same four rows.
            histograms[node.op].add(values, ends[0], ends[1], ends[2:4])
    return histograms


def _is_untouched(graph: Graph) -> bool:
    """Whether it has rounding to calibrate, and has been neither calibrated nor trained."""
    layers = [node.op for node in graph.layers()]
    waiting = [not op.has_range() for op in layers if isinstance(op, ActivationQuantizer)]
    waiting += [op.awaits_qvalues() for op in layers if isinstance(op, QuantizedLayer) and op.adaptive]
    return bool(waiting) and all(waiting)


def _settle_ends(qmodel: keras.Model, source: Graph, graph: Graph, examples: Examples, awaiting: set[Any]) -> None:
    """Make the harmful quantizers at the model's ends idle, both in `source` and in its copy `graph`."""
    pairs = [(a.op, b.op) for a, b in zip(source.nodes, graph.nodes, strict=True) if isinstance(a.op, Quantizer)]
    for _, copy in pairs:
        copy.set_idle(False)
    harmful = harmful_at_the_ends(graph, examples, awaiting)
    for own, copy in pairs:
        if own.idle != (copy in harmful):
            forget_traces(qmodel)
        own.set_idle(copy in harmful)
        copy.set_idle(copy in harmful)


def _ends(x: Any) -> Any:
    """Four rows: each example's lowest and highest value, and the pixel, token or feature that has each."""
    lows = highs = ops.cast(x, "float32")
    if len(x.shape) > 2:
        # argmin and argmax are slow, so the channels are reduced first.
        lows, highs = ops.min(lows, axis=-1), ops.max(highs, axis=-1)
    batch_size = ops.shape(x)[0] if len(x.shape) else 1
    lows, highs = (ops.reshape(side, (batch_size, -1)) for side in (lows, highs))
    places = [ops.cast(place, "float32") for place in (ops.argmin(lows, axis=1), ops.argmax(highs, axis=1))]
    return ops.stack([ops.min(lows, axis=1), ops.max(highs, axis=1), *places])
