"""The task's own scores: those that the model is compiled with, and one that follows from the labels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from qat_plugin.calibration.batches import as_numpy
from qat_plugin.exporting.verify.classes import ClassMatches
from qat_plugin.tracing.graph import Graph, Tensor
from qat_plugin.tracing.keras_private import compile_arguments

LOSS = "loss"


class Scorer:
    """Scores one model or file, batch by batch. `graph` describes its outputs, and `compiled` has its metrics."""

    def __init__(self, graph: Graph, compiled: keras.Model | None) -> None:
        self._graph = graph
        self._by_output = [_OutputScore(graph, tensor) for tensor in graph.outputs]
        self._compiled = compiled if compiled is not None and compiled.compiled else None
        self._twin: keras.Model | None = None
        self._losses: list[float] = []
        self._sizes: list[int] = []
        # Why the compiled metrics or the loss are missing, by which of them it is.
        self.failures: dict[str, str] = {}

    def add(self, outputs: Sequence[np.ndarray], labels: Any) -> None:
        """Outputs beyond the graph's, such as a file's states, are passed over."""
        if labels is None:
            return
        outputs = outputs[: len(self._by_output)]
        for score, values, truth in zip(self._by_output, outputs, self._labels_by_output(labels), strict=True):
            score.add(values, truth)
        if self._compiled is not None:
            self._sizes.append(len(outputs[0]) if outputs[0].ndim else 1)
            self._add_compiled("metrics", self._add_metrics, outputs, labels)
            self._add_compiled(LOSS, self._add_loss, outputs, labels)

    def own_scores(self) -> dict[str, float]:
        """The compiled metrics that are one number each."""
        if self._twin is None or "metrics" in self.failures:
            return {}
        # The averages of the losses are numbers. The compiled metrics come as one dict, in the user's order.
        groups = [result for metric in self._twin.metrics if isinstance(result := metric.result(), dict)]
        numbers: dict[str, np.ndarray] = {}
        for name, result in (item for group in groups for item in group.items()):
            parts = result if isinstance(result, dict) else {name: result}
            numbers |= {key: as_numpy(value) for key, value in parts.items()}
        return _finite({name: float(value.item()) for name, value in numbers.items() if value.size == 1})

    def scores(self) -> dict[str, float]:
        """The compiled metrics come first, and the loss last."""
        scores = self.own_scores()
        for name, score in zip(self._output_names(), self._by_output, strict=True):
            prefix = f"{name}_" if len(self._by_output) > 1 else ""
            scores |= {prefix + key: value for key, value in score.result().items() if prefix + key not in scores}
        if self._losses and LOSS not in self.failures:
            scores[LOSS] = float(np.average(self._losses, weights=self._sizes))
        return _finite(scores)

    def _output_names(self) -> list[str]:
        paths = [path for path, _ in tree.flatten_with_path(self._graph.output_structure)]
        if self._graph.output_names and not isinstance(self._graph.output_structure, dict):
            return list(self._graph.output_names)
        return ["_".join(map(str, path)) for path in paths]

    def _labels_by_output(self, labels: Any) -> list[Any]:
        """Labels that do not match the outputs one by one count only if they are one array, for the first."""
        names = self._output_names()
        if isinstance(labels, dict) and labels.keys() & set(names):
            return [labels.get(name) for name in names]
        arrays = tree.flatten(labels)
        if len(arrays) == len(names):
            return arrays
        return [None if tree.is_nested(labels) else labels] + [None] * (len(names) - 1)

    def _add_compiled(
        self, part: str, add: Callable[[keras.Model, Any, Any], None], outputs: Sequence[np.ndarray], labels: Any
    ) -> None:
        if part in self.failures:
            return
        try:
            if self._twin is None:
                self._twin = _compiled_like(self._compiled)
            predicted = tree.pack_sequence_as(self._graph.output_structure, list(map(_as_tensor, outputs)))
            add(self._twin, tree.map_structure(_as_tensor, labels), predicted)
        except Exception as error:  # A user's metric raises all kinds, and must not stop an export or a report.
            self.failures[part] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"

    def _add_metrics(self, twin: keras.Model, labels: Any, predicted: Any) -> None:
        twin.compute_metrics(None, labels, predicted)

    def _add_loss(self, twin: keras.Model, labels: Any, predicted: Any) -> None:
        if getattr(twin, "loss", None) is not None:
            self._losses.append(float(twin.compute_loss(None, labels, predicted, training=False)))


class _OutputScore:
    """The accuracy for classes and for labels of 0 and 1, or else the mean absolute error."""

    def __init__(self, graph: Graph, tensor: Tensor) -> None:
        self._matches = ClassMatches(Graph(graph.name, graph.input_structure, tensor, None, graph.nodes))
        self._count = 0
        self._error = 0.0
        self._is_binary = True
        self._are_probabilities = True
        # If the values are logits, and if they are probabilities.
        self._hits = np.zeros(2)

    def add(self, values: np.ndarray, labels: Any) -> None:
        if labels is None or tree.is_nested(labels):
            return
        truth = as_numpy(labels)
        self._matches.add(values, values, truth)
        if truth.dtype.kind not in "biuf" or np.squeeze(truth).shape != np.squeeze(values).shape:
            return
        truth = truth.reshape(values.shape).astype(float)
        self._count += truth.size
        self._error += np.abs(values - truth).sum()
        self._is_binary &= bool(np.isin(truth, (0, 1)).all())
        self._are_probabilities &= bool(np.all((values >= 0) & (values <= 1)))
        self._hits += [np.sum((values > threshold) == truth) for threshold in (0, 0.5)]

    def result(self) -> dict[str, float]:
        if (accuracy := self._matches.shares()["accuracy"]) is not None:
            return {"accuracy": accuracy}
        if not self._count:
            return {}
        if self._is_binary:
            return {"accuracy": float(self._hits[int(self._are_probabilities)] / self._count)}
        return {"mean_absolute_error": float(self._error / self._count)}


def _finite(scores: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in scores.items() if math.isfinite(value)}


def _as_tensor(value: Any) -> Any:
    if value is None:
        return None
    array = as_numpy(value)
    return keras.ops.convert_to_tensor(array, "float32" if array.dtype.kind == "f" else None)


def _compiled_like(model: Any) -> keras.Model:
    """A model without layers, in which Keras matches the losses and the metrics to the outputs as it does in `fit`."""
    twin = keras.Model(name="scorer", dtype="float32")
    twin.output_names = getattr(model, "output_names", None)
    given = compile_arguments(model)
    metrics = {key: tree.map_structure(_fresh, given[key]) for key in ("metrics", "weighted_metrics")}
    twin.compile(None, given["loss"], given["loss_weights"], **metrics, jit_compile=False)
    return twin


def _fresh(value: Any) -> Any:
    """A metric with variables of its own. It is copied by its attributes, as a user's class often has no config."""
    if isinstance(value, keras.Variable):
        return keras.Variable(as_numpy(value), dtype=value.dtype, trainable=False)
    if not isinstance(value, keras.Metric):
        return value
    twin = object.__new__(type(value))
    keras.Metric.__init__(twin, dtype=value.dtype, name=value.name)
    for key, attribute in vars(value).items():
        if key not in vars(twin):
            setattr(twin, key, tree.map_structure(_fresh, attribute))
    twin.reset_state()
    return twin
