"""Our 8-bit integer values count from 0, while LiteRT and StableHLO store them as int8, from -128."""

from typing import Any

import numpy as np

from qat_plugin.numerics.qtype import QParams

INT8_OFFSET = -128


def stored(qvalues: Any, qparams: QParams) -> np.ndarray:
    """Our integer values as a file stores them, in int8 or int16."""
    if qparams.is_wide:
        return np.asarray(qvalues).astype(np.int16)
    return (np.asarray(qvalues) + INT8_OFFSET).astype(np.int8)


def unstored(qvalues: np.ndarray) -> np.ndarray:
    return qvalues.astype(int) - (INT8_OFFSET if qvalues.dtype == np.int8 else 0)
