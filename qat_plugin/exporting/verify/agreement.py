"""Compare an exported file with the Keras model on the user's data."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qat_plugin.calibration.batches import Batch
from qat_plugin.errors import QATError, some
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.report import DAMAGE
from qat_plugin.exporting.signature import Input, Run, in_allowed_batches, resized
from qat_plugin.exporting.verify.classes import ClassMatches
from qat_plugin.exporting.verify.distance import ALWAYS_ACCEPTED, NEVER_CONFIRMED, Errors
from qat_plugin.exporting.verify.layer_check import FLOAT16, FLOAT32, check_layers
from qat_plugin.exporting.verify.reference import Reference
from qat_plugin.exporting.verify.rounded_outputs import Shipped
from qat_plugin.exporting.verify.scores import Scorer
from qat_plugin.exporting.verify.timing import median_milliseconds
from qat_plugin.exporting.verify.tolerance import Nudged
from qat_plugin.guard.damage import Damage
from qat_plugin.guard.diagnosis import Diagnosis
from qat_plugin.guard.examples import Examples, Inputs
from qat_plugin.guard.parts import OutputSlices
from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.inference import compiled, infer, true_float32
from qat_plugin.tracing.without_gpu import on_the_cpu, on_this_device

_LAYER_CHECK_EXAMPLES = 4
_NOISE_BATCHES = 4
_SAVED_EXAMPLES = 32


@dataclass(frozen=True)
class Agreement:
    samples: int
    # The L2 norm of the difference over that of the output, for the worst output.
    relative_error: float
    # These describe the first output, and are None unless it looks like class scores.
    top1_agreement: float | None
    accuracy: float | None
    model_accuracy: float | None
    layer_check: str | None
    latency_ms: float | None = None
    float_latency_ms: float | None = None
    float_size_bytes: int | None = None


@true_float32()
def measure(
    reference: Graph,
    shipped: Shipped | None,
    job: Job,
    artifact: Artifact,
    data: Iterable[Batch],
    save_reference: Path | None,
    model_scorer: Scorer,
    file_scorer: Scorer,
) -> Agreement:
    """Compare the file with `reference`, the trained model in float32, and raise if they disagree.

    `shipped` is given for an integer runtime, whose file rounds in more places than the model.
    """
    assert artifact.run is not None
    sizes = artifact.batch_sizes or job.batch_sizes
    exported = in_allowed_batches(artifact.run, sizes)
    model = runner(reference)
    batches = iter(data)
    first = list(itertools.islice(batches, _NOISE_BATCHES))
    check_shapes(job.inputs, first[0])
    require_repeatable(model, first[0])
    graph = shipped.graph if shipped else reference

    layer_check = None
    if artifact.run_qvalues is not None:
        count = job.inputs[0].shape[0] or reference.inputs[0].shape[0] or _LAYER_CHECK_EXAMPLES
        few = resized(first[0].inputs, count)
        slack = FLOAT16 if job.float16 else FLOAT32
        # On the CPU, as when the file was written: a GPU's last bit would round a few weights the other way.
        with on_the_cpu(reference):
            layer_check = check_layers(
                on_this_device(graph), few, *artifact.run_qvalues(few), slack, artifact.qvalue_errors
            )

    tolerance = _Tolerance(graph, job, artifact, first)
    errors = Errors()
    unexplained = Errors()
    matches = ClassMatches(reference)
    examples = Examples(reference)
    samples = 0
    for batch in itertools.chain(first, batches):
        expected = model(batch.inputs)
        actual = exported(batch.inputs)
        errors.add(expected, actual)
        # An integer file also rounds what the model does not: a last softmax, and the biases of shared layers.
        is_far = shipped and not Errors.between(expected, actual) <= ALWAYS_ACCEPTED
        unexplained.add(tolerance.shipped(batch.inputs) if is_far else expected, actual)
        matches.add(expected[0], actual[0], batch.labels)
        model_scorer.add(expected, batch.labels)
        file_scorer.add(actual, batch.labels)
        examples.add(batch.inputs)
        samples += len(batch.inputs[0])
    tolerance.require(unexplained.worst)
    expected = examples.tried(lambda: model(examples.large_sample()))
    inputs = examples.large_sample()
    outputs = exported(inputs)
    tolerance.require_in_each_part(inputs, expected, outputs)
    damage = judge(reference, shipped, artifact, inputs, outputs)
    if save_reference:
        inputs = [array[:_SAVED_EXAMPLES] for array in first[0].inputs]
        named_inputs = {spec.name: array.astype(spec.dtype) for spec, array in zip(job.inputs, inputs, strict=True)}
        named_outputs = dict(zip(job.output_names, model(inputs), strict=True))
        Reference(named_inputs, named_outputs, tolerance.limit).write(save_reference)
    # Top-1 agreement with a model that rounding has damaged would mislead.
    shares = matches.shares() | ({"top1_agreement": None} if damage else {})
    costs = _costs(artifact, resized(first[0].inputs, sizes.usual if sizes else 1))
    return Agreement(samples, errors.worst, **shares, layer_check=layer_check, **costs)


def judge(
    reference: Graph, shipped: Shipped | None, artifact: Artifact, inputs: Inputs, outputs: list[np.ndarray] | None
) -> Damage | None:
    """Compare the file's `outputs`, or else the model's, with the float function, and note the result in `artifact`."""
    diagnosis = Diagnosis(reference, inputs)
    errors = zip(diagnosis.parts.parts, diagnosis.parts.errors(outputs or diagnosis.outputs), strict=True)
    if each := [f"{part.output_name} {error:.2%}" for part, error in errors if not part.words]:
        count = len(inputs[0])
        noun = "examples" if count > 1 else "example"
        artifact.details["Error from rounding"] = f"{some(each)}, on {count:,} {noun}"
    damage = diagnosis.damage()
    if damage is None and shipped and shipped.added_quantizers:
        damage = Diagnosis(shipped.graph, inputs, shipped.added_quantizers).damage()
    if damage:
        artifact.details[DAMAGE] = str(damage)
    return damage


class _Tolerance:
    """How far the file may be from the model. Measured lazily, as a close file needs no measurement."""

    def __init__(self, graph: Graph, job: Job, artifact: Artifact, batches: list[Batch]) -> None:
        self._graph = graph
        self._artifact = artifact
        self._batches = batches
        self._nudged = Nudged(self._graph, job.float16, artifact.qvalue_errors, artifact.rounds_inputs)
        # The function that the file is meant to compute.
        self.shipped = runner(self._graph)

    @functools.cached_property
    def limit(self) -> float:
        drifts = Errors(), Errors()
        for batch in self._batches:
            plain, *nudged = self._nudged.runs(batch.inputs)
            for drift, outputs in zip(drifts, nudged, strict=True):
                drift.add(plain, outputs)
        return ALWAYS_ACCEPTED + 2 * max(drift.worst for drift in drifts)

    def require(self, error: float) -> None:
        if not (error <= ALWAYS_ACCEPTED or error <= self.limit):
            raise _disagreement(f"its outputs are {error:.1%} off", self.limit)
        if error > NEVER_CONFIRMED:
            self._artifact.not_checked.append(
                f"Whether the file's outputs are the model's. They are {error:.0%} off, but the model itself moves as "
                "far when a few of its values round the other way. Score the file on your own task."
            )

    def require_in_each_part(self, inputs: Inputs, expected: list[np.ndarray], actual: list[np.ndarray]) -> None:
        if not (OutputSlices(self._graph, expected).errors(actual) > NEVER_CONFIRMED).any():
            return
        plain, *nudged = self._nudged.runs(inputs)
        parts = OutputSlices(self._graph, plain)
        # A part has few values, so its error is noisier and gets a wider limit.
        limits = NEVER_CONFIRMED + 3 * np.max([parts.errors(outputs) for outputs in nudged], axis=0)
        for part, error, limit in zip(parts.parts, parts.errors(actual), limits, strict=True):
            if error > limit:
                raise _disagreement(part.described(error), limit)


def _disagreement(symptom: str, limit: float) -> QATError:
    return QATError(
        f"The export disagrees with the model: {symptom}, where rounding explains {limit:.1%}. A random or custom op "
        "may not convert, or float16 may overflow."
    )


def _costs(artifact: Artifact, inputs: list[np.ndarray]) -> dict[str, Any]:
    if artifact.float_file is None or artifact.run is None:
        return {"latency_ms": artifact.time(inputs)} if artifact.time else {}
    try:
        plain = artifact.float_file()
        ours, theirs = median_milliseconds([artifact.run, plain.run], inputs)
    except Exception as error:  # Converters raise all kinds, and the export itself is sound.
        artifact.not_checked.append(f"The float model's size and latency, as it did not convert: {str(error)[:200]}")
        return {"latency_ms": median_milliseconds([artifact.run], inputs)[0]}
    return {"latency_ms": ours, "float_latency_ms": theirs, "float_size_bytes": plain.size_bytes}


def require_repeatable(model: Run, batch: Batch) -> None:
    if not Errors.between(model(batch.inputs), model(batch.inputs)) <= ALWAYS_ACCEPTED:
        raise QATError(
            "The model gives NaN, or gives other outputs on each run, so no export can be compared with it. "
            "Take out the random op, or leave out validation_data."
        )


def check_shapes(inputs: Sequence[Input], batch: Batch) -> None:
    for spec, array in zip(inputs, batch.inputs, strict=True):
        if any(size not in (None, given) for size, given in zip(spec.shape[1:], array.shape[1:], strict=True)):
            raise QATError(f"validation_data has the shape {array.shape[1:]}, but input_shape is {spec.shape[1:]}.")
        free = (given for size, given in zip(spec.shape[1:], array.shape[1:], strict=True) if size is None)
        if any(not least <= given <= most for given, (least, _, most) in zip(free, spec.ranges, strict=False)):
            raise QATError(f"validation_data has the shape {array.shape[1:]}, beyond input_shape's {spec.ranges}.")


def runner(graph: Graph) -> Run:
    return compiled(graph, lambda inputs: graph.run(inputs, infer))
