"""Image files as pixels."""

import contextlib
import io
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from qat_plugin.data.faintness import judge
from qat_plugin.errors import QATError

File = str | Path | bytes
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Just under the size at which Pillow stops.
_MAX_FILE_PIXELS = 175_000_000
_MAX_INPUT_SIDE = 8192
# Larger images are decoded one at a time, so that memory does not grow with the number of cores.
_LARGE = 50_000_000
_DECODING_LARGE = threading.Lock()
# From this size on, getting the pixels out of Pillow takes as long as decoding them.
_PHOTO = 1_000_000


def allow_large_photos() -> None:
    """Silence Pillow's decompression-bomb warning, which a 108-megapixel photo sets off. The user's filters win."""
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, append=True)


def require_image_shape(shape: tuple[int, ...], path: Path) -> None:
    if len(shape) != 3 or shape[-1] not in _MODES:
        raise QATError(
            f"{path} holds images, but the input's shape {shape} is not a height, a width and 1, 3 or 4 channels. "
            "Pass arrays of that shape in an .npz file."
        )


def require_input_size(size: Sequence[int]) -> None:
    if size[0] * size[1] > _MAX_INPUT_SIDE**2:
        raise QATError(
            f"An input of {size[0]:,} by {size[1]:,} pixels is past the limit of {_MAX_INPUT_SIDE:,} by "
            f"{_MAX_INPUT_SIDE:,}. Give the size that the model was trained at, such as 224: images are resized to it."
        )


def decode(file: File, channels: int) -> np.ndarray:
    """The pixels in 0..255, rotated as the EXIF orientation says."""
    with _opened(file) as image:
        if channels == 3 and _is_a_plain_photo(image):
            return _decode_photo(file)
        ImageOps.exif_transpose(image, in_place=True)
        # Pillow would clip 16-bit values at 255.
        if image.mode.startswith("I"):
            in_8_bits = (np.asarray(image, np.uint32) + 128) // 257
            image = Image.fromarray(in_8_bits.astype(np.uint8))
        return np.asarray(_in_mode(image, _MODES[channels])).reshape(image.height, image.width, channels)


def _is_a_plain_photo(image: Image.Image) -> bool:
    is_large_jpeg = (image.format, image.mode) == ("JPEG", "RGB") and image.width * image.height >= _PHOTO
    return is_large_jpeg and image.getexif().get(ExifTags.Base.Orientation, 1) == 1


def _decode_photo(file: File) -> np.ndarray:
    """The same pixels as Pillow's, with no copy."""
    import tensorflow as tf

    content = file if isinstance(file, bytes) else Path(file).read_bytes()
    with tf.device("CPU"):
        return np.asarray(memoryview(tf.io.decode_jpeg(content, 3, dct_method="INTEGER_ACCURATE")))


@contextlib.contextmanager
def _opened(file: File, *, coarse: bool = False) -> Iterator[Image.Image]:
    """With `coarse`, a JPEG is decoded at low resolution, which checks the whole file in a fraction of the time."""
    with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
        if image.width * image.height > _MAX_FILE_PIXELS:
            raise Image.DecompressionBombError
        if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
            raise ValueError("32-bit pixels have no set range")
        if coarse:
            image.draft(None, (1, 1))
        with _DECODING_LARGE if image.width * image.height > _LARGE else contextlib.nullcontext():
            yield image


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def judged(name: str, file: File, channels: int) -> tuple[str, bool]:
    """Decodes the image, and gives its kind and whether it is faint."""
    try:
        with _opened(file, coarse=True) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):
                values = np.asarray(image)
                return judge(np.array([[values.min(), values.max()]]), deep=True, drops_alpha=False)
            alpha = image.has_transparency_data
            ends = np.array(_in_mode(image, "RGBA" if alpha else "RGB").getextrema())
            return judge(ends, deep=False, drops_alpha=alpha and channels < 4)
    except Image.DecompressionBombError as error:
        limit = min(_MAX_FILE_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or _MAX_FILE_PIXELS))
        raise QATError(f"{name} is past the limit of {limit / 1e6:g} megapixels. Save it smaller.") from error
