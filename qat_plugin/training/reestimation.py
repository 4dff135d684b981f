"""Measure batch norm's statistics afresh, on the model as it now rounds."""

from collections import defaultdict
from typing import Any

import keras
import numpy as np

from qat_plugin.calibration.batches import Batches
from qat_plugin.errors import QATError
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.ir.ops import BatchNorm
from qat_plugin.layers.lookup import require_trainable
from qat_plugin.tracing.graph import Node, mask_of
from qat_plugin.tracing.importing import op_of
from qat_plugin.tracing.inference import compiled, in_precision, infer
from qat_plugin.tracing.keras_private import batch_moments


def reestimate_batch_norm(qmodel: keras.Model, data: Any, *, max_samples: int | None = 4096) -> None:
    """Replace the moving mean and variance of each batch norm that trains by those of `data`. No weight is trained.

    `data` is whatever `fit` takes, shuffled as for `fit`. At most `max_samples` examples are read.
    """
    require_trainable(qmodel, "reestimate_batch_norm")
    graph = in_precision(trace_quantized(qmodel, "reestimate_batch_norm"), "float32")
    norms = [node for node in graph.nodes if isinstance(op_of(node), BatchNorm)]
    norms = [node for node in norms if node.op.trainable and node.training is not False]
    if not norms:
        raise QATError(
            f"{qmodel.name!r} has no batch norm that trains, so there is nothing to estimate. One that is frozen, "
            "or called with training=False, keeps its statistics."
        )
    batches = Batches(data, graph, "The data", max_samples, shuffle=True)

    def observe(inputs: list[Any]) -> list[Any]:
        found = []

        def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if node not in norms:
                return infer(node, args, kwargs)
            norm = node.op
            mean, variance = batch_moments(norm, args[0], kwargs.get("mask", mask_of(args[0])))
            found.append((mean, variance))
            own = {id(norm.moving_mean): mean, id(norm.moving_variance): variance}
            with keras.StatelessScope([(v, own.get(id(v), v)) for v in norm.variables]):
                return norm(*args, **kwargs, training=False)

        graph.run(inputs, visit)
        return found

    run = compiled(graph, observe)
    # The count, and the sums of the values and of their squares, so that the spread between batches counts.
    sums: dict[keras.Layer, Any] = defaultdict(float)
    for batch in batches:
        for node, (mean, variance) in zip(norms, run(batch.inputs), strict=True):
            mean = mean.astype(float)
            moments = np.stack([np.ones_like(mean), mean, variance + mean**2])
            sums[node.op] += len(batch.inputs[0]) * moments
    if broken := [norm.name for norm, total in sums.items() if not np.isfinite(total).all()]:
        raise QATError(f"The model computes NaN or infinity at {broken[0]!r}. Preprocess the data as for training.")
    for norm, (count, values, squares) in sums.items():
        mean = values / count
        norm.moving_mean.assign(mean)
        norm.moving_variance.assign(np.maximum(squares / count - mean**2, 0))
