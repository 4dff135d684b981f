"""From a `tftrt_graph` to a SavedModel with one static INT8 engine."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Artifact
from qat_plugin.exporting.signature import BatchSizes
from qat_plugin.exporting.tftrt import availability, engines, running
from qat_plugin.exporting.tftrt.manifest import Manifest
from qat_plugin.exporting.tftrt.segmenting import Segmentation, segment
from qat_plugin.exporting.tftrt.worker import Worker

_DEFAULT_BATCH_SIZES = BatchSizes(1, 32, 32)
_ALLOW = "To accept that, pass allow_fallback=True or --allow-fallback."
_COMPLAINTS = ("Engine creation for", "Failed to execute engine", "DefaultLogger")


def able_worker() -> Worker:
    """A worker that can build engines, or an error that says why there is none."""
    availability.refuse(availability.why_no_segmenter())
    worker = Worker()
    availability.refuse(*worker.call(availability.why_no_builder))
    return worker


class Builder:
    """Raises at once, and says why, where TF-TRT cannot build."""

    def __init__(self, allow_fallback: bool) -> None:
        self._allow_fallback = allow_fallback
        self._worker = able_worker()
        # A second process, which knows the engine only from the saved file. TF-TRT would hide an engine that
        # fails by running TensorFlow's ops instead.
        self.runner = Worker(TF_TRT_ALLOW_ENGINE_NATIVE_SEGMENT_EXECUTION=str(int(allow_fallback)))

    def build(self, source: Path, path: Path, sizes: BatchSizes | None) -> Artifact:
        manifest = Manifest.read(source)
        sizes = batch_sizes_for(manifest, sizes)
        extremes = sorted({sizes.smallest, sizes.largest})
        with self._worker as worker:
            found = segment(worker, source)
            if not self._allow_fallback:
                require_one_engine(found, _ALLOW)
            built = worker.call(engines.build_engines, found.graph, manifest, extremes)
            fallbacks = found.problems() + self._failures(built, worker.log)
            worker.call(engines.save_static, found.graph, built, manifest, path)
        run = functools.partial(self._run, path)
        for size in extremes:
            run(manifest.zeros(size))
        static = [f"{e}, static, {len(built[e.name]):,} bytes" for e in found.engines if built[e.name]]
        details = {
            "Engines": "; ".join(static) or "none",
            "Batch size": str(sizes),
            "GPUs": "this model of GPU, with this version of TensorRT",
        }
        if fallbacks:
            details["Left to TensorFlow"] = "; ".join(fallbacks)
        unchecked = ["The precision of each layer inside the engine, which TF-TRT does not tell."]
        if self._allow_fallback:
            unchecked.append("Whether the engine or TensorFlow gave the outputs, as a fallback was allowed.")
        inside = {name for engine in found.engines if built[engine.name] for name in engine.ops}
        integer = [layer for layer, ops in manifest.integer_layers.items() if inside.issuperset(ops)]
        return Artifact(
            integer,
            run=run,
            runtime="the saved engine",
            time=functools.partial(self.runner.call, running.milliseconds, path),
            batch_sizes=sizes,
            details=details,
            not_checked=unchecked,
        )

    def time_in_float16(self, source: Path, path: Path, inputs: Sequence[np.ndarray]) -> float:
        """The milliseconds of a graph without quantizers, as TF-TRT's FP16 engines."""
        manifest = Manifest.read(source)
        with self._worker as worker:
            found = segment(worker, source, "FP16")
            built = worker.call(engines.build_engines, found.graph, manifest, [len(inputs[0])])
            self._failures(built, worker.log)
            worker.call(engines.save_static, found.graph, built, manifest, path)
        return self.runner.call(running.milliseconds, path, inputs)

    def _failures(self, built: dict[str, bytes], log: str) -> list[str]:
        empty = [name for name, engine in built.items() if not engine]
        if not empty:
            return []
        failure = f"TensorRT built no engine for {', '.join(empty)}: {_complaints(log)}"
        if not self._allow_fallback:
            raise QATError(f'{failure}. format="tensorrt" has its own converter. {_ALLOW}')
        return [failure]

    def _run(self, path: Path, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return self.runner.call(running.run_engine, path, inputs)
        except QATError as error:
            if "disallowed engine native segment" not in str(error):
                raise
            raise QATError(
                f"The saved engine does not run on a batch of {len(inputs[0])}, and would fall back to TensorFlow: "
                f"{_complaints(self.runner.log)}. {_ALLOW}"
            ) from error


def check(source: Path) -> Segmentation:
    Manifest.read(source)
    availability.refuse(availability.why_no_segmenter())
    with Worker(CUDA_VISIBLE_DEVICES="-1") as worker:
        return segment(worker, source)


def require_one_engine(found: Segmentation, advice: str = "") -> None:
    if problems := found.problems():
        raise QATError(
            f"TF-TRT does not take this model as one explicit INT8 engine: {'; '.join(problems)}. Quantize or "
            f'replace those layers, or use format="tensorrt". {advice}'.strip()
        )


def batch_sizes_for(manifest: Manifest, given: BatchSizes | None) -> BatchSizes:
    sizes = given or manifest.batch_sizes or _DEFAULT_BATCH_SIZES
    sizes.require_fit(manifest.inputs[0].shape[0])
    # TF-TRT always tunes a range for its upper end.
    return BatchSizes(sizes.smallest, sizes.largest, sizes.largest)


def _complaints(log: str) -> str:
    lines = [line.partition("] ")[2] or line for line in log.splitlines() if any(key in line for key in _COMPLAINTS)]
    return " | ".join(lines[-4:]) or "TF-TRT logged no reason"
