"""What the guard says of each output, for the report."""

from dataclasses import dataclass

import numpy as np

from qat_plugin.calibration.batches import Batch
from qat_plugin.exporting.verify.classes import class_labels
from qat_plugin.guard.damage import Damage
from qat_plugin.guard.diagnosis import RUINED, Diagnosis
from qat_plugin.guard.examples import Examples
from qat_plugin.guard.parts import OutputSlice, OutputSlices
from qat_plugin.guard.simulation import float_reference, run_eagerly
from qat_plugin.tracing.graph import Graph

# A tensor is listed if this share of its channels or positions is starved. Every trained network starves a few.
_WORTH_LISTING = 0.25


@dataclass(frozen=True)
class OutputError:
    name: str
    whole: float
    # The worst group of small channels or positions, if the output has such.
    part: str
    part_error: float | None


@dataclass(frozen=True)
class Health:
    samples: int
    outputs: list[OutputError]
    # What gets almost no levels, by the name of the quantizer or the kernel.
    starved: dict[str, str]
    damage: Damage | None


def health_of(graph: Graph, reference: Graph | None, batches: list[Batch]) -> Health:
    examples = Examples(graph)
    for batch in batches:
        examples.add(batch.inputs)
    diagnosis = examples.tried(lambda: Diagnosis(graph, examples.large_sample()))
    inputs = examples.large_sample()
    if reference:
        parts = OutputSlices(graph, run_eagerly(reference, inputs, {}))
    elif diagnosis.trials.trained:
        # The diagnosis leaves trained rounding on, but these errors count it, as all others on the page do.
        parts = OutputSlices(graph, run_eagerly(graph, inputs, float_reference(graph)))
    else:
        parts = diagnosis.parts
    errors = list(zip(parts.parts, parts.errors(diagnosis.outputs).tolist(), strict=True))

    damage = diagnosis.damage()
    moved = [part.described(error) for part, error in errors if part.is_whole and error > RUINED]
    # The diagnosis compares with the model's own unrounded weights. If it found nothing, the weights must differ.
    if reference and moved and not diagnosis.is_suspicious() and not _is_no_worse(graph, reference, batches[0]):
        damage = Damage(
            moved[0],
            "Rounding does not explain that: the two models have different weights.",
            "If this one scores worse, quantize the float model again, and fine-tune at a lower learning rate.",
        )
    starved = {
        suspect.node.name: suspect.starved.description
        for suspect in diagnosis.suspects
        if suspect.starved and suspect.starved.share >= _WORTH_LISTING
    }
    return Health(len(inputs[0]), _by_output(errors), starved, damage)


def _by_output(errors: list[tuple[OutputSlice, float]]) -> list[OutputError]:
    outputs = []
    for whole, whole_error in errors:
        if whole.is_whole:
            small = [(part.words, error) for part, error in errors if part.output == whole.output and not part.is_whole]
            worst, worst_error = max(small, key=lambda pair: pair[1], default=("", None))
            outputs.append(OutputError(whole.output_name, whole_error, worst, worst_error))
    return outputs


def _is_no_worse(graph: Graph, reference: Graph, batch: Batch) -> bool:
    """Whether the labels show that training took the model away from the float one for the better."""
    ours = run_eagerly(graph, batch.inputs, {})[0]
    theirs = run_eagerly(reference, batch.inputs, {})[0]
    if (truth := class_labels(batch.labels, ours)) is not None:
        return bool(np.mean(ours.argmax(-1) == truth) >= np.mean(theirs.argmax(-1) == truth))
    if not (hasattr(batch.labels, "shape") and np.size(batch.labels) == ours.size):
        return False
    truth = np.reshape(batch.labels, ours.shape)
    return bool(np.square(ours - truth).sum() <= np.square(theirs - truth).sum())
