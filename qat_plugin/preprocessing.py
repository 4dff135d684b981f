"""The ways in which models want their pixels scaled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qat_plugin.errors import QATError

# How far a function may be from a scaling and still count as one, in steps of a pixel.
_TOLERANCE = 0.1


@dataclass(frozen=True)
class Scaling:
    """`(x - mean) / std` of values in 0..255, with one figure for all channels or one for each."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    to_bgr: bool = False

    def __call__(self, pixels: Any) -> Any:
        if not {len(self.mean), len(self.std)} <= {1, pixels.shape[-1]}:
            raise QATError(
                f"The preprocessing has the mean {self.mean} and the std {self.std}, but the input has "
                f"{pixels.shape[-1]} channel(s). Give one figure, or one a channel."
            )
        pixels = pixels[..., ::-1] if self.to_bgr else pixels
        return (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    @property
    def name(self) -> str | None:
        return next((name for name, scaling in SCALINGS.items() if scaling == self), None)

    def of_one_length(self) -> tuple[list[float], list[float]]:
        """The mean and the std, with as many figures each."""
        mean, std = np.broadcast_arrays(np.array(self.mean, float), np.array(self.std, float))
        return mean.tolist(), std.tolist()

    def __str__(self) -> str:
        mean, std = (f"{x[0]:g}" if len(x) == 1 else str(list(x)) for x in (self.mean, self.std))
        pixels = "BGR pixels in 0..255" if self.to_bgr else "pixels in 0..255"
        shift = f", less {mean}" if any(self.mean) else ""
        division = f", divided by {std}" if set(self.std) != {1} else ""
        return pixels + shift + division


# The last three are the modes of keras.applications, under its names.
SCALINGS = {
    "raw": Scaling(),
    "unit": Scaling(std=(255.0,)),
    "tf": Scaling((127.5,), (127.5,)),
    "torch": Scaling((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "caffe": Scaling((103.939, 116.779, 123.68), to_bgr=True),
}


def function_for(preprocessing: Any) -> Callable[[Any], Any]:
    """`preprocessing` is a name or a function."""
    function = SCALINGS.get(preprocessing) if isinstance(preprocessing, str) else preprocessing
    if not callable(function):
        raise QATError(
            f"Unknown preprocessing {preprocessing!r}. Choose from {', '.join(SCALINGS)}, or pass a function."
        )
    return function


def scaling_of(function: Callable[[Any], Any], shape: Sequence[int]) -> Scaling | None:
    """The scaling that the function is, found by trying it on examples of that shape. A named one is preferred."""
    noise = np.random.default_rng(0).uniform(0, 255, shape)
    # A black, a white, a noisy and a dim example.
    pixels = np.array([0 * noise, 0 * noise + 255, noise, noise / 4], np.float32)
    if isinstance(function, Scaling):
        function(pixels)  # It raises for another number of channels.
        return function
    results = _tried(function, pixels)
    if results.shape != pixels.shape:
        return None
    black, white = (example.reshape(-1, shape[-1])[0] for example in results[:2])
    if not (np.isfinite(results).all() and np.all(black != white)):
        return None
    std = 255 / (white - black)
    fitted = [Scaling(_figures(-black * std), _figures(std), to_bgr) for to_bgr in (False, True)]
    named = [scaling for scaling in SCALINGS.values() if len(scaling.mean) in (1, shape[-1])]
    return next((each for each in (*named, *fitted) if np.abs((each(pixels) - results) * std).max() < _TOLERANCE), None)


def _tried(function: Callable[[Any], Any], pixels: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(all="ignore"):
            # Those of keras.applications change an array in place.
            return np.asarray(function(pixels.copy()), float)
    except Exception as error:  # A user's function raises all kinds.
        raise QATError(
            f"The preprocessing fails on a float32 batch of the shape {pixels.shape}: {error}. Pass a function of "
            "pixels in 0..255, or a name."
        ) from error


def _figures(values: np.ndarray) -> tuple[float, ...]:
    """To the digits that float32 can tell, and as one figure if all are the same."""
    figures = tuple(float(f"{value:.6g}") + 0.0 for value in values)
    return figures[:1] if len(set(figures)) == 1 else figures
