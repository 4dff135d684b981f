"""From a source to batches: shuffle, decode, resize, augment and scale."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qat_plugin.data.arrays import Arrays
from qat_plugin.data.faintness import NEARLY_BLACK
from qat_plugin.data.source import Source
from qat_plugin.errors import QATError, warn
from qat_plugin.preprocessing import SCALINGS

RESIZINGS = ("stretch", "crop")
AUGMENTATIONS = ("none", "flip", "crop")
# ImageNet models are scored on the middle 224 pixels of 256.
_CENTRE_CROP_SHARE = 0.875


def holds_pixels(source: Source) -> bool:
    """Whether its values are in 0..255, as opposed to arrays that are scaled already."""
    if not isinstance(source, Arrays):
        return True
    # Resizing or noise takes pixels of 0..1 a little past 1.
    return bool(source.rows.min() >= 0 and 2 <= source.rows.max() <= 255)


def _check_pixel_range(source: Arrays) -> None:
    brightest = source.rows.max(axis=tuple(range(1, source.rows.ndim))).astype(float)
    start = f"The preprocessing takes pixels of 0 to 255, but {source.path} holds"
    remedy = 'Scale them to that range or, if they are what the model takes, the preprocessing is "raw".'
    if not holds_pixels(source):
        raise QATError(f"{start} {float(source.rows.min()):g} to {brightest.max():g}. {remedy}")
    if (usual := np.median(brightest[brightest > 0])) <= NEARLY_BLACK:
        warn(f"{start} examples that mostly stay within 0 to {usual:g}. {remedy}")


@dataclass(frozen=True)
class Pipeline:
    preprocessing: Callable[[Any], Any]
    batch_size: int
    resize: str = "stretch"
    augment: str = "none"
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in (("resize", RESIZINGS), ("augment", AUGMENTATIONS)):
            if getattr(self, name) not in choices:
                raise QATError(f"Unknown {name} {getattr(self, name)!r}. Choose from {', '.join(choices)}.")
        if self.batch_size < 1 or self.seed < 0:
            raise QATError(f"batch_size must be at least 1 and seed at least 0, not {self.batch_size} and {self.seed}.")

    def check(self, source: Source) -> None:
        if len(source.shape) != 3 and (self.resize, self.augment) != ("stretch", "none"):
            raise QATError(f"The examples in {source.path} are no images, so leave out resize and augment.")
        if isinstance(source, Arrays) and self.preprocessing != SCALINGS["raw"]:
            _check_pixel_range(source)
        self.preprocessing(np.zeros((1, *source.shape), np.float32))
        source.check()

    def training_batch_size(self, source: Source) -> int:
        return min(self.batch_size, len(source))

    def steps(self, source: Source) -> int:
        """The batches in a training epoch. A last, small batch is left out, as it would unsettle batch norm."""
        return max(len(source) // self.batch_size, 1)

    def plain(self, source: Source, limit: int | None = None) -> Any:
        """In one fixed order that mixes the classes, so that its start is a sample of the whole."""
        import tensorflow as tf

        order = np.random.default_rng(0).permutation(len(source))[:limit]
        return self._batches(source, tf.data.Dataset.from_tensor_slices((order, order)), "none", self.batch_size)

    def epochs(self, source: Source, numbers: Any, skip: int = 0, share: range | None = None) -> Any:
        """One pass over `source` for each element of the dataset `numbers`, which seeds its order and crops.

        The first `skip` batches are left out. With `share`, only the examples at those places of each batch are read.
        """
        import tensorflow as tf

        size = self.training_batch_size(source)
        steps = self.steps(source)
        count = size * steps
        own = share or range(size)

        def draw(number: int) -> tuple[np.ndarray, ...]:
            random = np.random.default_rng([self.seed, number])
            indices = random.permutation(len(source))[:count]
            seeds = random.integers(2**31, size=count)
            return tuple(values.reshape(steps, size)[:, own].ravel() for values in (indices, seeds))

        def epoch(number: Any) -> Any:
            drawn = tf.numpy_function(draw, [number], [tf.int64, tf.int64])
            return tf.data.Dataset.from_tensor_slices(tuple(tf.ensure_shape(x, [steps * len(own)]) for x in drawn))

        indices_and_seeds = numbers.flat_map(epoch).skip(skip * len(own))
        return self._batches(source, indices_and_seeds, self.augment, len(own))

    def _batches(self, source: Source, indices_and_seeds: Any, augment: str, size: int) -> Any:
        import tensorflow as tf

        labels = tf.constant(source.labels)
        # A photo stays in bytes until it is resized, as floats would take four times the memory.
        dtype = "float32" if isinstance(source, Arrays) else "uint8"

        def read(index: int) -> np.ndarray:
            return source.read(source.items[index]).astype(dtype, copy=False)

        def example(index: Any, seed: Any) -> tuple[Any, Any]:
            x = tf.numpy_function(read, [index], tf.as_dtype(dtype), stateful=False)
            if len(source.shape) == 3:
                x = self._sized(tf.ensure_shape(x, (None, None, source.shape[-1])), source.shape[:2], augment, seed)
            return tf.ensure_shape(x, source.shape), labels[index]

        examples = indices_and_seeds.map(example, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
        return examples.batch(size).map(lambda x, y: (self.preprocessing(x), y)).prefetch(2)

    def _sized(self, image: Any, size: tuple[int, ...], augment: str, seed: Any) -> Any:
        import tensorflow as tf

        if augment == "crop":
            start, extent, _ = tf.image.stateless_sample_distorted_bounding_box(
                tf.shape(image),
                tf.zeros((1, 0, 4)),
                tf.stack([seed, 0]),
                min_object_covered=0,
                area_range=(0.08, 1),
                use_image_if_no_bounding_boxes=True,
            )
            image = tf.slice(image, start, extent)
        elif self.resize == "crop":
            scale = _CENTRE_CROP_SHARE * tf.reduce_min(tf.shape(image)[:2] / size)
            crop_size = tf.cast(tf.round(scale * size), tf.int32)
            height, width = tf.unstack(tf.maximum(crop_size, 1))
            image = tf.image.resize_with_crop_or_pad(image, height, width)
        image = tf.image.resize(image, size)
        return image if augment == "none" else tf.image.stateless_random_flip_left_right(image, tf.stack([seed, 1]))
