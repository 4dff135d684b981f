"""Opening a folder of many small images, and reading 12-megapixel photos, beside Keras's own loader."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from PIL import Image

import qat_plugin as qat
from qat_plugin.cli.training.examples import Examples
from qat_plugin.cli.training.settings import RunSettings
from qat_plugin.tables import text_table

SIZE = 224


def seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def fill(folder: Path, image: Image.Image, count: int, classes: int) -> Path:
    """Each class's files are links to its first, which spares the disk."""
    for label in range(classes):
        (own := folder / f"class-{label:03}").mkdir(parents=True)
        image.save(own / "0.jpg", quality=90)
        for index in range(1, count // classes):
            os.link(own / "0.jpg", own / f"{index}.jpg")
    return folder


def start_up(folder: Path, image: Image.Image, count: int) -> list[str]:
    fill(folder, image.resize((32, 32)), count, classes := 100)
    model = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.Flatten(), keras.layers.Dense(classes)])
    settings = RunSettings(model="model.keras", data=str(folder), preprocessing="raw", resize="stretch")
    times = [seconds(partial(Examples, settings, model, checked=checked)) for checked in (False, False, True)]
    unit = seconds(partial(keras.utils.image_dataset_from_directory, folder, verbose=False))
    return [f"{count:,}", *(f"{own:.1f} s, {own / unit:.1f}×" for own in times)]


def photos(folder: Path, image: Image.Image) -> str:
    grain = np.random.default_rng(0).normal(0, 4, (3000, 4000, 3))
    fill(folder, Image.fromarray(np.clip(image.resize((4000, 3000)) + grain, 0, 255).astype("uint8")), 16, 2)
    ours = qat.data.load_images(folder, (SIZE, SIZE, 3), preprocessing="raw", validation_data=folder).validation
    theirs = keras.utils.image_dataset_from_directory(folder, image_size=(SIZE, SIZE), verbose=False)
    ratios = [seconds(partial(list, ours)) / seconds(partial(list, theirs)) for _ in range(5)]
    return f"A 12-megapixel photo takes {np.median(ratios):.2f} times as long as in Keras's loader."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="any photo")
    parser.add_argument("--counts", type=int, nargs="*", default=[5_000, 500_000])
    options = parser.parse_args()
    image = Image.open(options.image).convert("RGB")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        verdict = photos(Path(folder, "photos"), image)
        rows = [start_up(Path(folder, str(count)), image, count) for count in options.counts]
    print(text_table(["Files", "First start", "Another start", "Resuming"], rows), verdict, sep="\n")


if __name__ == "__main__":
    main()
