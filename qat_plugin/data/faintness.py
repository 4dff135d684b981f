"""Find images whose picture is all but lost on the way to 0..255."""

from collections.abc import Callable, Sequence

import numpy as np

from qat_plugin.errors import MOST_NAMED, QATError, some, warn

# The brightest pixel, in 0..255, of a 12-bit image that is stored in 16 bits.
NEARLY_BLACK = 16
_FAULTS = {
    "alpha": "have their picture in the alpha channel, which the input lacks, so they come out flat: {}. Save them on "
    "the background that the model was trained with, as with Pillow's "
    "Image.alpha_composite(Image.new('RGBA', image.size, 'white'), image.convert('RGBA')).",
    "16 bits": "use under a quarter of their 16 bits' range, so they come out nearly flat: {}. Unless the model was "
    "trained so, save them scaled to the whole range: 12 bits times 16.",
    "8 bits": "come out nearly black: {}. Unless the model was trained so, save them scaled to the whole range: "
    "12 bits in 16 times 16, or 0..1 times 255.",
}
# The cache holds their indices.
KINDS = tuple(_FAULTS)


def picture_is_in_alpha(colour_span: float, alpha_span: float) -> bool:
    """Each span is the highest value of a channel less its lowest."""
    return colour_span < alpha_span / 4


def judge(ends: np.ndarray, *, deep: bool, drops_alpha: bool) -> tuple[str, bool]:
    """The kind of an image, and whether it is faint. `ends` has each channel's lowest and highest value."""
    spans = ends[:, 1] - ends[:, 0]
    if deep:
        return "16 bits", bool(0 < spans.max() < 2**14)
    if drops_alpha and picture_is_in_alpha(spans[:-1].max(), spans[-1]):
        return "alpha", True
    colours = slice(-1 if drops_alpha else None)
    return "8 bits", bool(spans[colours].any() and ends[colours].max() <= NEARLY_BLACK)


def tell_of_faint(verdicts: Sequence[tuple[int, bool]], name_of: Callable[[int], str]) -> None:
    """Each verdict is an index of `KINDS`, and whether that image is faint.

    A dark photo among others is no fault, so a kind counts when most of its images are faint.
    """
    kinds, faint = np.array(verdicts, int).reshape(-1, 2).T
    for number, kind in enumerate(KINDS):
        found = np.flatnonzero((kinds == number) & (faint == 1))
        total = len(kinds) if kind == "8 bits" else np.count_nonzero(kinds == number)
        if 2 * len(found) > total:
            names = some(list(map(name_of, found[:MOST_NAMED])), len(found))
            message = f"{len(found):,} of {len(kinds):,} images {_FAULTS[kind].format(names)}"
            # A model may have been trained on dark images, but not on blank ones.
            if kind == "alpha":
                raise QATError(message)
            warn(message)
