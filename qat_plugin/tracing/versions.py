"""Versions that do not work together, where no bound on one package can say so."""

import keras
import numpy as np

from qat_plugin.errors import QATError


def require_working_versions() -> None:
    """At import, or the first sign would be a checkpoint that fails after an epoch."""
    if _minor(keras.__version__) >= (3, 16) and _minor(np.__version__) < (2, 0):
        raise QATError(
            f"Keras {keras.__version__} cannot save a model on NumPy {np.__version__}. Beside TensorFlow 2.17, which "
            'needs NumPy 1, run pip install "keras==3.12.*". Otherwise, run pip install "numpy>=2,<2.6".'
        )


def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
