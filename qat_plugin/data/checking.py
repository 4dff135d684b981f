"""Decode each image once, so that a broken or a blank one is named at a run's start."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from qat_plugin.data import cache
from qat_plugin.data.decoding import File, judged
from qat_plugin.data.faintness import KINDS, tell_of_faint
from qat_plugin.errors import QATError, some

_CHUNK = 256
_MIN_IMAGES_TO_CACHE = 100


def require_readable(
    path: Path, stamps: Sequence[int], named: Callable[[int], tuple[str, File]], channels: int
) -> None:
    """`named` gives the name and the file of the image at an index. One whose stamp has passed before is not read."""
    import keras

    def look(index: int) -> tuple[int, bool] | str:
        name, file = named(index)
        try:
            kind, faint = judged(name, file, channels)
        except QATError:
            raise
        except Image.UnidentifiedImageError:
            return f"{name} (not in a format that Pillow reads)"
        except Exception as error:  # Each of Pillow's decoders has its own error types.
            return f"{name} ({error})"
        return KINDS.index(kind), faint

    key = "images", path.resolve(), channels
    rows = cache.recall(*key)
    known = {} if rows is None else {stamp: (kind, faint) for stamp, kind, faint in rows.tolist()}
    new = [index for index, stamp in enumerate(stamps) if stamp not in known]
    faults = []
    progress = keras.utils.Progbar(len(new), interval=1, unit_name="image")
    try:
        with ThreadPoolExecutor() as pool:
            for start in range(0, len(new), _CHUNK):
                part = new[start : start + _CHUNK]
                for index, found in zip(part, pool.map(look, part), strict=True):
                    if isinstance(found, str):
                        faults.append(found)
                    else:
                        known[stamps[index]] = found
                progress.add(len(part))
    finally:
        if new and len(known) >= _MIN_IMAGES_TO_CACHE:
            cache.remember(np.array([(stamp, *found) for stamp, found in known.items()], np.int64), *key)
    if faults:
        raise QATError(f"Cannot decode {some(faults)}. Remove such images, or save them again as JPEG or PNG.")
    tell_of_faint([known[stamp] for stamp in stamps], lambda index: named(index)[0])
