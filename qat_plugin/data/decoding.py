"""Image files as pixels."""

import io
import itertools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
from PIL import Image, ImageOps

from qat_plugin.errors import QATError, some

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_AT_A_TIME = 256


def require_image_shape(shape: tuple[int, ...], path: Path) -> None:
    if len(shape) != 3 or shape[-1] not in _MODES:
        raise QATError(
            f"{path} holds images, but the input's shape {shape} is not a height, a width and 1, 3 or 4 channels. "
            "Pass arrays of that shape in an .npz file."
        )


def decode(file: Path | bytes, channels: int, *, coarse: bool = False) -> np.ndarray:
    """Upright, in 0..255. A `coarse` JPEG is read to its end in a fraction of the time."""
    with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as opened:
        if opened.mode == "F" or (opened.mode, opened.format) == ("I", "TIFF"):
            raise ValueError("32-bit pixels have no set range")
        if coarse:
            opened.draft(None, (1, 1))
        image = ImageOps.exif_transpose(opened)
    # Pillow would clip 16-bit values at 255.
    if image.mode.startswith("I"):
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return np.asarray(image.convert(_MODES[channels])).reshape(image.height, image.width, channels)


def require_readable(files: Iterable[tuple[str, Path | bytes]], count: int) -> None:
    """Decodes every image, so that a broken one stops a run at its start. `files` are named."""

    def fault(named: tuple[str, Path | bytes]) -> str | None:
        try:
            decode(named[1], 3, coarse=True)
        except Image.UnidentifiedImageError:
            return f"{named[0]} (not in a format that Pillow reads)"
        except Exception as error:  # Each of Pillow's decoders has its own kinds.
            return f"{named[0]} ({error})"
        return None

    faults: list[str] = []
    files, progress = iter(files), keras.utils.Progbar(count, interval=1, unit_name="image")
    with ThreadPoolExecutor() as pool:
        while found := list(pool.map(fault, itertools.islice(files, _AT_A_TIME))):
            faults += filter(None, found)
            progress.add(len(found))
    if faults:
        raise QATError(f"Cannot decode {some(faults)}. Remove such images, or save them again as JPEG or PNG.")
