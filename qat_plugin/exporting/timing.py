"""Time runs of exported files on this machine."""

import time
from collections.abc import Sequence

import numpy as np

from qat_plugin.exporting.job import Run

_SECONDS, _ROUNDS = 1.0, range(5, 200)


def median_milliseconds(runs: Sequence[Run], inputs: Sequence[np.ndarray]) -> list[float]:
    """They take turns, so that other work on the machine slows them alike."""
    for run in runs:
        run(inputs)
    rounds: list[list[float]] = []
    while len(rounds) < _ROUNDS.start or (len(rounds) < _ROUNDS.stop and np.sum(rounds) < _SECONDS):
        rounds.append([])
        for run in runs:
            start = time.perf_counter()
            run(inputs)
            rounds[-1].append(time.perf_counter() - start)
    return (1000 * np.median(rounds, axis=0)).tolist()
