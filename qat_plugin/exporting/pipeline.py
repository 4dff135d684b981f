"""`export`: freeze, write, verify, and only then put the result in place."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from qat_plugin.calibration.batches import Batch, Batches
from qat_plugin.decompose.formulas import is_attention
from qat_plugin.decompose.splitting import split
from qat_plugin.decompose.table import Stage
from qat_plugin.errors import QATError, warn
from qat_plugin.exporting.formats import FORMATS
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.memory import release_freed_memory
from qat_plugin.exporting.metadata.arguments import metadata_for
from qat_plugin.exporting.report import DAMAGE, ON_THE_CPU, ExportReport
from qat_plugin.exporting.request import check_request, check_target, format_for, target_in, wanted_options
from qat_plugin.exporting.staging import data_file, size_of, staged
from qat_plugin.exporting.streaming import with_states
from qat_plugin.exporting.verify.agreement import judge, measure
from qat_plugin.exporting.verify.rounded_outputs import Shipped, with_rounded_outputs
from qat_plugin.exporting.verify.scores import Scorer
from qat_plugin.exporting.worker import ending_workers
from qat_plugin.guard.damage import DamageError, warn_of
from qat_plugin.guard.diagnosis import Diagnosis
from qat_plugin.guard.examples import Examples
from qat_plugin.guard.simulation import kernel_nodes
from qat_plugin.guard.verdict import Verdict, kept_examples, present_verdict
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import layers_of, mends_of
from qat_plugin.layers.mends import tally
from qat_plugin.planning.refusals import message_of, refusals
from qat_plugin.planning.support import Target
from qat_plugin.process_settings import logging_left_unconfigured
from qat_plugin.quantizing.freezing import frozen_graph
from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.importing import Imported
from qat_plugin.tracing.inference import in_precision
from qat_plugin.tracing.replicas import outside_any_strategy
from qat_plugin.tracing.without_gpu import in_cpu_form, on_the_cpu, on_this_device

MAX_VALIDATION_SAMPLES = 10_000
_MOST_WEIGHTS_IN_A_FLOAT_FILE = 250_000_000
# Their writers take a kernel's integer values, and never trace a frozen layer's own call.
_COMPACT_FORMATS = "onnx", "onnx_genai", "litert", "tensorrt"
_ROUNDED_ENDS = (
    "int8_io rounds the ops before the first kernel or after the last, which calibration found to harm the outputs. "
    "Leave out int8_io, or take those ops out of the model."
)
_OUTDATED = (
    "Whether the damage that calibration found is gone, as the weights have changed since. Pass validation_data."
)


@outside_any_strategy
@logging_left_unconfigured()
def export(
    qmodel: keras.Model,
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    device: str | None = None,
    validation_data: Any = None,
    batch_size: int | tuple[int, int, int] | None = None,
    input_shape: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    float16: bool = False,
    allow_fallback: bool = False,
    allow_damage: bool = False,
    int8_io: bool | None = None,
    int8_weights: bool = False,
    assume_vnni: bool = False,
    save_reference: str | os.PathLike[str] | None = None,
    class_names: Sequence[str] | None = None,
    preprocessing: str | Callable[[Any], Any] | None = None,
) -> ExportReport:
    """Write `qmodel` to `path` and report on the result. A failed check raises and leaves `path` as it was.

    With `validation_data`, the file is run and compared with `qmodel`. A model is refused if rounding takes an output
    far from the float model's, on that data or else on calibration's. `allow_damage` makes that a `QATWarning`.

    `batch_size` is a fixed size or `(min, opt, max)`. `input_shape`, without the
    batch axis, fixes free axes, or gives an engine's `(min, opt, max)` for them. `float16` stores and computes the
    parts that are not integer in float16; inputs and outputs stay float32. `allow_fallback` accepts an engine that does
    some quantized layers in float or leaves them to TensorFlow, and a `litert` file with float ops between its kernels.
    `int8_io` gives a `litert` file int8 inputs and outputs. `int8_weights` stores 4-bit integers unpacked, which
    LiteRT runs faster. `assume_vnni` gives ONNX Runtime or OpenVINO faster 8-bit kernels, which are right only on ARM
    and on x86 with VNNI.
    `save_reference` names an `.npz` file for some of `validation_data` and the model's outputs on it, with which
    `qat-plugin build` checks an engine on a machine without TensorFlow.

    `device` is `"micro"`, an Ethos-U such as `"ethos-u55-128"`, `"npu"` for any other NPU, or `"openvino"`. It sets the
    format and the options that are left out, and that device's own tool judges the file.

    `class_names` and `preprocessing` are as for `data.load_images`. The file states them in its metadata, for the
    application to read. It still takes what the model takes.
    """
    options: dict[str, Any] = {"float16": float16, "allow_fallback": allow_fallback, "assume_vnni": assume_vnni}
    options |= {"int8_io": int8_io, "int8_weights": int8_weights}
    request = {**options, "validation_data": validation_data, "save_reference": save_reference, "device": device}
    request |= {"class_names": class_names, "preprocessing": preprocessing}
    format = format_for(qmodel, format, device)
    destination = check_request(path, format, request)
    check_target(qmodel, format, request)
    # They import TensorFlow, which training on JAX or PyTorch does without.
    from qat_plugin.exporting.generating import generating_job
    from qat_plugin.exporting.importing import job_for, streaming

    options = wanted_options(format, device, {**options, "batch_size": batch_size})
    options["will_be_run"] = validation_data is not None
    graph = trace_quantized(qmodel, "export")
    metadata = metadata_for(graph, class_names, preprocessing)
    target = target_in(format, qmodel, request)
    is_for_the_target = not FORMATS[format].simulates
    if is_for_the_target and (refused := refusals(Imported(graph).program, target, allow_fallback=allow_fallback)):
        raise QATError(message_of(refused))
    verdict = present_verdict(graph) if validation_data is None else Verdict()
    if validation_data is None and int8_io and not verdict.damage:
        verdict = verdict._replace(damage=_damage_at_the_ends(graph, target))
    _refuse(verdict.damage, allow_damage)
    release_freed_memory()
    with on_the_cpu(graph):
        frozen = streaming(in_cpu_form(frozen_graph(qmodel, graph, compact=format in _COMPACT_FORMATS)))
        if FORMATS[format].decomposes_attention:
            frozen = split(frozen, Stage.PRIMITIVES, is_attention)
        shipped = None
        if is_for_the_target and target.quantizes_results:
            shipped = with_rounded_outputs(frozen, target, bool(int8_io), bool(options.get("prefers_int8_io")))
        written = shipped.graph if shipped else frozen
        options |= {"target": target, "metadata": metadata, "input_shape": input_shape}
        job = generating_job(qmodel, written, format, **options) or job_for(written, **options)
    release_freed_memory()
    reference = data = None
    if validation_data is not None or job.decoder:
        reference = streaming(in_cpu_form(in_precision(graph, "float32")))
    if reference and validation_data is not None:
        data = with_states(Batches(validation_data, graph, "validation_data", MAX_VALIDATION_SAMPLES), reference)
    beside = staged(Path(save_reference).expanduser()) if save_reference else contextlib.nullcontext()
    with beside as reference_draft, staged(destination) as draft, ending_workers():
        with on_the_cpu(graph):
            artifact = FORMATS[format].writer(job.device).write(job, draft)
        beside_bytes = size_of(data_file(draft))
        figures = _verify(reference, shipped, job, artifact, data, reference_draft, lambda: Scorer(graph, qmodel))
        _refuse(artifact.details.get(DAMAGE, ""), allow_damage)
    if verdict.damage:
        artifact.details[DAMAGE] = verdict.damage
    if verdict.is_outdated:
        artifact.not_checked.append(_OUTDATED)
    if mends := mends_of(qmodel):
        artifact.details["Mended with"] = tally(mends.values())
    artifact.details |= _metadata_details(job, format)
    if graph.preprocess and not job.decoder:
        names = ", ".join(spec.name for spec in job.inputs)
        artifact.details["Preprocessor"] = f"not in the file, which takes what that gives: {names}"
    if artifact.fallbacks:
        warn(f"These layers run in float: {artifact.fallbacks}.")
    if ON_THE_CPU in artifact.details:
        warn(artifact.details[ON_THE_CPU])
    if int8_io and DAMAGE not in artifact.details and any(each.idle for each in layers_of(qmodel, Quantizer)):
        warn(_ROUNDED_ENDS)
    warn_of(artifact.details.get(DAMAGE))
    return ExportReport(
        path=destination,
        format=format,
        size_bytes=size_of(destination) + beside_bytes,
        integer_layers=list(dict.fromkeys(artifact.integer_layers)),
        float_layers=artifact.float_layers(job),
        details=artifact.details,
        not_checked=artifact.not_checked,
        arena_bytes=artifact.arena_bytes,
        flash_bytes=artifact.flash_bytes,
        **figures,
    )


def _metadata_details(job: Job, format: str) -> dict[str, str]:
    """It also warns of what a `.tflite` file cannot state."""
    if not job.metadata or format != "litert" or (job.device and job.device.is_embedded):
        return job.metadata.details()
    # It imports LiteRT.
    from qat_plugin.exporting.metadata import mediapipe, tflite

    tflite.warn_of_gaps(job.metadata)
    return job.metadata.details() | mediapipe.verdict(job)


def _weight_count(graph: Graph) -> int:
    return sum(math.prod(node.op.kernel.shape) for node in kernel_nodes(graph))


def _refuse(damage: str, is_allowed: bool) -> None:
    if damage and not is_allowed:
        raise DamageError(f"{damage} To export it as it is, pass allow_damage=True, or --allow-damage to a command.")


def _damage_at_the_ends(graph: Graph, target: Target) -> str:
    """On calibration's examples, that of the rounding which int8 inputs and outputs add."""
    examples = kept_examples(graph)
    if examples is None:
        return ""
    shipped, added = with_rounded_outputs(in_precision(graph, "float32"), target, int8_io=True)
    if not added:
        return ""
    return str(examples.tried(lambda: Diagnosis(shipped, examples.large_sample(), added).damage()) or "")


