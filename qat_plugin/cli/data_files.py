"""Read the examples that a command is given."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import tree

from qat_plugin.cli.description import Description
from qat_plugin.cli.image_options import ImageOptions
from qat_plugin.cli.options import given
from qat_plugin.data.arrays import pair_in, read_npz
from qat_plugin.data.classes import numbered
from qat_plugin.data.pipeline import Pipeline, holds_pixels
from qat_plugin.data.source import TRAINING, VALIDATION
from qat_plugin.data.splits import open_split
from qat_plugin.errors import QATError, warn
from qat_plugin.layers.lookup import has_ranges

_BATCH_SIZE = 32


def class_count(model: keras.Model) -> int | None:
    """The number of a classifier's outputs, and None for any other model."""
    shapes = [output.shape for output in getattr(model, "outputs", ())]
    return shapes[0][1] if len(shapes) == 1 and len(shapes[0]) == 2 else None


def warn_of_guessing(accuracy: float, classes: int) -> None:
    if accuracy < min(3 / classes, 0.1 + 1 / classes):
        warn(
            f"The model scores {accuracy:.1%}, and guessing would score {1 / classes:.1%}. If it is a trained one, "
            "stop now, and check --preprocessing, --resize and --class-names."
        )


def read_arrays(path: Path | None, training: bool = False) -> Any:
    if path is None:
        return None
    arrays = read_npz(path.expanduser())
    splits = TRAINING + VALIDATION if training else VALIDATION + TRAINING
    if "y" not in arrays and (pair := pair_in(arrays, splits)):
        return pair
    labels = arrays.pop("y" if "y" in arrays else "labels" if "images" in arrays else "", None)
    inputs = next(iter(arrays.values())) if len(arrays) == 1 else arrays
    return inputs if labels is None else (inputs, labels)


def read_examples(
    path: Path | None, options: argparse.Namespace, model: keras.Model, limit: int, training: bool = False
) -> tuple[Any, Description]:
    """At most `limit` images, from the training or the validation split if `path` has both, and what they tell."""
    stated = given(ImageOptions, options)
    if path is None or not (stated.keys() - {"class_names"} or path.expanduser().is_dir()):
        return read_arrays(path, training), Description()
    images = ImageOptions(**stated)
    count = class_count(model)
    pipeline = Pipeline(images.scaling(), _BATCH_SIZE, images.resize or "stretch")
    source = open_split(path.expanduser(), images.shape_for(model), images.class_names, training=training)
    # Numbers have their own order, so the names only say what they stand for.
    order = images.class_names if source.labels.dtype.kind == "U" else None
    try:
        (source,), names = numbered([source], count, order, images.first_label)
    except QATError as reason:
        source = dataclasses.replace(source, labels=np.zeros(len(source), int))
        names = []
        if not training:
            print(f"Accuracy is not measured. {reason}")
    source = source.subset(np.random.default_rng(0).permutation(len(source))[:limit])
    pipeline.check(source)
    batches = pipeline.plain(source)
    # Nothing else would show that the preprocessing is wrong.
    if len(names) == count and has_ranges(model):
        hits = []
        for pixels, labels in batches.take(4):
            scores = tree.flatten(model.predict_on_batch(pixels))[0]
            hits.append(scores.argmax(-1) == labels)
        warn_of_guessing(np.concatenate(hits).mean(), len(names))
    description = Description(names if count else None, images.scaling() if holds_pixels(source) else None)
    return (batches if names else batches.map(lambda x, _: x)), description


def first_images(examples: Any, count: int) -> Any:
    """Of what `read_examples` gives, whose images are shuffled. Arrays stay whole."""
    return examples.take(count // _BATCH_SIZE) if hasattr(examples, "cardinality") else examples
