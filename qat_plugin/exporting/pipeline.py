"""`export`: freeze, write, verify, and only then put the result in place."""

import contextlib
import importlib
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import keras

from qat_plugin.compiling.freezing import frozen_graph
from qat_plugin.errors import QATError, QATWarning, require
from qat_plugin.exporting.agreement import judge, measure
from qat_plugin.exporting.importing import job_for, streaming
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.report import DAMAGE, ExportReport
from qat_plugin.exporting.rounded_outputs import Shipped, with_rounded_outputs
from qat_plugin.exporting.staging import check_destination, data_file, size_of, staged
from qat_plugin.exporting.streaming import with_states
from qat_plugin.exporting.worker import ending_workers
from qat_plugin.frontend.graph import Graph
from qat_plugin.frontend.importing import Imported
from qat_plugin.frontend.inference import in_precision
from qat_plugin.frontend.replicas import outside_any_strategy
from qat_plugin.frontend.spelling import spell_out
from qat_plugin.frontend.spellings import is_attention
from qat_plugin.frontend.without_gpu import as_without_gpu, on_this_device, without_cudnn
from qat_plugin.guard.damage import warn_of
from qat_plugin.guard.examples import Examples
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import (
    has_blocks,
    layers_of,
    require_quantized,
    target_of,
    target_of_files,
    trace_quantized,
)
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.refusals import message_of, refusals
from qat_plugin.planning.support import Target
from qat_plugin.planning.targets import TARGETS
from qat_plugin.training.data import Batch, Batches

MAX_VALIDATION_SAMPLES = 10_000
_ONNX_PACKAGES = ("tf2onnx", "onnxruntime")
_ROUNDED_ENDS = (
    "int8_io rounds the steps before the first kernel or after the last, which calibration found to harm the outputs. "
    "Leave out int8_io, or take those steps out of the model."
)


@dataclass(frozen=True)
class _Format:
    module: str
    is_folder: bool = False
    extra: str = ""
    packages: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    # The targets whose grids and placement the format can hold.
    targets: tuple[str, ...] = ("tensorrt",)
    # Whether the module has a `check_builder`, which raises where this machine cannot build the format.
    has_builder: bool = False
    # Whether it is the model's own arithmetic in TensorFlow, whatever the target's runtime can do.
    simulates: bool = False
    # Whether it has FP8, FP4 and blocks, and whether its writer wants attention in its steps.
    has_all_formats: bool = True
    spells_attention: bool = False

    def writer(self) -> ModuleType:
        return importlib.import_module(f"qat_plugin.exporting.{self.module}")


FORMATS = {
    "saved_model": _Format("saved_model", is_folder=True, targets=tuple(TARGETS), simulates=True),
    "onnx": _Format(
        "onnx.file",
        extra="onnx",
        packages=_ONNX_PACKAGES,
        options=("float16", "int8_weights", "save_reference", "allow_fallback"),
        targets=("onnxruntime", "tensorrt"),
        spells_attention=True,
    ),
    "litert": _Format(
        "litert.file",
        extra="litert",
        packages=("ai_edge_litert",),
        options=("int8_io", "int8_weights", "allow_fallback"),
        targets=("litert",),
    ),
    "tensorrt": _Format(
        "tensorrt.engine",
        extra="tensorrt-rtx",
        packages=_ONNX_PACKAGES,
        options=("float16", "allow_fallback"),
        has_builder=True,
        spells_attention=True,
    ),
    "tftrt_graph": _Format("tftrt.graph_format", is_folder=True, has_all_formats=False),
    "tftrt": _Format(
        "tftrt.engine_format", is_folder=True, options=("allow_fallback",), has_builder=True, has_all_formats=False
    ),
}


