"""A new last layer, for classes that a model was not trained on."""

from typing import Any

import keras
import numpy as np

_STEPS = 1000
_BATCH_SIZE = 128
_PRIOR = 25


def with_new_head(backbone: keras.Model, train: Any, classes: int) -> keras.Model:
    """The backbone is not trained, so each image goes through it only once."""
    progress = keras.utils.Progbar(len(train))
    parts = []
    for x, y in train.as_numpy_iterator():
        parts.append((backbone.predict_on_batch(x), y))
        progress.add(1)
    features, labels = map(np.concatenate, zip(*parts, strict=True))
    # One rate suits every backbone once its features are of one size. That scaling then goes into the weights.
    mean = features.mean(axis=0)
    spread = features.std(axis=0)
    spread = np.maximum(spread, max(spread.mean(), 1e-3))
    kernel, bias = _fitted((features - mean) / spread, labels, classes)
    head = keras.layers.Dense(classes, "softmax", name="classes")
    model = keras.Model(backbone.input, head(backbone.output), name=backbone.name)
    head.set_weights([kernel / spread[:, None], bias - (mean / spread) @ kernel])
    return model


def _fitted(features: np.ndarray, labels: np.ndarray, classes: int) -> list[np.ndarray]:
    # The same prior on the weights for any number of images, so that a few are not learned by heart.
    prior = keras.regularizers.L2(_PRIOR / len(labels))
    head = keras.layers.Dense(classes, "softmax", kernel_initializer="zeros", kernel_regularizer=prior)
    model = keras.Sequential([keras.Input(features.shape[1:]), head])
    steps = max(_STEPS, 2 * len(labels) // _BATCH_SIZE)
    rate = keras.optimizers.schedules.CosineDecay(3e-3, steps)
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    for rows in np.random.default_rng(0).integers(len(labels), size=(steps, _BATCH_SIZE)):
        model.train_on_batch(features[rows], labels[rows])
    return head.get_weights()
