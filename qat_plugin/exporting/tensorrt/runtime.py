"""Run a serialized engine on the GPU, through the CUDA driver."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from qat_plugin.errors import QATError, require
from qat_plugin.exporting.job import Job

_WARM_UP_RUNS, _TIMED_RUNS = 10, 50


def _driver() -> Any:
    return require("cuda.bindings.driver", extra="tensorrt-rtx", purpose='format="tensorrt"')


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise QATError(f"The CUDA driver failed while running the engine: {result[0]!r}.")
    return result[-1]


def gpu_capability() -> tuple[int, int] | None:
    """The first GPU's compute capability, or None without a GPU."""
    cuda = _driver()
    try:
        _checked(cuda.cuInit(0))
        device = _checked(cuda.cuDeviceGet(0))
    except (QATError, RuntimeError):
        return None
    names = cuda.CUdevice_attribute
    major = _checked(cuda.cuDeviceGetAttribute(names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = _checked(cuda.cuDeviceGetAttribute(names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    return major, minor


class EngineRunner:
    def __init__(self, trt: ModuleType, logger: Any, engine: bytes, job: Job) -> None:
        self._trt, self._job, self._cuda = trt, job, _driver()
        device = _checked(self._cuda.cuDeviceGet(0))
        _checked(self._cuda.cuCtxSetCurrent(_checked(self._cuda.cuDevicePrimaryCtxRetain(device))))
        self._runtime = trt.Runtime(logger)
        self._engine = self._runtime.deserialize_cuda_engine(engine)
        self._context = self._engine and self._engine.create_execution_context()
        if self._context is None:
            raise QATError(f"The engine does not load on this GPU: {'; '.join(logger.errors[-3:])}")

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._bound(inputs) as (execute, outputs):
            execute()
            for array, address in outputs:
                _checked(self._cuda.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes))
        return [array for array, _ in outputs]

    def milliseconds(self, inputs: Sequence[np.ndarray]) -> float:
        """The median time of one batch whose inputs are already on the GPU."""
        seconds = []
        with self._bound(inputs) as (execute, _):
            for _run in range(_WARM_UP_RUNS + _TIMED_RUNS):
                start = time.perf_counter()
                execute()
                seconds.append(time.perf_counter() - start)
        return 1000 * statistics.median(seconds[_WARM_UP_RUNS:])

    @contextlib.contextmanager
    def _bound(self, inputs: Sequence[np.ndarray]) -> Iterator[tuple[Callable[[], None], list[Any]]]:
        cuda, context = self._cuda, self._context
        with contextlib.ExitStack() as cleanup:
            stream = _checked(cuda.cuStreamCreate(0))
            cleanup.callback(cuda.cuStreamDestroy, stream)

            def allocate(name: str, shape: Sequence[int]) -> tuple[np.ndarray, Any]:
                array = np.empty(tuple(shape), self._trt.nptype(self._engine.get_tensor_dtype(name)))
                address = _checked(cuda.cuMemAlloc(max(array.nbytes, 1)))
                cleanup.callback(cuda.cuMemFree, address)
                context.set_tensor_address(name, int(address))
                return array, address

            def execute() -> None:
                if not context.execute_async_v3(int(stream)):
                    raise QATError("TensorRT could not run the engine.")
                _checked(cuda.cuStreamSynchronize(stream))

            for spec, values in zip(self._job.inputs, inputs, strict=True):
                context.set_input_shape(spec.name, values.shape)
                array, address = allocate(spec.name, values.shape)
                array[...] = values
                _checked(cuda.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
            yield execute, [allocate(name, context.get_tensor_shape(name)) for name in self._job.output_names]