@outside_any_strategy
def export(
    qmodel: keras.Model,
    path: str | os.PathLike[str],
    *,
    format: str,
    validation_data: Any = None,
    batch_size: int | tuple[int, int, int] | None = None,
    input_shape: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    float16: bool = False,
    allow_fallback: bool = False,
    int8_io: bool = False,
    int8_weights: bool = False,
    save_reference: str | os.PathLike[str] | None = None,
) -> ExportReport:
    """Write `qmodel` to `path` and report on the result. A failed check raises and leaves `path` as it was.

    With `validation_data`, the file is run and compared with `qmodel`, and a `QATWarning` tells if rounding has taken
    an output far from the float model's. `batch_size` is a fixed size or `(min, opt, max)`. `input_shape`, without the
    batch axis, fixes free axes, or gives an engine's `(min, opt, max)` for them. `float16` stores and computes the
    parts that are not integer in float16; inputs and outputs stay float32. `allow_fallback` accepts an engine that does
    some quantized layers in float or leaves them to TensorFlow, and a `litert` file with float ops between its kernels.
    `int8_io` gives a `litert` file int8 inputs and outputs. `int8_weights` stores 4-bit codes unpacked, which LiteRT
    runs faster.
    `save_reference` names an `.npz` file for some of `validation_data` and the model's outputs on it, with which
    `qat-plugin build` checks an engine on a machine without TensorFlow.
    """
    options = {"float16": float16, "allow_fallback": allow_fallback, "int8_io": int8_io, "int8_weights": int8_weights}
    request = {**options, "validation_data": validation_data, "save_reference": save_reference}
    destination = check_request(path, format, request)
    check_target(qmodel, format, request)
    graph, target = trace_quantized(qmodel, "export"), _target_in(format, qmodel)
    is_for_the_target = not FORMATS[format].simulates
    if is_for_the_target and (refused := refusals(Imported(graph).program, target, allow_fallback=allow_fallback)):
        raise QATError(message_of(refused))
    with as_without_gpu(graph):
        frozen = streaming(without_cudnn(frozen_graph(qmodel, graph)))
        frozen = spell_out(frozen, is_attention) if FORMATS[format].spells_attention else frozen
        shipped = (
            with_rounded_outputs(frozen, target, int8_io) if is_for_the_target and target.quantizes_results else None
        )
        job = job_for(shipped.graph if shipped else frozen, batch_size, input_shape, target=target, **options)
    reference = data = None
    if validation_data is not None:
        reference = streaming(without_cudnn(in_precision(graph, "float32")))
        data = with_states(Batches(validation_data, graph, "validation_data", MAX_VALIDATION_SAMPLES), reference)
    beside = staged(Path(save_reference).expanduser()) if save_reference else contextlib.nullcontext()
    with beside as reference_draft, staged(destination) as draft, ending_workers():
        with as_without_gpu(graph):
            artifact = FORMATS[format].writer().write(job, draft)
        beside_bytes = size_of(data_file(draft))
        figures = _verify(reference, shipped, job, artifact, data, reference_draft)
    if graph.preprocess:
        names = ", ".join(spec.name for spec in job.inputs)
        artifact.details["Preprocessor"] = f"not in the file, which takes what that gives: {names}"
    if artifact.fallbacks:
        warnings.warn(f"These layers run in float: {artifact.fallbacks}.", QATWarning, stacklevel=3)
    if int8_io and DAMAGE not in artifact.details and any(each.idle for each in layers_of(qmodel, Quantizer)):
        warnings.warn(_ROUNDED_ENDS, QATWarning, stacklevel=3)
    warn_of(artifact.details.get(DAMAGE), stacklevel=4)
    return ExportReport(
        path=destination,
        format=format,
        size_bytes=size_of(destination) + beside_bytes,
        integer_layers=list(dict.fromkeys(artifact.integer_layers)),
        float_layers=artifact.float_layers(job),
        details=artifact.details,
        not_checked=artifact.not_checked,
        **figures,
    )


