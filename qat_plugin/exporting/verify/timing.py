"""Time runs of exported files on this machine."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

_SECONDS = 1.0
_ROUNDS = range(5, 200)


def median_milliseconds(files: Sequence[Any], inputs: Sequence[np.ndarray]) -> list[float]:
    """The files must share a worker. They are timed inside it, so that the transfers to it do not count."""
    return files[0].worker.call(_take_turns, inputs, *(file.runner for file in files))


def _take_turns(inputs: Sequence[np.ndarray], *runners: Any) -> list[float]:
    """The runners alternate, so that other work on the machine slows them alike."""
    for runner in runners:
        runner.run(inputs)
    rounds: list[list[float]] = []
    while len(rounds) < _ROUNDS.start or (len(rounds) < _ROUNDS.stop and np.sum(rounds) < _SECONDS):
        rounds.append([])
        for runner in runners:
            start = time.perf_counter()
            runner.run(inputs)
            rounds[-1].append(time.perf_counter() - start)
    return (1000 * np.median(rounds, axis=0)).tolist()
