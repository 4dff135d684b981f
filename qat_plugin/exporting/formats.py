"""The formats of `export`."""

import importlib
from dataclasses import dataclass
from types import ModuleType

from qat_plugin.exporting.devices.table import Device
from qat_plugin.planning.targets import TARGETS

_ONNX_PACKAGES = ("tf2onnx", "onnxruntime")


@dataclass(frozen=True)
class _Format:
    module: str
    is_folder: bool = False
    extra: str = ""
    packages: tuple[str, ...] = ()
    # Those that only a worker imports.
    packages_to_write: tuple[str, ...] = ()
    # Those that only the check on validation_data needs.
    packages_to_run: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    # The targets whose number formats and placement of quantizers the format can hold. The main one is first.
    targets: tuple[str, ...] = ("tensorrt",)
    # Whether the module has a `check_builder`, which raises where this machine cannot build the format.
    has_builder: bool = False
    # Whether the file simulates the model in TensorFlow, so that the limits of the target's runtime do not apply.
    simulates: bool = False
    # Whether it supports FP8, FP4 and weights in blocks.
    has_all_formats: bool = True
    # Whether its writer needs attention split into single ops.
    decomposes_attention: bool = False
    has_fixed_batch: bool = False
    # Whether it has a place for class names and the preprocessing.
    has_metadata: bool = False

    def writer(self, device: Device | None = None) -> ModuleType:
        module = f"devices.{device.module}" if device else self.module
        return importlib.import_module(f"qat_plugin.exporting.{module}")


FORMATS = {
    "saved_model": _Format("saved_model", is_folder=True, targets=tuple(TARGETS), simulates=True, has_metadata=True),
    "onnx": _Format(
        "onnx.file",
        extra="onnx",
        packages=_ONNX_PACKAGES,
        options=("float16", "int8_weights", "assume_vnni", "save_reference", "allow_fallback"),
        targets=("onnxruntime", "tensorrt"),
        has_metadata=True,
        decomposes_attention=True,
    ),
    "onnx_genai": _Format(
        "genai.folder",
        is_folder=True,
        extra="genai",
        packages=_ONNX_PACKAGES,
        packages_to_write=("onnxruntime_genai",),
        options=("int8_weights",),
        targets=("onnxruntime",),
        decomposes_attention=True,
    ),
    "litert": _Format(
        "litert.file",
        extra="litert",
        packages=("ai_edge_litert",),
        options=("int8_io", "int8_weights", "assume_vnni", "allow_fallback"),
        targets=("litert",),
        has_metadata=True,
    ),
    "stablehlo": _Format(
        "stablehlo.file",
        extra="stablehlo",
        packages_to_run=("iree",),
        options=("allow_fallback",),
        targets=("litert",),
        has_fixed_batch=True,
    ),
    "tensorrt": _Format(
        "tensorrt.engine",
        extra="tensorrt-rtx",
        packages=_ONNX_PACKAGES,
        options=("float16", "allow_fallback"),
        has_builder=True,
        decomposes_attention=True,
    ),
    "tftrt_graph": _Format("tftrt.graph_format", is_folder=True, has_all_formats=False),
    "tftrt": _Format(
        "tftrt.engine_format", is_folder=True, options=("allow_fallback",), has_builder=True, has_all_formats=False
    ),
}
SUFFIXES = {"onnx": ".onnx", "litert": ".tflite", "stablehlo": ".mlir", "tensorrt": ".engine"}
