"""The code around an engine's execution, with host memory and ONNX Runtime standing in for the GPU."""

import ctypes
import types

import numpy as np
import onnxruntime
import pytest
import tensorrt_rtx

import qat_plugin as qat
from qat_plugin.exporting.tensorrt import engine, runtime
from tests.support import calibrated, dense_net


class Driver:
    def __init__(self):
        self.memory = {}

    def __getattr__(self, name):
        from cuda.bindings import driver

        assert hasattr(driver, name)
        return lambda *_: (0, 0)

    def cuMemAlloc(self, size):
        buffer = ctypes.create_string_buffer(size)
        self.memory[ctypes.addressof(buffer)] = buffer
        return 0, ctypes.addressof(buffer)

    def cuMemFree(self, address):
        del self.memory[address]

    def cuMemcpyHtoD(self, target, source, size):
        ctypes.memmove(target, source, size)
        return (0,)

    cuMemcpyDtoH = cuMemcpyHtoD


class Context:
    def __init__(self, driver, source, offset):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.driver, self.model, self.offset = driver, onnxruntime.InferenceSession(source, options), offset
        self.arrays = {}

    def set_input_shape(self, name, shape):
        assert 4 <= shape[0] <= 6
        self.batch = shape[0]

    def get_tensor_shape(self, name):
        return self.batch, 3

    def set_tensor_address(self, name, address):
        self.arrays[name] = np.frombuffer(self.driver.memory[address], np.float32).reshape(self.batch, -1)

    def execute_async_v3(self, stream):
        self.arrays["b"][...] = self.model.run(None, {"x": self.arrays["x"]})[0] + self.offset
        return True


@pytest.mark.parametrize("offset", [0, 1])
def test_the_engine_is_run_in_batches_that_it_takes_and_wrong_outputs_are_refused(offset, tmp_path, monkeypatch):
    assert all(hasattr(tensorrt_rtx.IExecutionContext, name) for name in vars(Context) if name[0] != "_")
    qmodel, x = calibrated(dense_net())
    driver = Driver()
    context = Context(driver, qat.export(qmodel, tmp_path / "source.onnx", format="onnx").path, offset)
    loaded = types.SimpleNamespace(
        create_execution_context=lambda: context, get_tensor_dtype=lambda _: tensorrt_rtx.float32
    )
    monkeypatch.setattr(
        tensorrt_rtx, "Runtime", lambda _: types.SimpleNamespace(deserialize_cuda_engine=lambda _: loaded)
    )
    monkeypatch.setattr(runtime, "_driver", lambda: driver)
    monkeypatch.setattr(engine, "gpu_capability", lambda: (8, 6))
    monkeypatch.setattr(engine, "builder_module", lambda: tensorrt_rtx)

    def export():
        return qat.export(qmodel, tmp_path / "engine", format="tensorrt", validation_data=x[:14], batch_size=(4, 5, 6))

    if offset:
        with pytest.raises(qat.QATError, match="disagrees with the model"):
            export()
    else:
        report = export()
        assert (report.samples, report.top1_agreement, report.not_checked) == (14, 1, [])
        assert report.latency_ms is not None
    assert not driver.memory