def check_request(path: str | os.PathLike[str], name: str, options: dict[str, Any]) -> Path:
    """The destination, if the format can be written there, on this machine and with these options."""
    if name not in FORMATS:
        raise QATError(f"Unknown format {name!r}. Choose from {', '.join(FORMATS)}.")
    for option, value in options.items():
        takers = [other for other, known in FORMATS.items() if option in known.options]
        if takers and name not in takers and value:
            raise QATError(f"{option} applies to the formats {', '.join(takers)}, not to {name}. Leave it out.")
    if keras.backend.backend() != "tensorflow":
        raise QATError("export runs on TensorFlow. Save the model, and load it with KERAS_BACKEND=tensorflow.")
    for package in FORMATS[name].packages:
        require(package, extra=FORMATS[name].extra, purpose=f'format="{name}"')
    destination = Path(path).expanduser()
    check_destination(destination, FORMATS[name].is_folder)
    if options.get("save_reference"):
        _check_reference(Path(options["save_reference"]).expanduser(), destination, options.get("validation_data"))
    if FORMATS[name].has_builder:
        FORMATS[name].writer().check_builder()
    return destination


def _check_reference(path: Path, destination: Path, validation_data: Any) -> None:
    if validation_data is None:
        raise QATError("save_reference stores the model's outputs on validation_data. Pass that too.")
    if path.suffix != ".npz" or path.resolve() == destination.resolve():
        raise QATError(f"save_reference is a second file, whose name ends in .npz, but got {path}.")
    check_destination(path, is_folder=False)


def _target_in(name: str, qmodel: keras.Model) -> Target:
    """Quantized weights alone go into the default target's formats, and into the one format of their own target."""
    own = target_of(qmodel)
    return own if FORMATS[name].targets == (own.name,) else target_of_files(qmodel)


def check_target(qmodel: keras.Model, name: str, options: dict[str, Any]) -> None:
    require_quantized(qmodel, "export")
    target, fitting = _target_in(name, qmodel), FORMATS[name].targets
    has_floats = any(wrapper.grid.is_float for wrapper in layers_of(qmodel, KernelWrapper))
    if (has_floats or has_blocks(qmodel)) and not FORMATS[name].has_all_formats:
        raise QATError('TF-TRT has no FP8, no FP4 and no weights in blocks. Export format="tensorrt".')
    if has_floats and target.name not in fitting:
        raise QATError(f'format="{name}" has no FP8 or FP4. Quantize strip(qmodel) with a scheme such as "w8a8".')
    if target.name not in fitting and not (layers_of(qmodel, Quantizer) or has_blocks(qmodel)):
        raise QATError(
            f'This model quantizes only weights, and for {target_of(qmodel).name}. For format="{name}", quantize '
            f'strip(qmodel) with target="{fitting[0]}" and, if it has convolutions, a scheme such as "w8a8".'
        )
    if target.name not in fitting:
        raise QATError(
            f'This model was quantized for {target.name}, whose grids format="{name}" cannot hold. To move it and keep '
            f'its trained weights, call quantize(qmodel, target="{fitting[0]}", calibration_data=...).'
        )
    if options.get("float16") and target.quantizes_results:
        raise QATError(f"The integer kernels of {target.name} take float32 scales. Leave out float16.")
    if options.get("save_reference") and target.quantizes_results:
        raise QATError(f"save_reference is for building an engine, but this model is for {target.name}. Leave it out.")


def _verify(
    reference: Graph | None,
    shipped: Shipped | None,
    job: Job,
    artifact: Artifact,
    data: Iterable[Batch] | None,
    save_reference: Path | None,
) -> dict[str, Any]:
    if data is None:
        artifact.not_checked.append("Outputs were not compared with the model's. Pass validation_data for that.")
    if reference is None or data is None:
        return {}
    shipped = shipped and shipped._replace(graph=on_this_device(shipped.graph))
    if artifact.run is None:
        examples = Examples.of_the_start(reference, (batch.inputs for batch in data))
        examples.tried(lambda: judge(reference, shipped, artifact, examples.for_a_close_look(), None))
        return {}
    figures = dict(vars(measure(reference, shipped, job, artifact, data, save_reference)))
    artifact.details["Compared through"] = artifact.runtime
    if layer_check := figures.pop("layer_check"):
        artifact.details["Layer by layer"] = layer_check
    return figures
