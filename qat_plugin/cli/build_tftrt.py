"""`build` for a tftrt_graph: one static INT8 engine, or a check without a GPU that it would be one."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import keras
import numpy as np

from qat_plugin.calibration.batches import Batches
from qat_plugin.cli.data_files import read_arrays
from qat_plugin.cli.paths import require_no_input
from qat_plugin.exporting.pipeline import MAX_VALIDATION_SAMPLES
from qat_plugin.exporting.report import ExportReport
from qat_plugin.exporting.signature import BatchSizes
from qat_plugin.exporting.staging import check_destination, size_of, staged
from qat_plugin.exporting.tftrt import building, running
from qat_plugin.exporting.tftrt.manifest import Manifest
from qat_plugin.exporting.verify.distance import NEVER_CONFIRMED
from qat_plugin.tracing.graph import Graph

_RANDOM_SAMPLES = 8


def run(source: Path, given: BatchSizes | None, options: argparse.Namespace) -> None:
    manifest = Manifest.read(source)
    sizes = building.batch_sizes_for(manifest, given)
    if options.check:
        found = building.check(source)
        print(found)
        if not options.allow_fallback:
            building.require_one_engine(found)
        return
    path = options.output.expanduser()
    require_no_input(path, source, options.validation_data)
    check_destination(path, is_folder=True)
    batches = _batches(manifest, options.validation_data)
    builder = building.Builder(options.allow_fallback)
    with builder.runner as worker, staged(path) as draft:
        artifact = builder.build(source, draft, sizes)
        assert artifact.run is not None
        error, samples = running.compare(worker, source, artifact.run, batches, sizes)
    if error > NEVER_CONFIRMED:
        artifact.not_checked.append("The outputs: they are far off, but the graph is as sensitive. Score the engine.")
    if options.validation_data is None:
        artifact.not_checked.append("Outputs were compared on random inputs only. Pass --validation-data.")
    report = ExportReport(
        path=path,
        format="tftrt",
        size_bytes=size_of(path),
        integer_layers=artifact.integer_layers,
        float_layers=manifest.floats_beside(artifact.integer_layers),
        details={**artifact.details, "Compared through": f"{artifact.runtime}, beside its graph on the CPU"},
        not_checked=artifact.not_checked,
        samples=samples,
        relative_error=error,
    )
    print(report)


def _batches(manifest: Manifest, file: Path | None) -> Iterable[list[np.ndarray]]:
    if file is None:
        random = np.random.default_rng(0)
        # Whole numbers come out as 0 or 1, which any embedding has.
        return [[random.uniform(0, 2, x.shape).astype(x.dtype) for x in manifest.zeros(_RANDOM_SAMPLES)]]
    inputs = [keras.Input(spec.shape[1:], dtype=spec.dtype, name=spec.name) for spec in manifest.inputs]
    graph = Graph("inputs", inputs, inputs, None, [])
    data = Batches(read_arrays(file), graph, "--validation-data", MAX_VALIDATION_SAMPLES)
    # Read before the build, which takes minutes.
    return [batch.inputs for batch in data]
