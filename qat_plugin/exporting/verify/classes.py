"""Top-1 agreement and accuracy, for a first output that holds class scores."""

from collections import defaultdict
from typing import Any

import numpy as np
from keras import tree

from qat_plugin.guard.parts import output_activation
from qat_plugin.ir.ops import BatchNorm, Line, Op, Quantize, SelfContained, Softmax, Weighted
from qat_plugin.ir.patterns import keeps_values
from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.importing import op_of

# Scores of one classifier are of like size. Boxes beside scores, or a regressor's quantities, are not.
_LIKE_SIZE = 16.0
# Rounding changes the lengths of unit vectors by less than this share.
_SAME_LENGTH = 0.02


def class_labels(labels: Any, scores: np.ndarray) -> np.ndarray | None:
    """The class of each row of `scores`, if the labels are classes."""
    if labels is None or tree.is_nested(labels) or scores.ndim < 2 or scores.shape[-1] < 2:
        return None
    truth = np.asarray(labels)
    if truth.dtype.kind not in "biuf":
        return None
    if truth.shape == scores.shape and truth.min() >= 0 and np.allclose(truth.sum(-1), 1, atol=1e-3):
        return truth.argmax(-1)
    whole = truth.size * scores.shape[-1] == scores.size and np.isin(truth, np.arange(scores.shape[-1])).all()
    return truth.reshape(scores.shape[:-1]) if whole else None


def _last_op(graph: Graph) -> Op | None:
    """What computes the first output, which may since have been moved, scaled or rounded."""
    node = graph.producer.get(graph.outputs[0])
    while node and (keeps_values(op_of(node)) or isinstance(op_of(node), Quantize | Line | BatchNorm)):
        node = graph.producer.get(node.inputs[0])
    return op_of(node) if node else None


def _may_give_logits(op: Op | None) -> bool:
    if isinstance(op, Weighted) and not isinstance(op, SelfContained):
        return op.activation is None or isinstance(op.activation, Softmax)
    return isinstance(op, Softmax)


class ClassMatches:
    def __init__(self, graph: Graph) -> None:
        self._activation = output_activation(graph, graph.outputs[0])
        self._last_op = _last_op(graph)
        # The first of several heads may as well give a detector's boxes.
        self._may_give_logits = _may_give_logits(self._last_op) and len(graph.outputs) == 1
        self._counts: dict[str, Any] = defaultdict(int)
        self._has_classes: bool | None = None

    def add(self, expected: np.ndarray, actual: np.ndarray, labels: Any) -> None:
        truth = class_labels(labels, expected)
        if self._has_classes is None:
            self._has_classes = (
                self._looks_like_scores(expected, labels) if truth is None else not self._is_normalized(expected)
            )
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

    def _is_normalized(self, values: np.ndarray) -> bool:
        """As an embedding is, which may well come with the labels of classes."""
        if self._activation or isinstance(self._last_op, Softmax | Weighted):
            return False
        if self._last_op and self._last_op.is_normalization:
            return True
        lengths = np.linalg.norm(values.astype(float), axis=-1)
        return lengths.size > 1 and bool(np.allclose(lengths, lengths.mean(), rtol=_SAME_LENGTH, atol=0))

    def _looks_like_scores(self, values: np.ndarray, labels: Any) -> bool:
        """True for a softmax, or for a kernel's one vector of like-sized values, unless the labels rule out classes."""
        if values.ndim < 2 or values.shape[-1] < 2 or self._activation:
            return self._activation == "softmax" and values.ndim > 1 and values.shape[-1] > 1
        is_one_vector_each = values.size == len(values) * values.shape[-1]
        labels_allow_classes = labels is None or tree.is_nested(labels)
        if not (is_one_vector_each and labels_allow_classes and self._may_give_logits):
            return False
        sizes = np.abs(values.astype(float)).reshape(len(values), -1).mean(0)
        typical = np.median(sizes)
        usual = sizes.min() if len(sizes) <= 4 else typical
        return bool(sizes.max() <= _LIKE_SIZE * usual)
