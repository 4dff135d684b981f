"""Load a serialized engine on the GPU, inspect it and run it, through the CUDA driver. For a worker only."""

import contextlib
import statistics
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.exporting.tensorrt import precisions
from qat_plugin.exporting.tensorrt.cuda import checked, driver
from qat_plugin.exporting.tensorrt.network import Signature
from qat_plugin.exporting.tensorrt.toolkit import toolkit

_WARM_UP_RUNS = 10
_TIMED_RUNS = 50


def median_on_gpu(run: Callable[[], object]) -> float:
    """In milliseconds. `run` waits for its result. The first runs do not count, as a GPU is slow to wake."""
    return 1000 * statistics.median(timeit.repeat(run, number=1, repeat=_WARM_UP_RUNS + _TIMED_RUNS)[_WARM_UP_RUNS:])


class LoadedEngine:
    def __init__(self, content: bytes, signature: Signature) -> None:
        tools = toolkit()
        tools.logger.clear()
        self._trt = tools.trt
        self._signature = signature
        self._cuda = driver()
        try:
            device = checked(self._cuda.cuDeviceGet(0))
            checked(self._cuda.cuCtxSetCurrent(checked(self._cuda.cuDevicePrimaryCtxRetain(device))))
            self._runtime = self._trt.Runtime(tools.logger)
            self._engine = self._runtime.deserialize_cuda_engine(content)
            self._context = self._engine and self._engine.create_execution_context()
            if self._context is None:
                raise QATError("TensorRT refuses it")
            # So that a lack of memory shows now.
            with self._bound([spec.zeros(signature.batch_sizes.largest) for spec in signature.inputs]):
                pass
        # The binding raises TypeError when it cannot make a runtime.
        except (QATError, TypeError) as error:
            raise tools.failure(str(error)) from error

    def types(self) -> dict[str, str]:
        inspector = self._engine.create_engine_inspector()
        # The context has concrete sizes. Without them, a free batch size leaves the tensor formats unreported.
        inspector.execution_context = self._context
        return precisions.from_inspector(inspector.get_engine_information(self._trt.LayerInformationFormat.JSON))

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._bound(inputs) as (execute, outputs):
            execute()
            for array, address in outputs:
                checked(self._cuda.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes))
        return [array for array, _ in outputs]

    def milliseconds(self, inputs: Sequence[np.ndarray]) -> float:
        """The median time of one batch whose inputs are already on the GPU."""
        with self._bound(inputs) as (execute, _):
            return median_on_gpu(execute)

    @contextlib.contextmanager
    def _bound(self, inputs: Sequence[np.ndarray]) -> Iterator[tuple[Callable[[], None], list[Any]]]:
        cuda = self._cuda
        context = self._context
        with contextlib.ExitStack() as cleanup:
            stream = checked(cuda.cuStreamCreate(0))
            cleanup.callback(cuda.cuStreamDestroy, stream)

            def allocate(name: str, shape: Sequence[int]) -> tuple[np.ndarray, Any]:
                array = np.empty(tuple(shape), self._trt.nptype(self._engine.get_tensor_dtype(name)))
                address = checked(cuda.cuMemAlloc(max(array.nbytes, 1)))
                cleanup.callback(cuda.cuMemFree, address)
                context.set_tensor_address(name, int(address))
                return array, address

            def execute() -> None:
                if not context.execute_async_v3(int(stream)):
                    raise toolkit().failure("TensorRT could not run the engine")
                checked(cuda.cuStreamSynchronize(stream))

            for spec, values in zip(self._signature.inputs, inputs, strict=True):
                context.set_input_shape(spec.name, values.shape)
                array, address = allocate(spec.name, values.shape)
                array[...] = values
                checked(cuda.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
            yield execute, [allocate(name, context.get_tensor_shape(name)) for name in self._signature.output_names]
