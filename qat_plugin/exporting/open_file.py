"""A file that a runtime has opened in a worker."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qat_plugin.exporting.worker import Hosted, Worker


class OpenFile:
    """`runner_class(*args)` opens the file, and has a method `run`. Both happen in the worker."""

    def __init__(self, worker: Worker, runner_class: Callable[..., Any], *args: Any) -> None:
        self.worker = worker
        self.runner = Hosted(runner_class, *args)
        worker.host(self.runner)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.worker.call(_run, self.runner, inputs)


def _run(runner: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    return runner.run(inputs)
