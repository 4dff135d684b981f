"""The ways in which models want their pixels scaled."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qat_plugin.errors import QATError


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


# The last three are the modes of keras.applications, under its names.
SCALINGS = {
    "raw": Scaling(),
    "unit": Scaling(std=(255.0,)),
    "tf": Scaling((127.5,), (127.5,)),
    "torch": Scaling((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "caffe": Scaling((103.939, 116.779, 123.68), to_bgr=True),
}
