"""Let a runtime's process serve one export after another, as starting it takes longer than a tiny model does.

A process that has seen an error is ended, as it always is. A test that needs new ones asks for `new_workers`.
"""

import os
import resource
import sys
import weakref
from collections import defaultdict

from qat_plugin.exporting import worker as workers

RUNTIMES = {f"qat_plugin.exporting.{name}" for name in ("onnx.runtime", "litert.runtime", "tensorrt.building")}
_RESET = "import os; from qat_plugin.exporting import worker; worker._hosted.clear(); os.chdir(folder)"


def inherited_by(worker):
    """All that a process takes from this one as it starts, but for the working directory."""
    variables = frozenset(item for item in worker._environment.items() if item[0] != "PYTEST_CURRENT_TEST")
    return worker._module, variables, sys.executable, tuple(sys.path), resource.getrlimit(resource.RLIMIT_FSIZE)


class Pool:
    def __init__(self):
        self._idle = defaultdict(list)
        self._lent = weakref.WeakKeyDictionary()

    def lend_through(self, monkeypatch):
        start, leave = workers.Worker._start, workers.Worker.__exit__

        def borrow(worker):
            kind = inherited_by(worker)
            if not self._idle[kind]:
                start(worker)
            else:
                worker._process, worker._log = self._idle[kind].pop()
                worker._stop = weakref.finalize(worker, workers._stop, worker._process, worker._log)
                worker._hosted, worker._log_start = set(), worker._log.seek(0, os.SEEK_END)
                worker.call(exec, _RESET, {"folder": os.getcwd()})
            if worker._module in RUNTIMES:
                self._lent[worker] = kind

        def give_back(worker, error, *rest):
            if error is None and worker in self._lent and worker._stop.detach():
                self._idle[self._lent.pop(worker)].append((worker._process, worker._log))
            leave(worker, error, *rest)

        monkeypatch.setattr(workers.Worker, "_start", borrow)
        monkeypatch.setattr(workers.Worker, "__exit__", give_back)

    def close(self):
        for idle in self._idle.values():
            for process, log in idle:
                workers._stop(process, log)
