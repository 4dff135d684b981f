"""Time runs that take turns, so that other work on the machine slows them alike."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np


def speeds(runs: dict[str, Callable[[Any], Any]], inputs: Any, rounds: int = 15) -> dict[str, float]:
    """As multiples of the speed of the run named "float": the median over the rounds."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            run(inputs)  # Warms the caches, which the others have used since.
            start = time.perf_counter()
            run(inputs)
            seconds[name].append(time.perf_counter() - start)
    return {name: float(np.median(np.divide(seconds["float"], own))) for name, own in seconds.items()}
