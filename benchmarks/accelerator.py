"""Run a `.tflite` file in LiteRT's GPU accelerator, on Mesa's Vulkan driver for CPUs.

`scripts/test --prepare` installs the driver. It shows what the accelerator takes and computes, and not its speed.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options

from qat_plugin.exporting.litert.runtime import Runner
from qat_plugin.exporting.worker import Worker

DRIVER = Path(__file__).parents[1] / ".venv-vulkan"
_MANIFEST = "share/vulkan/icd.d/lvp_icd*.json"


class Outcome(NamedTuple):
    # The outputs as they are stored, and the same from the CPU.
    on_gpu: list[np.ndarray]
    on_cpu: list[np.ndarray]
    op_count: int
    left_on_cpu: int
    # The accelerator's reason for each kind of op that it lacks.
    lacks: list[str]


def is_installed() -> bool:
    return any(DRIVER.glob(_MANIFEST))


def start_worker() -> Worker:
    environment = {
        "VK_DRIVER_FILES": str(next(DRIVER.glob(_MANIFEST))),
        "LD_LIBRARY_PATH": str(DRIVER / "lib"),
        "LP_NUM_THREADS": "1",
        "MESA_SHADER_CACHE_DISABLE": "true",
    }
    return Worker("LiteRT's GPU accelerator", "", __name__, environment)


def run(worker: Worker, content: bytes, inputs: Sequence[np.ndarray], *, float32: bool = True) -> Outcome:
    """The first axis of each input counts the batches, which go in one after another."""
    on_gpu, is_whole = worker.call(_on_gpu, content, inputs, float32)
    log = worker.log
    count = len(schema.ModelT.InitFromPackedBuf(content).subgraphs[0].operators)
    found = re.search(r"GPU delegate:\n(.*?)\n[^\n]* (\d+) operations will run on the CPU", log, re.DOTALL)
    if not (found or is_whole):
        raise RuntimeError(f"The accelerator did not take part. Its log is:\n{log}")
    lacks, left = (found[1].splitlines(), int(found[2])) if found else ([], 0)
    return Outcome(on_gpu, worker.call(_on_cpu, content, inputs), count, left, lacks)


def _on_cpu(content: bytes, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    runner = Runner(content)
    results = [runner.run_raw(runner.encode(batch)) for batch in zip(*inputs, strict=True)]
    return [np.stack([part.ravel() for part in parts]) for parts in zip(*results, strict=True)]


def _on_gpu(content: bytes, inputs: Sequence[np.ndarray], float32: bool) -> tuple[list[np.ndarray], bool]:
    runner = Runner(content)
    options = Options(HardwareAccelerator.GPU | HardwareAccelerator.CPU, gpu_options=GpuOptions(enforce_f32=float32))
    model = CompiledModel.from_buffer(content, options=options)
    ((key, signature),) = model.get_signature_list().items()
    for name, array in zip(signature["inputs"], inputs, strict=True):
        if list(model.get_input_tensor_details(key)[name]["shape"]) != list(array.shape[1:]):
            model.resize_input_tensor_by_name(key, name, array.shape[1:])
    sources, results = model.create_input_buffers(0), model.create_output_buffers(0)
    found = []
    for batch in zip(*runner.encode(inputs), strict=True):
        for buffer, array in zip(sources, batch, strict=True):
            buffer.write(np.ascontiguousarray(array))
        model.run_by_index(0, sources, results)
        sizes = [int(np.prod(buffer.get_tensor_details()["shape"])) for buffer in results]
        found.append([x.read(size, own["dtype"]) for x, size, own in zip(results, sizes, runner.outputs, strict=True)])
    return [np.stack(parts) for parts in zip(*found, strict=True)], model.is_fully_accelerated()
