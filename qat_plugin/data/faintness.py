"""Find images whose picture is all but lost on the way to 0..255."""

import warnings
from collections import Counter, defaultdict

import numpy as np

from qat_plugin.errors import QATError, QATWarning, some

# What 12 bits in 16 come to in 0..255.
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


class Tally:
    """A dark photo among others is no fault, so a kind counts when most of its images are faint."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._faint: dict[str, list[str]] = defaultdict(list)

    def add(self, name: str, kind: str, faint: bool) -> None:
        self._counts[kind] += 1
        if faint:
            self._faint[kind].append(name)

    def tell(self) -> None:
        total = self._counts.total()
        for kind, names in self._faint.items():
            message = f"{len(names):,} of {total:,} images {_FAULTS[kind].format(some(names))}"
            # A model may have been trained on dark images, but not on blank ones.
            if kind == "alpha" and 2 * len(names) > total:
                raise QATError(message)
            if 2 * len(names) > (total if kind == "8 bits" else self._counts[kind]):
                warnings.warn(message, QATWarning, stacklevel=1)
