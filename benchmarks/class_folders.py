"""Read images that each lie in a folder named for their class. They must be of one size."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

Images = tuple[np.ndarray, np.ndarray]


def with_pillow(file: Path) -> np.ndarray:
    return np.asarray(Image.open(file).convert("RGB"))


def with_tensorflow(file: Path) -> np.ndarray:
    """Its faster JPEG decoder is a few levels off Pillow's, so a benchmark's figures hold for only one of them."""
    import tensorflow as tf

    return tf.io.decode_image(file.read_bytes(), channels=3).numpy()


def read_images(folder: Path, count: int | None = None, decode: Callable[[Path], np.ndarray] = with_pillow) -> Images:
    """All of them in order, or a seeded choice of `count`."""
    files = sorted(file for file in folder.glob("*/[!.]*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    classes = sorted({file.parent.name for file in files})
    if len(files) < (count or 1):
        raise SystemExit(f"{folder} has {len(files)} images in folders of classes, but needs {count or 1} or more.")
    if count:
        files = np.random.default_rng(0).permutation(files)[:count]
    return np.stack(list(map(decode, files))), np.int32([classes.index(file.parent.name) for file in files])
