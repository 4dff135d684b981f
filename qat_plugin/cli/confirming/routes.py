"""The two routes to an INT8 engine, each as far as this machine goes."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from qat_plugin.cli.confirming import machine
from qat_plugin.cli.confirming.checklist import Skipped
from qat_plugin.errors import QATError
from qat_plugin.exporting.importing import job_for
from qat_plugin.exporting.job import Job
from qat_plugin.exporting.pipeline import export
from qat_plugin.exporting.report import ExportReport
from qat_plugin.exporting.request import check_request
from qat_plugin.exporting.tensorrt import engine
from qat_plugin.exporting.tensorrt.building import DOES_NOT_LOAD, UNKNOWN_PRECISION
from qat_plugin.exporting.tftrt import availability, building, graph_format
from qat_plugin.exporting.worker import ending_workers
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.layers.lookup import without_quantization
from qat_plugin.quantization import quantize
from qat_plugin.quantizing.freezing import frozen_graph
from qat_plugin.tracing.keras_private import maker
from qat_plugin.tracing.without_gpu import in_cpu_form

_BUILD_FACTS = "Builder", "Precisions from", "Engines"


class Routes:
    def __init__(self, data: Any, batch: list[np.ndarray], folder: Path) -> None:
        self._data = data
        self._batch = batch
        self._folder = folder
        # A free batch size, as an export has by default.
        self._sizes = 1, len(batch[0]), len(batch[0])
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._reports: dict[str, ExportReport] = {}

    def calibrate(self, model: keras.Model, scheme: str) -> str:
        """Comes before the `checks`."""
        self._qmodel = quantize(model, scheme, calibration_data=self._data)
        self._shapes = {maker(t).name: x.shape[1:] for t, x in zip(self._qmodel.inputs, self._batch, strict=True)}
        return f"{scheme}, on inputs of {', '.join(map(str, self._shapes.values()))}"

    def checks(self) -> dict[str, Callable[[], str]]:
        return {
            "TensorRT builds it in INT8": lambda: self._built("tensorrt"),
            "TensorRT's engine agrees with Keras": lambda: _agreement(self._ran("tensorrt")),
            "TensorRT's latency": lambda: self._latency("tensorrt", self._tensorrt_float16),
            "TF-TRT's graph agrees with Keras": lambda: _agreement(self._export("tftrt_graph")),
            "TF-TRT takes it as one engine": self._segmented,
            "TF-TRT builds it": lambda: self._built("tftrt"),
            "TF-TRT's engine agrees with Keras": lambda: _agreement(self._ran("tftrt")),
            "TF-TRT's latency": lambda: self._latency("tftrt", self._tftrt_float16),
        }

    def _export(self, name: str) -> ExportReport:
        try:
            check_request(self._folder / name, name, {})
        except QATError as reason:
            if name == "tensorrt" and _has_tensorrt_and_gpu():
                raise
            raise Skipped(str(reason)) from reason
        options = {"validation_data": self._data, "batch_size": self._sizes, "input_shape": self._shapes}
        self._reports[name] = export(self._qmodel, self._folder / name, format=name, allow_damage=True, **options)
        return self._reports[name]

    def _built(self, name: str) -> str:
        report = self._export(name)
        if UNKNOWN_PRECISION in report.details:
            raise QATError(f"Not checked: {' '.join(report.not_checked)}")
        facts = [f"{len(report.integer_layers)} layers in INT8 and {len(report.float_layers)} in float"]
        facts += [f"{key}: {text}" for key, text in report.details.items() if key in _BUILD_FACTS]
        return ". ".join(facts)

    def _ran(self, name: str) -> ExportReport:
        if name not in self._reports:
            raise Skipped("There is no engine.")
        if self._reports[name].latency_ms is None:
            reason = " ".join(self._reports[name].not_checked)
            raise (QATError if DOES_NOT_LOAD in reason else Skipped)(reason)
        return self._reports[name]

    def _segmented(self) -> str:
        if reason := availability.why_no_segmenter():
            raise Skipped(f"There is no TF-TRT: {reason}.")
        if "tftrt_graph" not in self._reports:
            raise Skipped("There is no graph.")
        found = building.check(self._reports["tftrt_graph"].path)
        building.require_one_engine(found)
        return str(found.engines[0])

    def _latency(self, name: str, time_float16: Callable[[], float]) -> str:
        ours = self._ran(name).latency_ms
        assert ours is not None
        with ending_workers():
            theirs = time_float16()
        return (
            f"batch of {len(self._batch[0])}: INT8 {ours:.3g} ms, FP16 {theirs:.3g} ms, {theirs / ours:.2f}x the speed"
        )

    def _float_job(self, **options: Any) -> Job:
        graph = in_cpu_form(frozen_graph(self._qmodel, trace_quantized(self._qmodel, "confirm")))
        return job_for(without_quantization(graph), self._sizes, self._shapes, **options)

    def _tensorrt_float16(self) -> float:
        artifact = engine.write(self._float_job(float16=True), self._folder / "float16.engine")
        if artifact.time is None:
            raise Skipped(" ".join(artifact.not_checked))
        return artifact.time(self._batch)

    def _tftrt_float16(self) -> float:
        graph_format.write(self._float_job(), source := self._folder / "float_graph")
        return building.Builder(allow_fallback=False).time_in_float16(source, self._folder / "float16", self._batch)


def _has_tensorrt_and_gpu() -> bool:
    installed = importlib.util.find_spec("tf2onnx") and any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx")))
    return bool(installed) and not isinstance(machine.drivers_gpu(), str)


def _agreement(report: ExportReport) -> str:
    top1 = "" if report.top1_agreement is None else f", the same top-1 on {report.top1_agreement:.1%}"
    return f"outputs {report.relative_error:.2%} off on {report.samples} examples{top1}"
