"""The `tensorrt` format: an engine from NVIDIA's builder, `tensorrt` or `tensorrt_rtx` alike."""

import functools
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any

from qat_plugin.errors import QATError, require
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.onnx import file as onnx_file
from qat_plugin.exporting.onnx.qdq import Lowered
from qat_plugin.exporting.signature import BatchSizes
from qat_plugin.exporting.tensorrt.log import input_types, tag_of
from qat_plugin.exporting.tensorrt.runtime import EngineRunner, gpu_capability
from qat_plugin.layers.lookup import integer_nodes

_DEFAULT_BATCH_SIZES = BatchSizes(1, 8, 32)
_RTX_GPUS = "compute capability 8.0, 8.6, 8.9, and 12.0 or later (not Hopper); compiled for the GPU on loading"


def builder_module() -> ModuleType:
    """Full TensorRT tunes its kernels on a GPU, so it is chosen only where there is one."""
    has_full, has_rtx = (importlib.util.find_spec(name) is not None for name in ("tensorrt", "tensorrt_rtx"))
    if has_full and gpu_capability() is not None:
        return require("tensorrt", extra="tensorrt", purpose='format="tensorrt"')
    if has_full and not has_rtx:
        raise QATError(
            "The package tensorrt builds engines only on a GPU, and none was found. Build on the deployment "
            "machine, or install the extra qat-plugin[tensorrt-rtx], which needs no GPU."
        )
    return require("tensorrt_rtx", extra="tensorrt-rtx", purpose='format="tensorrt"')


def check_builder() -> None:
    builder_module()
    gpu_capability()  # Raises without the CUDA bindings.


def write(job: Job, path: Path) -> Artifact:
    trt = builder_module()
    job.require_fixed_sizes()
    sizes = job.batch_sizes or _DEFAULT_BATCH_SIZES
    lowered, artifact = onnx_file.build(job)
    engine, log = build_engine(trt, lowered.model.SerializeToString(), job, sizes)
    portable = trt.__name__ == "tensorrt_rtx"
    artifact.fallbacks = _fallbacks(job, lowered, log, portable)
    artifact.integer_layers = [name for name in artifact.integer_layers if name not in artifact.fallbacks]
    path.write_bytes(engine)

    gpu = gpu_capability()
    artifact.details = {
        "Builder": f"{trt.__name__} {trt.__version__}",
        "GPUs": _RTX_GPUS
        if portable
        else f"compute capability {gpu and '.'.join(map(str, gpu))}, this TensorRT version",
        "Batch size": str(sizes),
    }
    if gpu is None or (portable and gpu not in ((8, 0), (8, 6), (8, 9)) and gpu < (12, 0)):
        reason = "there is no GPU" if gpu is None else "it is not for this machine's GPU"
        artifact.runtime = f"the engine's ONNX source in {artifact.runtime}"
        artifact.not_checked.append(f"The engine was not run, as {reason}: its outputs and latency are unmeasured.")
    else:
        runner = EngineRunner(trt, _logger(trt), engine, job)
        artifact.run, artifact.time, artifact.batch_sizes = runner.run, runner.milliseconds, sizes
        artifact.runtime = "the engine on the GPU"
    return artifact


@functools.cache
def _logger(trt: ModuleType) -> Any:
    """One for the process, since TensorRT keeps the first that it is given."""

    class Recorder(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.messages: list[str] = []
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            (self.errors if int(severity) <= int(trt.ILogger.ERROR) else self.messages).append(message)

    return Recorder()


def build_engine(trt: ModuleType, model: bytes, job: Job, sizes: BatchSizes) -> tuple[bytes, list[str]]:
    logger = _logger(trt)
    logger.messages, logger.errors = [], []
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model):
        reasons = "; ".join(str(parser.get_error(i)) for i in range(min(parser.num_errors, 3)))
        raise QATError(f'TensorRT cannot read this model, though format="onnx" can hold it: {reasons}')
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if sizes.fixed is None:
        profile = builder.create_optimization_profile()
        for spec in job.inputs:
            profile.set_shape(spec.name, *((n, *spec.shape[1:]) for n in (sizes.smallest, sizes.usual, sizes.largest)))
        config.add_optimization_profile(profile)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise QATError(f"TensorRT could not build the engine: {'; '.join(logger.errors[:3])}")
    return bytes(engine), logger.messages


def _fallbacks(job: Job, lowered: Lowered, log: list[str], portable: bool) -> dict[str, str]:
    """The quantized layers that the log does not show in INT8. Raises unless each is known or allowed."""
    types = input_types(log)
    integer = {node.outputs[0] for node in integer_nodes(job.graph)}
    transposed = {node.name for node in lowered.model.graph.node if node.op_type == "ConvTranspose"}
    known, unexpected = {}, {}
    for call, names in lowered.weighted.items():
        for name in names if call.outputs[0] in integer else ():
            if (kind := types.get(tag_of(name))) == "Int8":
                continue
            if portable and name in transposed:
                known[call.name] = "TensorRT-RTX has no INT8 transposed convolution"
            else:
                unexpected[call.name] = f"the builder chose {kind}" if kind else "missing from the builder's log"
    if unexpected and not job.allow_fallback:
        raise QATError(f"TensorRT did not build these layers in INT8: {unexpected}. allow_fallback=True accepts that.")
    return known | unexpected
