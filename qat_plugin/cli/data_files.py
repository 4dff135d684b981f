"""Read the examples that a command is given."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

from qat_plugin.cli.image_options import ImageOptions
from qat_plugin.cli.options import given
from qat_plugin.data.arrays import read_npz
from qat_plugin.data.classes import numbered
from qat_plugin.data.pipeline import Pipeline
from qat_plugin.data.splits import open_split
from qat_plugin.errors import QATError

DATA_HELP = "a folder of images or TFRecords, or an .npz file of inputs x (or one array an input) and optional labels y"
_BATCH_SIZE = 32


def class_count(model: keras.Model) -> int | None:
    """None unless the model is a classifier. One with a single output tells two classes apart."""
    shapes = [output.shape for output in model.outputs]
    return max(shapes[0][1], 2) if len(shapes) == 1 and len(shapes[0]) == 2 and shapes[0][1] else None


def read_arrays(path: Path | None, training: bool = False) -> Any:
    if path is None:
        return None
    arrays = read_npz(path)
    # Keras's own data sets are stored as x_train, y_train, x_test and y_test.
    splits = [name for name in ("val", "test", "train") if f"x_{name}" in arrays]
    if splits and "x" not in arrays:
        suffix = f"_{splits[-1 if training else 0]}"
        arrays = {key.removesuffix(suffix): array for key, array in arrays.items() if key.endswith(suffix)}
    labels = arrays.pop("y", None)
    inputs = next(iter(arrays.values())) if len(arrays) == 1 else arrays
    return inputs if labels is None else (inputs, labels)


def read_examples(
    path: Path | None, options: argparse.Namespace, model: keras.Model, limit: int, training: bool = False
) -> Any:
    """At most `limit` of them, from the training or the validation split if `path` has both."""
    stated = given(ImageOptions, options)
    if path is None or not (stated or path.is_dir()):
        return read_arrays(path, training)
    images = ImageOptions(**stated)
    pipeline = Pipeline(images.scaling(), _BATCH_SIZE, images.resize or "stretch")
    source = open_split(path, images.shape_for(model), training=training)
    try:
        source, labelled = numbered([source], class_count(model), images.class_names, images.first_label)[0][0], True
    except QATError as reason:
        source, labelled = dataclasses.replace(source, labels=np.zeros(len(source), int)), False
        if not training:
            print(f"Accuracy is not measured. {reason}")
    source = source.subset(np.random.default_rng(0).permutation(len(source))[:limit])
    pipeline.check(source)
    return pipeline.plain(source) if labelled else pipeline.plain(source).map(lambda x, _: x)
