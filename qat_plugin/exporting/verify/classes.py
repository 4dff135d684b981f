"""Top-1 agreement and accuracy, for a first output that holds class scores."""

from collections import defaultdict
from typing import Any

import numpy as np
from keras import tree

from qat_plugin.guard.parts import output_activation
from qat_plugin.tracing.graph import Graph

# Scores of one classifier are of like size. Boxes beside scores, or a regressor's quantities, are not.
_LIKE_SIZE = 16.0


def class_labels(labels: Any, scores: np.ndarray) -> np.ndarray | None:
    """The class of each row of `scores`, if the labels are classes."""
    if labels is None or tree.is_nested(labels) or scores.ndim < 2 or scores.shape[-1] < 2:
        return None
    truth = np.asarray(labels)
    if truth.dtype.kind not in "biuf":
        return None
    if truth.shape == scores.shape and truth.min() >= 0 and np.allclose(truth.sum(-1), 1, atol=1e-3):
        return truth.argmax(-1)
    whole = truth.size * scores.shape[-1] == scores.size and (truth % 1 == 0).all()
    return truth.reshape(scores.shape[:-1]) if whole else None


class ClassMatches:
    def __init__(self, graph: Graph) -> None:
        self._activation = output_activation(graph, graph.outputs[0])
        self._counts: dict[str, Any] = defaultdict(int)
        self._has_classes: bool | None = None

    def add(self, expected: np.ndarray, actual: np.ndarray, labels: Any) -> None:
        truth = class_labels(labels, expected)
        if self._has_classes is None:
            self._has_classes = truth is not None or self._looks_like_scores(expected, labels)
        if not self._has_classes:
            return
        ours = expected.argmax(-1)
        theirs = actual.argmax(-1)
        matches = {"top1_agreement": ours == theirs}
        if truth is not None:
            matches |= {"accuracy": theirs == truth, "model_accuracy": ours == truth}
        for name, hits in matches.items():
            self._counts[name] += np.array([hits.sum(), hits.size])

    def shares(self) -> dict[str, Any]:
        names = "top1_agreement", "accuracy", "model_accuracy"
        return {name: float(np.divide(*self._counts[name])) if name in self._counts else None for name in names}

    def _looks_like_scores(self, values: np.ndarray, labels: Any) -> bool:
        """True for a softmax, or for one vector of like-sized values per example unless the labels rule out classes."""
        if values.ndim < 2 or values.shape[-1] < 2 or self._activation:
            return self._activation == "softmax" and values.ndim > 1 and values.shape[-1] > 1
        is_one_vector_each = values.size == len(values) * values.shape[-1]
        labels_allow_classes = labels is None or tree.is_nested(labels)
        if not (is_one_vector_each and labels_allow_classes):
            return False
        sizes = np.abs(values.astype(float)).reshape(len(values), -1).mean(0)
        typical = np.median(sizes)
        usual = sizes.min() if len(sizes) <= 4 else typical
        return bool(sizes.max() <= _LIKE_SIZE * usual)
