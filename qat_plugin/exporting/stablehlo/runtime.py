"""Compile StableHLO with IREE, and run it on the CPU, in a worker."""

from collections.abc import Sequence
from importlib.metadata import version

import numpy as np

from qat_plugin.exporting.worker import Worker

NAME = f"IREE {version('iree-base-compiler')}"


def start_worker() -> Worker:
    return Worker(NAME, "It cannot run the file. Leave out validation_data to write it all the same.", __name__)


class Runner:
    def __init__(self, text: str) -> None:
        # Only the worker loads it, as it reports leaks when a process ends.
        import iree.compiler
        import iree.runtime

        flags = ["--iree-llvmcpu-target-cpu=host"]
        binary = iree.compiler.compile_str(text, input_type="stablehlo", target_backends=["llvm-cpu"], extra_args=flags)
        self._module = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync")

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = self._module.main(*map(np.ascontiguousarray, inputs))
        return [np.array(x) for x in (results if isinstance(results, tuple | list) else [results])]
