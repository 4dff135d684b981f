"""The models of tasks.py, written as their users would, each with its loss and its metric."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import task_data
from keras import layers, ops
from task_data import CELLS, SCENE, STRIDE, Examples

BINS = 6


def _block(x: Any, filters: int, size: int = 3, strides: int = 1, activation: str = "relu") -> Any:
    x = layers.Conv2D(filters, size, strides, padding="same", use_bias=False)(x)
    return layers.Activation(activation)(layers.BatchNormalization(momentum=0.9)(x))


def _overlap(a: Any, b: Any, library: Any) -> Any:
    """Intersection over union, of boxes given by their corners."""
    sides = library.maximum(library.minimum(a[..., 2:4], b[..., 2:4]) - library.maximum(a[..., :2], b[..., :2]), 0)
    shared = sides[..., 0] * sides[..., 1]
    areas = [(box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1]) for box in (a, b)]
    return shared / (areas[0] + areas[1] - shared + 1e-6)


class Detector(keras.Model):
    """As YOLOv8: split blocks, and each side of a box as the mean of a distribution. It returns pixels and scores."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        image = keras.Input((SCENE, SCENE, 3))
        x = layers.Rescaling(1 / 255)(image)
        for filters in 8, 16, 32:
            x = _block(x, filters, strides=2, activation="silu")
        left, right = ops.split(_block(x, 32, 1, activation="silu"), 2, axis=-1)
        deeper = right + _block(_block(right, 16, activation="silu"), 16, activation="silu")
        x = layers.Concatenate()([left, right, deeper, layers.MaxPooling2D(3, 1, "same")(deeper)])
        x = _block(x, 32, activation="silu")
        scores = layers.Conv2D(2, 1, bias_initializer=keras.initializers.Constant(-4.0))(x)
        self.network = keras.Model(image, [layers.Conv2D(4 * BINS, 1)(x), scores])

    def call(self, images: Any, training: bool | None = None) -> Any:
        sides, scores = self.network(images, training=training)
        chances = ops.softmax(ops.reshape(sides, (-1, CELLS**2, 4, BINS)))
        before, after = ops.split(ops.sum(chances * np.arange(BINS, dtype="float32"), axis=-1), 2, axis=-1)
        centres = np.indices((CELLS, CELLS), "float32")[::-1].reshape(2, -1).T + 0.5
        boxes = ops.concatenate([ops.subtract(centres, before), after + centres], -1) * STRIDE
        return ops.concatenate([boxes, ops.sigmoid(ops.reshape(scores, (-1, CELLS**2, 2)))], -1)

    def compute_loss(self, x: Any = None, y: Any = None, y_pred: Any = None, *_: Any, **__: Any) -> Any:
        misses = (1 - _overlap(y, y_pred, ops)) * ops.max(y[..., 4:], axis=-1)
        return ops.mean(ops.sum(3 * misses + ops.sum(ops.binary_crossentropy(y[..., 4:], y_pred[..., 4:]), -1), -1))


def detector(x: np.ndarray) -> keras.Model:
    model = Detector()
    model(x[:1])
    return model


def mean_average_precision(truth: np.ndarray, found: np.ndarray) -> float:
    """Over both kinds and the overlaps 0.5 to 0.95, after non-maximum suppression of each scene's ten best."""
    thresholds, results = np.linspace(0.5, 0.95, 10), []
    for kind in 4, 5:
        scores, hits = [], []
        for cells, boxes in zip(truth, found, strict=True):
            wanted, boxes = cells[cells[:, kind] == 1], boxes[np.argsort(-boxes[:, kind], kind="stable")[:10]]
            among, overlaps = (_overlap(boxes[:, None], others, np) for others in (boxes, wanted))
            kept, unclaimed = [], np.ones((len(thresholds), len(wanted)), bool)
            for index, box in enumerate(boxes):
                if not (among[index, kept] > 0.5).any():
                    claims = unclaimed & (overlaps[index] >= thresholds[:, None])
                    unclaimed &= ~claims
                    kept.append(index)
                    scores.append(box[kind])
                    hits.append(claims.any(1))
        ranked = np.array(hits)[np.argsort(-np.array(scores), kind="stable")]
        precision = ranked.cumsum(0) / np.arange(1, len(ranked) + 1)[:, None]
        results.append((np.maximum.accumulate(precision[::-1])[::-1] * ranked).sum(0) / truth[..., kind].sum())
    return 100 * float(np.mean(results))


def unet(x: np.ndarray) -> keras.Model:
    image = keras.Input(x.shape[1:])
    y, skips = layers.Rescaling(1 / 255)(image), []
    for filters in 8, 16:
        skips.append(_block(y, filters))
        y = layers.MaxPooling2D()(skips[-1])
    y = _block(_block(y, 32), 32)
    for skip in reversed(skips):
        y = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(y)
        y = _block(layers.Concatenate()([y, skip]), skip.shape[-1])
    return keras.Model(image, layers.Conv2D(3, 1, activation="softmax")(y))


