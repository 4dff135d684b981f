"""The batches that a classifier is calibrated, trained and scored on. The images must be of one size."""

import argparse
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from class_folders import Images, read_images

BATCH = 64
_SCORED_BATCH = 250
_read = functools.cache(read_images)


class ImageBatches:
    """`options` has the arguments `images`, `holdout`, `scale` and `offset`."""

    def __init__(self, options: argparse.Namespace, size: tuple[int, int]) -> None:
        self._options = options
        self._size = size
        pixels, labels = _read(options.images / "train")
        order = np.random.default_rng(0).permutation(len(labels))
        held_out, kept = np.split(order, [round(len(order) * (options.holdout or 0))])
        self._train = pixels[kept], labels[kept]
        if options.holdout:
            # The float model has memorized these images, and any training on the others would seem to do harm.
            # A shift by one pixel takes part of that advantage away.
            shifted = np.pad(pixels[held_out], [(0, 0), (1, 0), (1, 0), (0, 0)], "reflect")[:, :-1, :-1]
            self._scored = shifted, labels[held_out]
        else:
            self._scored = _read(options.images / "test")

    def calibration(self, count: int) -> list[Images]:
        return list(itertools.islice(self._in_order(self._train, BATCH), count))

    def scored(self) -> list[Images]:
        return list(self._in_order(self._scored, _SCORED_BATCH))

    def training(self, seed: int) -> Iterator[Images]:
        """Without end, and with half of the images flipped."""
        pixels, labels = self._train
        rng = np.random.default_rng(seed)
        while True:
            order = rng.permutation(len(labels))
            for rows in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
                is_flipped = rng.random((BATCH, 1, 1, 1)) < 0.5
                yield self._prepared(np.where(is_flipped, pixels[rows, :, ::-1], pixels[rows])), labels[rows]

    def _in_order(self, images: Images, batch: int) -> Iterator[Images]:
        pixels, labels = images
        for start in range(0, len(labels), batch):
            yield self._prepared(pixels[start : start + batch]), labels[start : start + batch]

    def _prepared(self, pixels: np.ndarray) -> np.ndarray:
        values: Any = pixels.astype("float32")
        if values.shape[1:3] != self._size:
            values = keras.ops.convert_to_numpy(keras.ops.image.resize(values, self._size))
        return values * self._options.scale + self._options.offset