def _verify(
    reference: Graph | None,
    shipped: Shipped | None,
    job: Job,
    artifact: Artifact,
    data: Iterable[Batch] | None,
    save_reference: Path | None,
    new_scorer: Callable[[], Scorer],
) -> dict[str, Any]:
    if reference and job.decoder:
        return _verify_decoder(reference, shipped, job, artifact, data)
    if data is None:
        artifact.not_checked.append("Outputs were not compared with the model's. Pass validation_data for that.")
    if reference is None or data is None:
        return {}
    if shipped:
        shipped = shipped._replace(graph=on_this_device(shipped.graph))
    if artifact.run is None:
        examples = Examples.of_the_start(reference, (batch.inputs for batch in data))
        examples.tried(lambda: judge(reference, shipped, artifact, examples.large_sample(), None))
        return {}
    if artifact.float_file and _weight_count(reference) > _MOST_WEIGHTS_IN_A_FLOAT_FILE:
        artifact.float_file = None
        artifact.not_checked.append("The latency beside the float model's, whose file would take too much memory.")
    of_model, of_file = new_scorer(), new_scorer()
    figures = dict(vars(measure(reference, shipped, job, artifact, data, save_reference, of_model, of_file)))
    figures |= {"scores": of_file.scores(), "model_scores": of_model.scores()}
    artifact.details["Compared through"] = artifact.runtime
    if layer_check := figures.pop("layer_check"):
        artifact.details["Layer by layer"] = layer_check
    return figures


def _verify_decoder(
    reference: Graph, shipped: Shipped | None, job: Job, artifact: Artifact, data: Iterable[Batch] | None
) -> dict[str, Any]:
    """It needs no data. Without any, the prompts are random."""
    # It imports TensorFlow.
    from qat_plugin.exporting.verify.generation import check_generation

    if shipped:
        shipped = shipped._replace(graph=on_this_device(shipped.graph))
    prompts = None
    if data is not None:
        prompts = Examples.of_the_start(reference, (batch.inputs for batch in data)).large_sample()
        judge(reference, shipped, artifact, prompts, None)
    return check_generation(shipped.graph if shipped else reference, job, artifact, prompts)
