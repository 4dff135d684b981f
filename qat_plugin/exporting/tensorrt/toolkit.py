"""Choose between the packages `tensorrt` and `tensorrt_rtx`, and explain their failures. For a worker only."""

import functools
import importlib.util
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from qat_plugin.errors import QATError, require, some
from qat_plugin.exporting.tensorrt import cuda
from qat_plugin.numerics.qtype import TENSORRT_BLOCKS
from qat_plugin.platforms import why_not_here

_PURPOSE = "Building a TensorRT engine"
_FULL_EXTRA = "tensorrt" if why_not_here("tensorrt-cu12") else "tensorrt-cu12"
_RTX_GPUS = "compute capability 8.0, 8.6, 8.9, and 12.0 or later (not Hopper); compiled for the GPU on loading"
_RTX_CAPABILITIES = (8, 0), (8, 6), (8, 9), (12, 0), (12, 1)
_JETSONS = (7, 2), (8, 7), (11, 0)


class Toolkit:
    """Raises where neither package can build. Full TensorRT tunes its kernels on a GPU, so it needs one."""

    def __init__(self) -> None:
        self.gpu: cuda.Gpu | None = None
        self._why_no_gpu = ""
        try:
            self.gpu = cuda.first_gpu()
        except cuda.NoGpu as reason:
            self._why_no_gpu = str(reason)
        self.trt = self._package()
        self.is_rtx = self.trt.__name__ == "tensorrt_rtx"
        self.logger = _recorder(self.trt)
        try:
            self.builder = self.trt.Builder(self.logger)
        except TypeError as error:  # The binding raises this when it cannot make a builder.
            raise self.failure("TensorRT does not start") from error

    def _package(self) -> ModuleType:
        has_full, has_rtx = (importlib.util.find_spec(name) is not None for name in ("tensorrt", "tensorrt_rtx"))
        if has_full and self.gpu:
            trt = require("tensorrt", extra=_FULL_EXTRA, purpose=_PURPOSE)
            if int(trt.__version__.partition(".")[0]) >= 10:
                return trt
            if not (has_rtx and self._rtx_runs_here()):
                raise QATError(
                    f"TensorRT {trt.__version__} is too old: 10 or later is needed. Install the extra "
                    f"qat-plugin[{_FULL_EXTRA}] or, on a Jetson, JetPack 6 or later. To stay on this version, export "
                    'format="onnx" and build it with trtexec --int8.'
                )
        elif has_full and not has_rtx:
            raise QATError(
                f"The package tensorrt builds engines only on a GPU, and there is none: {self._why_no_gpu} Or install "
                "the extra qat-plugin[tensorrt-rtx], which builds without one."
            )
        return require("tensorrt_rtx", extra="tensorrt-rtx", purpose=_PURPOSE)

    def _rtx_runs_here(self) -> bool:
        return self.gpu is not None and (
            self.gpu.capability in ((8, 0), (8, 6), (8, 9)) or self.gpu.capability >= (12, 0)
        )

    def name_gpus(self, config: Any, least: tuple[int, int]) -> None:
        """Build only for GPUs with kernels for the network's types. By default, TensorRT-RTX silently targets all."""
        if self.is_rtx and any(least):
            named = _capabilities_from(least)
            config.num_compute_capabilities = len(named)
            for index, (major, minor) in enumerate(named):
                config.set_compute_capability(getattr(self.trt.ComputeCapability, f"SM{major}{minor}"), index)
        elif too_old := self._too_old(least):
            raise QATError(f"TensorRT cannot build this model here: {too_old} Use such a GPU, or another scheme.")

    def require_block_sizes(self, sizes: Mapping[str, int]) -> None:
        """`sizes` has the size of each layer's INT4 blocks."""
        if not self.is_rtx and (reason := only_for_rtx(sizes)):
            raise QATError(reason)

    def details(self, least: tuple[int, int] = (0, 0)) -> dict[str, str]:
        gpus = _RTX_GPUS if self.is_rtx else f"those like {self.gpu}, with this version of TensorRT"
        if self.is_rtx and any(least):
            gpus = "compute capability " + ", ".join("{}.{}".format(*each) for each in _capabilities_from(least))
        return {"Builder": f"{self.trt.__name__} {self.trt.__version__}", "GPUs": gpus}

    def why_not_run(self, least: tuple[int, int] = (0, 0)) -> str:
        if self.gpu is None:
            return f"there is no GPU: {self._why_no_gpu}"
        return self.misfit() or self._too_old(least)

    def _too_old(self, least: tuple[int, int]) -> str:
        # Data-centre GPUs of Blackwell have FP4 too.
        if self.gpu is None or self.gpu.capability >= min(least, (10, 0)):
            return ""
        return f"its number formats need compute capability {least[0]}.{least[1]}, and this machine has {self.gpu}."

    def misfit(self) -> str:
        """Why this machine's GPU cannot run what is built here, if so."""
        if self.gpu is None or not self.is_rtx or self._rtx_runs_here():
            return ""
        full = "use JetPack's own TensorRT, in a virtual environment made with --system-site-packages"
        if self.gpu.capability not in _JETSONS:
            full = f"install the extra qat-plugin[{_FULL_EXTRA}]"
        return f"a TensorRT-RTX engine does not run on this machine's {self.gpu}. For an engine that does, {full}."

    def remedy_for(self, complaints: str) -> str:
        return cuda.remedy_for(complaints, self.gpu, "tensorrt-rtx" if self.is_rtx else "tensorrt")

    def failure(self, what: str) -> QATError:
        """TensorRT tells its reasons to the logger alone."""
        logged = "; ".join(self.logger.errors[:3]) or "TensorRT logged no reason"
        remedy = self.remedy_for(" ".join([what, *(self.logger.errors or self.logger.warnings)]))
        return QATError(f"{what.rstrip('.')}: {logged.rstrip('.')}. {remedy}".strip())


def only_for_rtx(sizes: Mapping[str, int]) -> str:
    """Why full TensorRT does not take INT4 blocks of these sizes, by layer, or an empty string."""
    others = [f"{name!r} has {size}" for name, size in sizes.items() if size not in TENSORRT_BLOCKS]
    if not others:
        return ""
    return (
        f"Full TensorRT takes INT4 blocks of {' or '.join(map(str, TENSORRT_BLOCKS))} only, but {some(others)}. "
        'Quantize strip(qmodel) with "w4-block" and target="tensorrt", or build where only TensorRT-RTX is installed.'
    )


def _capabilities_from(least: tuple[int, int]) -> list[tuple[int, int]]:
    return [each for each in _RTX_CAPABILITIES if each >= least]


@functools.cache
def toolkit() -> Toolkit:
    """One for the process, since TensorRT keeps the first logger that it is given."""
    return Toolkit()


def _recorder(trt: ModuleType) -> Any:
    class Recorder(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.clear()

        def clear(self) -> None:
            self.errors: list[str] = []
            self.warnings: list[str] = []
            self.messages: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            excess = int(severity) - int(trt.ILogger.WARNING)
            if excess < 0:
                self.errors.append(message)
            elif excess == 0:
                self.warnings.append(message)
            else:
                self.messages.append(message)

    return Recorder()
