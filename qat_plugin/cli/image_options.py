"""The options that say how images become a model's inputs."""

import argparse
import dataclasses
from dataclasses import dataclass
from typing import Any

from qat_plugin.cli.options import add_options, number, option
from qat_plugin.data.decoding import require_input_size
from qat_plugin.data.pipeline import RESIZINGS
from qat_plugin.errors import QATError
from qat_plugin.preprocessing import SCALINGS, Scaling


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
        "the classes in the order of the model's outputs (default: the folders, alphabetical)",
        nargs="+",
        metavar="NAME",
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
        if self.std and max(self.std) < 1:
            raise QATError("--mean and --std count in 0..255: multiply yours by 255, or try --preprocessing torch.")
        if self.preprocessing is None:
            return Scaling(tuple(self.mean or [0.0]), tuple(self.std or [1.0]))
        if self.mean or self.std:
            raise QATError("Give --preprocessing, or --mean and --std, but not both.")
        return SCALINGS[self.preprocessing]

    def height_and_width(self) -> tuple[int, int] | None:
        if not self.image_size:
            return None
        if len(self.image_size) > 2:
            raise QATError(f"--image-size is one side, or a height and a width, but got {self.image_size}.")
        require_input_size(size := (self.image_size[0], self.image_size[-1]))
        return size

    def shape_for(self, model: Any) -> tuple[int, ...]:
        if len(getattr(model, "inputs", ())) != 1:
            raise QATError("Images fit a Functional or Sequential model with one input. For this one, give arrays.")
        own = tuple(model.inputs[0].shape[1:])
        size = self.height_and_width()
        shape = own if size is None else (*size, own[-1])
        if None in shape:
            raise QATError(f"The model's input {own} has free sizes. Choose them with --image-size.")
        changes_a_size = any(fixed not in (None, asked) for fixed, asked in zip(own, shape, strict=False))
        if len(own) != len(shape) or changes_a_size:
            raise QATError(f"The model takes {own}, which --image-size cannot change. Leave it out.")
        if len(shape) == 3:
            require_input_size(shape)
        return shape


def add_image_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("images", "An .npz file is taken as it is unless one of these is given.")
    add_options(group, dataclasses.fields(ImageOptions))
