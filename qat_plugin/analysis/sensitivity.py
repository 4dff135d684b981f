"""How far a model's output moves when only some of its kernels and quantizers round."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.calibration.batches import Batch
from qat_plugin.guard.parts import output_activation
from qat_plugin.guard.simulation import Outputs, Override, RoundedValues, Rounder, float_reference, rounded, run
from qat_plugin.layers.lookup import layers_of
from qat_plugin.numerics.error import relative, squares
from qat_plugin.numerics.fake_quant import snap
from qat_plugin.numerics.qtype import QType
from qat_plugin.numerics.shared_trace import traced_once
from qat_plugin.tracing.graph import Graph, Tensor
from qat_plugin.tracing.inference import compiled, in_precision


def float32_view(graph: Graph) -> Graph:
    """Its nodes keep their names, but its layers get ones that TensorFlow can trace."""
    view = in_precision(graph, "float32")
    for node in view.layers():
        for layer in layers_of(node.op, keras.Layer):
            layer.name = re.sub(r"[^A-Za-z0-9_.-]", "_", layer.name)
    return view


@traced_once
def _rounded_if(x: Any, settings: Any, qtype: QType) -> Any:
    """A branch, since in most runs all but one of them are off."""
    is_on, scale, zero_point = ops.unstack(settings)
    return ops.cond(is_on > 0, lambda: snap(x, scale, qtype, zero_point), lambda: x)


class Sensitivity:
    """Measures the model's output with any set of its layers rounding. The set is an input, so one trace serves all.

    With `by_divergence`, probabilities are compared by their roots, whose squared error follows the KL divergence.
    """

    def __init__(self, graph: Graph, batches: Sequence[Batch], by_divergence: bool = False) -> None:
        self._graph, self._batches = graph, batches
        self._by_divergence = by_divergence
        self.unrounded = float_reference(graph)
        self.rounders = list(self.unrounded)
        self.rounded = {layer: rounded(layer) for layer in self.rounders}
        self._run = compiled(graph, self._switched_run, calls=len(self.rounders) * len(batches))

    def errors(self, groups: Sequence[Collection[Rounder]], verbose: bool = True) -> np.ndarray:
        """For each group of layers, the relative error of the worst output when they alone round."""
        sums = np.zeros((len(groups), len(self._graph.outputs), 2))
        passes = len(groups) * len(self._batches)
        progress = keras.utils.Progbar(passes, verbose=int(verbose), interval=1, unit_name="pass")
        for batch in self._batches:
            expected = self.outputs(batch, ())
            for index, group in enumerate(groups):
                actual = self.outputs(batch, group)
                sums[index] += [squares(*pair) for pair in zip(expected, actual, strict=True)]
                progress.add(1)
        return relative(sums).max(axis=1)

    def squared_errors(self, layers: Sequence[Rounder]) -> np.ndarray:
        """For each layer alone. These add up, since the errors of different layers are close to independent."""
        errors = self.errors([{layer} for layer in layers])
        return np.square(np.nan_to_num(errors, nan=1.0, posinf=1.0))

    def outputs(self, batch: Batch, group: Collection[Rounder]) -> Outputs:
        switches = np.array([layer in group for layer in self.rounders])
        return self._run([*batch.inputs, switches])

    def _switched_run(self, inputs: list[Any]) -> list[Any]:
        *inputs, switches = inputs
        overrides = {layer: self._switched(layer, switches[index]) for index, layer in enumerate(self.rounders)}
        outputs = run(self._graph, inputs, overrides)
        if self._by_divergence:
            return list(map(self._root_if_probabilities, self._graph.outputs, outputs))
        return outputs

    def _switched(self, layer: Rounder, is_on: Any) -> Override:
        on, off = self.rounded[layer], self.unrounded[layer]
        if isinstance(on, RoundedValues) and keras.backend.backend() == "tensorflow":
            settings = ops.stack([ops.cast(is_on, "float32"), on.scale, on.zero_point])
            # A trace that serves several ranks has none, and rounding to FP8 or FP4 needs one.
            return lambda _, x: ops.reshape(_rounded_if(ops.ravel(x), settings, on.qtype), ops.shape(x))
        return lambda *args: ops.where(is_on, on(*args), off(*args))

    def _root_if_probabilities(self, output: Tensor, values: Any) -> Any:
        if self._graph.gives_logits:
            return ops.sqrt(ops.softmax(values))
        return ops.sqrt(values) if output_activation(self._graph, output) == "softmax" else values
