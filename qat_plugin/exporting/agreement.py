"""Compare an exported file with the Keras model on the user's data."""

import itertools
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from keras import tree

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.layer_check import FLOAT16, FLOAT32, check_layers
from qat_plugin.exporting.reference import Reference
from qat_plugin.exporting.signature import Run, in_allowed_batches, resized
from qat_plugin.exporting.timing import median_milliseconds
from qat_plugin.graph.inference import compiled, infer, true_float32
from qat_plugin.graph.ir import Graph, Node
from qat_plugin.graph.without_gpu import as_without_gpu
from qat_plugin.layers.activation import Quantizer
from qat_plugin.numerics.error import relative, squares
from qat_plugin.training.data import Batch, Batches

_LAYER_CHECK_EXAMPLES = 4
_NOISE_BATCHES = 4
_SAVED_EXAMPLES = 32
ALWAYS_ACCEPTED = 0.03


@dataclass(frozen=True)
class Agreement:
    samples: int
    # The root of the squared difference over the squared output, for the worst output.
    relative_error: float
    # These describe the first output, and are None unless it looks like class scores.
    top1_agreement: float | None
    accuracy: float | None
    model_accuracy: float | None
    layer_check: str | None
    latency_ms: float | None = None
    float_latency_ms: float | None = None
    float_size_bytes: int | None = None


class Errors:
    def __init__(self) -> None:
        self._sums: dict[int, Any] = defaultdict(float)

    def add(self, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> None:
        for index, (ours, theirs) in enumerate(zip(expected, actual, strict=True)):
            if ours.shape != theirs.shape:
                raise QATError(f"The export's output {index} has the shape {theirs.shape}, not {ours.shape}.")
            self._sums[index] += squares(ours, theirs)

    @property
    def worst(self) -> float:
        return float(np.max([relative(sums) for sums in self._sums.values()], initial=0))


@true_float32()
def measure(
    reference: Graph, job: Job, artifact: Artifact, data: Batches, save_reference: Path | None = None
) -> Agreement:
    """`reference` is the trained model in float32. Raises if the file is not that model."""
    assert artifact.run is not None
    sizes = artifact.batch_sizes or job.batch_sizes
    exported = in_allowed_batches(artifact.run, sizes)
    model = _runner(reference)
    batches = iter(data)
    first = list(itertools.islice(batches, _NOISE_BATCHES))
    _check_shapes(job, first[0])
    if not _distance(model, model, first[:1]) <= ALWAYS_ACCEPTED:
        raise QATError(
            "The model gives NaN, or gives other outputs on each run, so no export can be compared with it. "
            "Take out the random op, or export without validation_data."
        )

    layer_check = None
    if artifact.run_codes is not None:
        count = job.inputs[0].shape[0] or reference.inputs[0].shape[0] or _LAYER_CHECK_EXAMPLES
        few = resized(first[0].inputs, count)
        slack, graph = FLOAT16 if job.float16 else FLOAT32, artifact.graph or reference
        # Where the file's codes were chosen: a GPU's last bit would round a few weights the other way.
        with as_without_gpu(reference):
            layer_check = check_layers(graph, few, *artifact.run_codes(few), slack, artifact.code_errors)

    errors, samples = Errors(), 0
    matches: dict[str, list[np.ndarray]] = {"top1_agreement": [], "accuracy": [], "model_accuracy": []}
    for batch in itertools.chain(first, batches):
        expected, actual = model(batch.inputs), exported(batch.inputs)
        errors.add(expected, actual)
        samples += len(batch.inputs[0])
        for name, hits in _class_matches(expected[0], actual[0], batch.labels).items():
            matches[name].append(np.array([hits.sum(), hits.size]))
    if not errors.worst <= ALWAYS_ACCEPTED:
        limit = _allowed_error(reference, model, artifact, first)
        if not errors.worst <= limit:
            raise QATError(
                f"The export disagrees with the model: its outputs are {errors.worst:.1%} off, where rounding "
                f"explains {limit:.1%}. A random or custom op may not convert, or float16 may overflow."
            )
    if save_reference:
        inputs = [array[:_SAVED_EXAMPLES] for array in first[0].inputs]
        named_inputs = {spec.name: array.astype(spec.dtype) for spec, array in zip(job.inputs, inputs, strict=True)}
        outputs = dict(zip(job.output_names, model(inputs), strict=True))
        Reference(named_inputs, outputs, _allowed_error(reference, model, artifact, first)).write(save_reference)
    shares: dict[str, Any] = {
        name: float(np.divide(*np.sum(hits, axis=0))) if hits else None for name, hits in matches.items()
    }
    costs = _costs(artifact, resized(first[0].inputs, sizes.usual if sizes else 1))
    return Agreement(samples, errors.worst, **shares, layer_check=layer_check, **costs)


def _allowed_error(reference: Graph, model: Run, artifact: Artifact, batches: list[Batch]) -> float:
    # Two correct runs can end up as far apart as two independent draws of the rounding noise.
    every = {node.name for node in reference.nodes}
    limit = ALWAYS_ACCEPTED + 2 * _distance(model, _runner(reference, unrounded=every), batches)
    if artifact.graph and artifact.added_quantizers:
        limit += _distance(_runner(artifact.graph), _runner(artifact.graph, artifact.added_quantizers), batches)
    return limit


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


def _check_shapes(job: Job, batch: Batch) -> None:
    for spec, array in zip(job.inputs, batch.inputs, strict=True):
        if any(size not in (None, given) for size, given in zip(spec.shape[1:], array.shape[1:], strict=True)):
            raise QATError(f"validation_data has the shape {array.shape[1:]}, but input_shape is {spec.shape[1:]}.")


def _class_matches(expected: np.ndarray, actual: np.ndarray, labels: Any) -> dict[str, np.ndarray]:
    if expected.ndim < 2 or expected.shape[-1] < 2:
        return {}
    ours, theirs = expected.argmax(-1), actual.argmax(-1)
    matches = {"top1_agreement": ours == theirs}
    if labels is not None and not tree.is_nested(labels):
        truth = np.asarray(labels)
        if truth.shape == expected.shape and np.allclose(truth.sum(-1), 1, atol=1e-3):
            truth = truth.argmax(-1)
        if truth.size == ours.size and truth.dtype.kind in "iuf" and (truth % 1 == 0).all():
            truth = truth.reshape(ours.shape)
            matches |= {"accuracy": theirs == truth, "model_accuracy": ours == truth}
    return matches


def _runner(graph: Graph, unrounded: Container[str] = ()) -> Run:
    """Quantizers that are named in `unrounded` hand their input on."""

    def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0] if isinstance(node.op, Quantizer) and node.name in unrounded else infer(node, args, kwargs)

    return compiled(graph, lambda inputs: graph.run(inputs, visit))


def _distance(expected: Run, actual: Run, batches: list[Batch]) -> float:
    errors = Errors()
    for batch in batches:
        errors.add(expected(batch.inputs), actual(batch.inputs))
    return errors.worst
