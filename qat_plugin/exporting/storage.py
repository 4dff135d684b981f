"""Our 8-bit codes count from 0, while LiteRT and StableHLO store them as int8, from -128."""

from typing import Any

import numpy as np

from qat_plugin.numerics.qtype import Scale

INT8_OFFSET = -128


def stored(codes: Any, scale: Scale) -> np.ndarray:
    """Our codes as the int8 or int16 values in a file."""
    if scale.is_wide:
        return np.asarray(codes).astype(np.int16)
    return (np.asarray(codes) + INT8_OFFSET).astype(np.int8)


def unstored(codes: np.ndarray) -> np.ndarray:
    return codes.astype(int) - (INT8_OFFSET if codes.dtype == np.int8 else 0)
