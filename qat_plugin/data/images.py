"""`load_images`: a data set on disk as batches for `quantize`, `fit` and `export`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qat_plugin.data.classes import numbered
from qat_plugin.data.decoding import require_input_size
from qat_plugin.data.pipeline import Pipeline
from qat_plugin.data.splits import open_splits
from qat_plugin.errors import QATError
from qat_plugin.preprocessing import function_for

CALIBRATION_SAMPLES = 1024


@dataclass(frozen=True)
class Images:
    """Each `tf.data.Dataset` gives batches of preprocessed inputs and class numbers."""

    # Shuffled and augmented anew on each pass.
    train: Any
    validation: Any
    # A spread of the training images, not augmented.
    calibration: Any
    class_names: list[str]


def load_images(
    path: str | os.PathLike[str],
    input_shape: Sequence[int],
    *,
    preprocessing: str | Callable[[Any], Any],
    batch_size: int = 32,
    resize: str = "stretch",
    augment: str = "none",
    validation_data: str | os.PathLike[str] | None = None,
    validation_split: float = 0.1,
    classes: int | None = None,
    class_names: Sequence[str] | None = None,
    first_label: int | None = None,
    seed: int = 0,
) -> Images:
    """Open a folder with one folder a class, an `.npz` file or ImageNet-style TFRecords, and check every image.

    `input_shape` is the model's, less its batch axis. `preprocessing` is `"raw"`, `"unit"`, `"tf"`, `"torch"`,
    `"caffe"` or a function of a batch in 0..255. `resize` is `"stretch"` or `"crop"`, and `augment` `"none"`,
    `"flip"` or `"crop"`. Validation images are those of `validation_data`, of `path`'s own validation split, or
    else `validation_split` of each class.

    `classes`, the model's number of outputs, is checked against the data. Folders are numbered in the order of their
    names, or of `class_names`. `first_label` is the number that the data gives to the model's first output.
    """
    import tensorflow as tf

    scale = function_for(preprocessing)
    if not (isinstance(input_shape, Sequence) and all(isinstance(size, int) and size > 0 for size in input_shape)):
        raise QATError(f"input_shape is {input_shape}. Give every size but the batch's, as in (224, 224, 3).")
    if len(input_shape) == 3:
        require_input_size(input_shape)
    pipeline = Pipeline(scale, batch_size, resize, augment, seed)
    other = None if validation_data is None else Path(validation_data).expanduser()
    sources = open_splits(Path(path).expanduser(), tuple(input_shape), class_names, other, validation_split)
    (train, validation), names = numbered(sources, classes, class_names, first_label)
    pipeline.check(train)
    pipeline.check(validation)
    numbers = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(1)
    epoch = pipeline.epochs(train, numbers).apply(tf.data.experimental.assert_cardinality(pipeline.steps(train)))
    return Images(epoch, pipeline.plain(validation), pipeline.plain(train, CALIBRATION_SAMPLES), names)
