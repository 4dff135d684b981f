"""Build a tftrt_graph into one static INT8 TF-TRT engine, or check without a GPU that it would be one."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import keras
import numpy as np

from qat_plugin.cli.data_files import read_arrays
from qat_plugin.errors import QATError
from qat_plugin.exporting.pipeline import MAX_VALIDATION_SAMPLES
from qat_plugin.exporting.report import ExportReport
from qat_plugin.exporting.signature import BatchSizes
from qat_plugin.exporting.staging import check_destination, size_of, staged
from qat_plugin.exporting.tftrt.manifest import Manifest
from qat_plugin.graph.ir import Graph
from qat_plugin.training.data import Batches

EXAMPLES = """
qat-plugin build graph --check
qat-plugin build graph engine --batch-size 1 8 8 --validation-data val.npz
"""
_RANDOM_SAMPLES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("graph", type=Path, help="a SavedModel from export --format tftrt_graph")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("output", type=Path, nargs="?", help="the folder to write")
    action.add_argument("--check", action="store_true", help="only run the segmenter, which needs no GPU")
    parser.add_argument(
        "--batch-size",
        type=int,
        nargs="+",
        metavar="N",
        help="one size, or MIN OPT MAX (default: the graph's, or else 1 to 32)",
    )
    parser.add_argument(
        "--validation-data",
        type=Path,
        metavar="NPZ",
        help="preprocessed inputs x, on which the engine runs beside the graph",
    )
    parser.add_argument("--allow-fallback", action="store_true", help="accept ops outside the engine")


def run(options: argparse.Namespace) -> None:
    # Not at the top, as the other commands also run on back ends without TensorFlow.
    from qat_plugin.exporting.tftrt import building, running

    source, given = options.graph.expanduser(), options.batch_size
    manifest = Manifest.read(source)
    sizes = building.batch_sizes_for(manifest, given and BatchSizes.parse(given[0] if len(given) == 1 else given))
    if options.check:
        found = building.check(source)
        print(found)
        if not options.allow_fallback:
            building.require_one_engine(found)
        return
    path = options.output.expanduser()
    if path.resolve() == source.resolve():
        raise QATError(f"The engine would replace its own graph, {source}. Choose another folder.")
    check_destination(path, is_folder=True)
    batches = _batches(manifest, options.validation_data)
    builder = building.Builder(options.allow_fallback)
    with builder.runner as worker, staged(path) as draft:
        artifact = builder.build(source, draft, sizes)
        assert artifact.run is not None
        error, samples = running.compare(worker, source, artifact.run, batches, sizes)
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
