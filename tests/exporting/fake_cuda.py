"""Stands in for the GPU inside TensorRT's worker. TensorRT-RTX still parses and builds, and ONNX Runtime computes."""

import ctypes
import importlib.machinery
import json
import os
import sys
import types
from dataclasses import dataclass

import numpy as np
import onnxruntime
import tensorrt_rtx
from cuda.bindings import driver as real_driver

from qat_plugin.exporting.tensorrt import precisions

OLD_DRIVER = "CUDA initialization failure with error: 35. Please check your CUDA installation"
NO_MEMORY = "[defaultAllocator.cpp::allocate::31] Error Code 1: Cuda Runtime (out of memory)"


@dataclass(frozen=True)
class Machine:
    capability: tuple[int, int] = (8, 6)
    init_status: int = 0
    # The version of the package `tensorrt`, if it is installed.
    full: str = ""
    has_rtx: bool = True
    # What TensorRT logs as it fails to make a builder, to build, or to load.
    start_error: str = ""
    build_warning: str = ""
    load_error: str = ""
    aborts_on_load: bool = False
    # Added to the outputs.
    offset: float = 0.0
    inspected_type: str = "Thirty-two wide channel vectorized row major Int8 format"


class Driver:
    CUresult, CUdevice_attribute = real_driver.CUresult, real_driver.CUdevice_attribute

    def __init__(self, machine):
        self.machine, self.memory = machine, {}

    def __getattr__(self, name):
        getattr(real_driver, name)
        return lambda *_: (0, 0)

    def cuInit(self, flags):
        return (self.CUresult(self.machine.init_status),)

    def cuDeviceGetAttribute(self, name, device):
        return 0, self.machine.capability["MINOR" in name.name]

    def cuDeviceGetName(self, length, device):
        return 0, b"Imagined GPU\0".ljust(length)

    def cuDriverGetVersion(self):
        return 0, 12040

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
    def __init__(self, driver, source, profile):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.driver, self.model, self.profile = driver, onnxruntime.InferenceSession(source, options), profile
        self.shapes, self.arrays = {value.name: value.shape for value in self.model.get_outputs()}, {}

    def set_input_shape(self, name, shape):
        assert self.profile is None or self.profile[0][0] <= shape[0] <= self.profile[2][0]
        self.batch, self.shapes[name] = shape[0], shape

    def get_tensor_shape(self, name):
        return self.batch, *self.shapes[name][1:]

    def set_tensor_address(self, name, address):
        self.arrays[name] = np.frombuffer(self.driver.memory[address], np.float32).reshape(self.get_tensor_shape(name))

    def execute_async_v3(self, stream):
        results = self.model.run(None, {value.name: self.arrays[value.name] for value in self.model.get_inputs()})
        for value, result in zip(self.model.get_outputs(), results, strict=True):
            self.arrays[value.name][...] = result + self.driver.machine.offset
        return True


def install(machine):
    assert all(hasattr(tensorrt_rtx.IExecutionContext, name) for name in vars(Context) if name[0] != "_")
    assert hasattr(tensorrt_rtx.EngineInspector, "execution_context")
    driver, seen = Driver(machine), {"profile": None}
    sys.modules["cuda.bindings.driver"] = driver

    class OnnxParser(tensorrt_rtx.OnnxParser):
        def parse(self, model):
            seen["source"] = model
            return super().parse(model)

    class Builder(tensorrt_rtx.Builder):
        def __init__(self, logger):
            super().__init__(logger)
            seen["logger"] = logger
            if machine.start_error:
                logger.log(tensorrt_rtx.ILogger.ERROR, machine.start_error)
                raise TypeError("pybind11::init(): factory function returned nullptr")

        def create_optimization_profile(self):
            seen["made"] = super().create_optimization_profile()
            return seen["made"]

        def build_serialized_network(self, network, config):
            engine = super().build_serialized_network(network, config)
            seen["tags"] = [layer.name for layer in network if precisions.TAG.match(layer.name)]
            seen["profile"] = ("made" in seen and seen["made"].get_shape(network.get_input(0).name)) or None
            if machine.full.startswith("1"):
                # The real builder's complaints of the missing GPU, and a log that full TensorRT need not write.
                seen["logger"].clear()
                seen["logger"].log(tensorrt_rtx.ILogger.WARNING, machine.build_warning)
            return engine

    def information(format):
        assert format == tensorrt_rtx.LayerInformationFormat.JSON
        inputs = [{"Format/Datatype": machine.inspected_type}]
        return json.dumps(
            {"Layers": [{"Name": n, "LayerType": "CaskConvolution", "Inputs": inputs} for n in seen["tags"]]}
        )

    def deserialize(content):
        if machine.aborts_on_load:
            os.abort()
        if machine.load_error:
            return seen["logger"].log(tensorrt_rtx.ILogger.ERROR, machine.load_error)
        return types.SimpleNamespace(
            create_execution_context=lambda: Context(driver, seen["source"], seen["profile"]),
            get_tensor_dtype=lambda _: tensorrt_rtx.float32,
            create_engine_inspector=lambda: types.SimpleNamespace(get_engine_information=information),
        )

    for name, version in (("tensorrt", machine.full), ("tensorrt_rtx", machine.has_rtx and tensorrt_rtx.__version__)):
        package = types.ModuleType(name)
        vars(package).update(vars(tensorrt_rtx), __name__=name, __version__=version)
        package.__spec__ = importlib.machinery.ModuleSpec(name, None)
        package.Builder, package.OnnxParser = Builder, OnnxParser
        package.Runtime = lambda _: types.SimpleNamespace(deserialize_cuda_engine=deserialize)
        sys.modules[name] = package if version else None


def allocations():
    return len(sys.modules["cuda.bindings.driver"].memory)
