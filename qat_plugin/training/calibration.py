"""Set activation ranges from data, without training."""

from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.errors import QATError
from qat_plugin.graph.inference import compiled, in_precision, infer
from qat_plugin.graph.ir import Node
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import layers_of, require_trainable, trace_quantized
from qat_plugin.numerics.histogram import METHODS, Histogram
from qat_plugin.numerics.tracking import sample
from qat_plugin.training.data import Batches

_COUNTED_PER_EXAMPLE = 8192


def calibrate(
    qmodel: keras.Model,
    data: Any,
    method: str = "mse",
    *,
    percentile: float = 99.99,
    max_samples: int | None = 4096,
) -> None:
    """Set every activation range of `qmodel` from `data`, which is whatever `fit` or `predict` takes.

    `method` is `"max"` (clip nothing), `"percentile"` (of the non-zero magnitudes) or `"mse"` (the least
    squared error on the grid). At most `max_samples` examples are read, one batch at a time.
    """
    if method not in METHODS:
        raise QATError(f"Unknown calibration method {method!r}. Choose from {', '.join(METHODS)}.")
    if not 50 <= percentile <= 100:
        raise QATError(f"percentile must lie between 50 and 100, such as 99.99, but is {percentile}.")
    require_trainable(qmodel, "calibrate")
    graph = in_precision(trace_quantized(qmodel, "calibrate"), "float32")
    batches = Batches(data, graph, "The calibration data", max_samples)
    if not layers_of(qmodel, ActivationQuantizer):
        return
    # Each of these shares its variables with a quantizer of `qmodel`.
    sites = [node for node in graph.nodes if isinstance(node.op, ActivationQuantizer)]

    def observe(inputs: list[Any]) -> list[Any]:
        found = []

        def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not isinstance(node.op, ActivationQuantizer):
                return infer(node, args, kwargs)
            found.append((sample(args[0], _COUNTED_PER_EXAMPLE), ops.stack([ops.min(args[0]), ops.max(args[0])])))
            return args[0]

        graph.run(inputs, visit)
        return found

    run = compiled(graph, observe)
    histograms = {node.op: Histogram() for node in sites}
    progress = keras.utils.Progbar(batches.count, unit_name="batch")
    for batch in batches:
        for node, (values, ends) in zip(sites, run(batch.inputs), strict=True):
            if not (np.isfinite(ends).all() and np.isfinite(values).all()):
                raise QATError(
                    f"The model computes NaN or infinity at {node.name!r} on the calibration data. "
                    "Preprocess the data as for training."
                )
            histograms[node.op].add(values, float(ends.min()), float(ends.max()))
        progress.add(1)
    if batches.count is None:
        progress.update(progress._seen_so_far, finalize=True)
    for quantizer, histogram in histograms.items():
        quantizer.set_step(*histogram.step_and_zero_point(quantizer.grid, method, percentile))
