"""The task's own scores of a model at each stage, which open the report."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import keras

from qat_plugin.calibration.batches import Batch, Batches
from qat_plugin.exporting.pipeline import MAX_VALIDATION_SAMPLES
from qat_plugin.exporting.verify.agreement import runner
from qat_plugin.exporting.verify.classes import ClassMatches
from qat_plugin.exporting.verify.scores import Scorer
from qat_plugin.tracing.graph import Graph

FLOAT, CALIBRATED, TRAINED = "Float", "Calibrated", "Trained"
# For a model that may or may not have been trained.
QUANTIZED = "Quantized"
# A score takes one pass, where the errors take one for each layer. It also needs far more examples.
_SCORED_FOR_EACH_MEASURED = 80


@dataclass(frozen=True)
class Scores:
    # The stage that the rest of the report is about.
    subject: str
    # Each score by its name, for each stage in order. Without labels there are none.
    by_stage: dict[str, dict[str, float]] = field(default_factory=dict)
    samples: int = 0
    # The scores that the model is compiled with.
    own_names: tuple[str, ...] = ()
    # Without labels, the share of examples for which the subject picks the float model's class.
    agreement: float | None = None
    notes: tuple[str, ...] = ()


def scored_count(max_samples: int | None) -> int | None:
    """By default, as many examples as `export` scores a file on."""
    return max_samples and max(max_samples, min(_SCORED_FOR_EACH_MEASURED * max_samples, MAX_VALIDATION_SAMPLES))


def read(data: Any, graph: Graph, max_samples: int | None) -> tuple[list[Batch], Iterable[Batch]]:
    """The batches to measure errors on, and those to score on. Data of unknown length is read only once."""
    scored = Batches(data, graph, "The data", scored_count(max_samples))
    if scored.count is not None and max_samples != scored_count(max_samples):
        return list(Batches(data, graph, "The data", max_samples)), scored
    stream = iter(scored)
    first = []
    count = 0
    while (max_samples is None or count < max_samples) and (batch := next(stream, None)):
        first.append(batch)
        count += len(batch.inputs[0])
    return first, itertools.chain(first, stream)


def stage_of(qmodel: keras.Model) -> str:
    optimizer = getattr(qmodel, "optimizer", None)
    return TRAINED if isinstance(optimizer, keras.Optimizer) and int(optimizer.iterations) else QUANTIZED


def scores_of(graphs: dict[str, Graph], compiled: keras.Model | None, batches: Iterable[Batch]) -> Scores:
    """`graphs` are the stages, and end with the subject."""
    subject = list(graphs)[-1]
    runs = {stage: runner(graph) for stage, graph in graphs.items()}
    scorers = {stage: Scorer(graphs[subject], compiled) for stage in graphs}
    samples = 0
    for batch in batches:
        for stage, scorer in scorers.items():
            scorer.add(runs[stage](batch.inputs), batch.labels)
        if not (samples or scorers[subject].scores()):
            break
        samples += len(batch.inputs[0])
    own = scorers[subject]
    notes = [f"The compiled {part} failed on this data, with {why}" for part, why in own.failures.items()]
    if not own.scores():
        notes.append("The labels are neither classes nor of the output's shape. Compile the model with its metrics.")
        return Scores(subject, notes=tuple(notes))
    by_stage = {stage: scorer.scores() for stage, scorer in scorers.items()}
    return Scores(subject, by_stage, samples, tuple(own.own_scores()), notes=tuple(notes))


def without_labels(graphs: dict[str, Graph], batches: list[Batch]) -> Scores:
    subject = list(graphs)[-1]
    matches = ClassMatches(graphs[subject])
    if FLOAT in graphs:
        expected, actual = runner(graphs[FLOAT]), runner(graphs[subject])
        for batch in batches:
            matches.add(expected(batch.inputs)[0], actual(batch.inputs)[0], None)
    samples = sum(len(batch.inputs[0]) for batch in batches)
    note = "The data has no labels. Give it some to see what quantization costs on your task."
    return Scores(subject, samples=samples, agreement=matches.shares()["top1_agreement"], notes=(note,))