def mean_overlap(truth: np.ndarray, scores: np.ndarray) -> float:
    pairs = [(truth == kind, scores.argmax(-1) == kind) for kind in range(scores.shape[-1])]
    return 100 * float(np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs]))


def super_resolution(x: np.ndarray) -> keras.Model:
    image = y = keras.Input(x.shape[1:])
    for _ in range(2):
        y = layers.PReLU(shared_axes=[1, 2])(layers.Conv2D(24, 3, padding="same")(y))
    detail = ops.depth_to_space(layers.Conv2D(12, 3, padding="same")(y), 2)
    return keras.Model(image, ops.clip(detail + layers.UpSampling2D(interpolation="bilinear")(image), 0.0, 1.0))


def peak_signal_to_noise(truth: np.ndarray, images: np.ndarray) -> float:
    return float(np.mean(-10 * np.log10(np.square(truth - images).mean((1, 2, 3)))))


def recurrent(x: np.ndarray, unroll: bool = False) -> keras.Model:
    stack = [
        layers.Conv1D(48, 3, padding="same", activation="relu"),
        layers.Bidirectional(layers.GRU(32, return_sequences=True, unroll=unroll)),
        layers.LSTM(48, unroll=unroll),
        layers.Dense(10, activation="softmax"),
    ]
    return keras.Sequential([keras.Input(x.shape[1:]), *stack])


def accuracy(truth: np.ndarray, scores: np.ndarray) -> float:
    return 100 * float(np.mean(scores.argmax(-1) == truth))


def embedding(x: np.ndarray) -> keras.Model:
    image = keras.Input(x.shape[1:])
    y = _block(layers.Rescaling(1 / 127.5, -1)(image), 16, strides=2)
    for filters, strides in (32, 2), (64, 2), (64, 1):
        y = layers.DepthwiseConv2D(3, strides, "same", use_bias=False)(y)
        y = _block(layers.ReLU(6.0)(layers.BatchNormalization(momentum=0.9)(y)), filters, 1)
    return keras.Model(image, layers.UnitNormalization()(layers.Dense(32)(layers.GlobalAveragePooling2D()(y))))


def contrastive_loss(classes: Any, vectors: Any) -> Any:
    """Within a batch, draws the examples of a class together."""
    classes, itself = ops.reshape(classes, (-1, 1)), ops.eye(ops.shape(vectors)[0])
    alike = ops.cast(classes == ops.transpose(classes), "float32") - itself
    chances = ops.log_softmax(10 * ops.matmul(vectors, ops.transpose(vectors)) - 100 * itself)
    return -ops.sum(alike * chances, -1) / ops.maximum(ops.sum(alike, -1), 1)


def precision_at_ten(classes: np.ndarray, vectors: np.ndarray) -> float:
    """The share of each example's ten nearest others, in a gallery of 5,000, that have its class."""
    shares = []
    for start in range(0, len(classes), 5000):
        kinds, gallery = classes[start : start + 5000], vectors[start : start + 5000]
        distances = -gallery @ gallery.T
        np.fill_diagonal(distances, np.inf)
        shares.append(np.mean(kinds[np.argpartition(distances, 10)[:, :10]] == kinds[:, None]))
    return 100 * float(np.mean(shares))


def tabular(x: np.ndarray) -> keras.Model:
    scaling = layers.Normalization(mean=x.mean(0), variance=x.var(0))
    hidden = [layers.Dense(64, activation="relu") for _ in range(2)]
    return keras.Sequential([keras.Input(x.shape[1:]), scaling, *hidden, layers.Dense(1), layers.Rescaling(200, 2800)])


def root_mean_square(truth: np.ndarray, guesses: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(truth - guesses))))


@dataclass(frozen=True)
class Task:
    examples: Callable[[np.ndarray, np.ndarray], Examples]
    # From the training inputs.
    build: Callable[[np.ndarray], keras.Model]
    # None for a model that computes its own.
    loss: Any
    steps: int
    metric_name: str
    metric: Callable[[np.ndarray, np.ndarray], float]
    # Builds the same model without loops.
    unrolled: Callable[[np.ndarray], keras.Model] | None = None


_CLASSES = "sparse_categorical_crossentropy"
TASKS = {
    "detector": Task(task_data.scenes, detector, None, 2000, "mAP 50-95", mean_average_precision),
    "unet": Task(task_data.cutouts, unet, _CLASSES, 900, "Mean IoU", mean_overlap),
    "super-resolution": Task(task_data.halved, super_resolution, "mae", 1200, "PSNR, dB", peak_signal_to_noise),
    "recurrent": Task(task_data.rows, recurrent, _CLASSES, 1500, "Top-1", accuracy, partial(recurrent, unroll=True)),
    "embedding": Task(task_data.labelled, embedding, contrastive_loss, 2500, "Precision at 10", precision_at_ten),
    "tabular": Task(task_data.statistics, tabular, "mse", 4000, "RMSE, bytes (lower is better)", root_mean_square),
}
