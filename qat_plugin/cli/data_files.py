"""The arguments of every command that reads examples, and what they give."""

import argparse
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from qat_plugin.cli.options import add_options, given, number, option
from qat_plugin.data.arrays import read_npz
from qat_plugin.data.classes import numbered
from qat_plugin.data.pipeline import RESIZINGS, Pipeline
from qat_plugin.data.preprocessing import SCALINGS, Scaling
from qat_plugin.data.splits import open_split
from qat_plugin.errors import QATError

DATA_HELP = "a folder of images or TFRecords, or an .npz file of inputs x (or one array an input) and optional labels y"
_BATCH_SIZE = 32


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    preprocessing: str | None = option(
        "how the model wants its pixels: raw (as stored), unit (0..1), tf (-1..1), torch (ImageNet's mean and std) "
        "or caffe (BGR less ImageNet's mean)",
        choices=list(SCALINGS),
    )
    mean: list[float] | None = option(
        "in place of --preprocessing: subtracted from 0..255; one figure, or one a channel",
        type=number(float),
        nargs="+",
        metavar="X",
    )
    std: list[float] | None = option(
        "what pixels are then divided by", type=number(float, above=0), nargs="+", metavar="X"
    )
    image_size: list[int] | None = option(
        "the side, or the height and the width, for a model that leaves them free",
        type=number(int, least=1),
        nargs="+",
        metavar="N",
    )
    resize: str | None = option(
        "stretch the whole image (the default), or crop its middle as ImageNet's models expect", choices=RESIZINGS
    )
    class_names: list[str] | None = option(
        "the class folders in the order of the model's outputs (default: alphabetical)", nargs="+", metavar="NAME"
    )
    first_label: int | None = option(
        "the label of the model's first output, where the data has only some of its classes",
        type=number(int),
        metavar="N",
    )

    @property
    def states_scaling(self) -> bool:
        return bool(self.preprocessing or self.mean or self.std)

    def scaling(self) -> Scaling:
        if not self.states_scaling:
            raise QATError(
                "Say how the model wants its pixels, as it was trained: --preprocessing raw (as stored), unit (0..1), "
                "tf (-1..1), torch or caffe; or --mean and --std."
            )
        if self.preprocessing is None:
            return Scaling(tuple(self.mean or [0.0]), tuple(self.std or [1.0]))
        if self.mean or self.std:
            raise QATError("Give --preprocessing, or --mean and --std, but not both.")
        return SCALINGS[self.preprocessing]

    def height_and_width(self) -> tuple[int, int] | None:
        if self.image_size and len(self.image_size) > 2:
            raise QATError(f"--image-size is one side, or a height and a width, but got {self.image_size}.")
        return (self.image_size[0], self.image_size[-1]) if self.image_size else None

    def shape_for(self, model: keras.Model) -> tuple[int, ...]:
        if len(model.inputs) != 1:
            raise QATError(
                f"The model has {len(model.inputs)} inputs, but images and labels fill one. Use the Python API."
            )
        own, size = tuple(model.inputs[0].shape[1:]), self.height_and_width()
        shape = own if size is None else (*size, own[-1])
        if None in shape:
            raise QATError(f"The model's input {own} has free sizes. Choose them with --image-size.")
        if len(own) != len(shape) or any(ours not in (None, theirs) for ours, theirs in zip(own, shape, strict=True)):
            raise QATError(f"The model takes {own}, which --image-size cannot change. Leave it out.")
        return shape


def add_image_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("images", "An .npz file is taken as it is unless one of these is given.")
    add_options(group, dataclasses.fields(ImageOptions))


def class_count(model: keras.Model) -> int | None:
    """None unless the model is a classifier. One with a single output tells two classes apart."""
    shapes = [output.shape for output in model.outputs]
    return max(shapes[0][1], 2) if len(shapes) == 1 and len(shapes[0]) == 2 and shapes[0][1] else None


def read_arrays(path: Path | None, training: bool = False) -> Any:
    if path is None:
        return None
    arrays = read_npz(path)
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
