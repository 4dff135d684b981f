"""Everything that the report says of a model, measured once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import keras

from qat_plugin.analysis import scoring
from qat_plugin.analysis.advice import Advice, advise
from qat_plugin.analysis.comparison import (
    Comparison,
    LayerError,
    Unit,
    compare_graphs,
    float_graph,
    measurable_graph,
    units_of,
)
from qat_plugin.analysis.distributions import Distribution, distributions_of
from qat_plugin.analysis.health import Health, health_of
from qat_plugin.analysis.scoring import Scores
from qat_plugin.analysis.sensitivity import Sensitivity
from qat_plugin.analysis.summary import Row, Summary, summary
from qat_plugin.calibration.batches import Batch
from qat_plugin.errors import QATError
from qat_plugin.guard.remedies import Remedies
from qat_plugin.guard.simulation import Rounder
from qat_plugin.layers.lookup import target_of_quantizers
from qat_plugin.planning.schemes import Rule
from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.keras_private import has_compiled_metrics

_WORST = 5


@dataclass(frozen=True)
class TensorFindings:
    """A kernel or a quantizer."""

    name: str
    grid: str
    distribution: Distribution
    # The output's error when only this rounds. Measured for the worst layers only.
    effect: float | None


@dataclass(frozen=True)
class LayerFindings:
    # From 1, in the order of execution.
    number: int
    row: Row
    error: LayerError
    kernel: TensorFindings | None
    inputs: list[TensorFindings]
    rules: list[Rule]


@dataclass(frozen=True)
class Findings:
    name: str
    summary: Summary
    comparison: Comparison
    has_float_model: bool
    layers: list[LayerFindings]
    worst: list[LayerFindings]
    advice: Advice
    health: Health
    scores: Scores

    @property
    def reference(self) -> str:
        return "the float model" if self.has_float_model else "the model's own unrounded weights"


def examine(
    qmodel: keras.Model,
    data: Any,
    float_model: keras.Model | None,
    max_samples: int | None,
    *,
    calibrated_model: keras.Model | None = None,
    scores: Scores | None = None,
) -> Findings:
    """Pass `scores` if they are known already."""
    graph = measurable_graph(qmodel, "report")
    batches, scored = scoring.read(data, graph, max_samples)
    reference = None if float_model is None else float_graph(float_model, graph, target_of_quantizers(qmodel))
    stages = _stages(qmodel, graph, reference, calibrated_model)
    distributions = distributions_of(graph, batches)
    sensitivity = Sensitivity(graph, batches)
    comparison = compare_graphs(reference, graph, batches, sensitivity)
    health = health_of(graph, reference, batches)

    units = units_of(graph)
    worst = [comparison.rows.index(row) for row in comparison.worst(_WORST)]
    worst_rounders = dict.fromkeys(rounder for index in worst for rounder in units[index].rounders)
    remedies = Remedies(graph)
    advice = advise(list(worst_rounders), remedies, distributions, sensitivity, health.damage)

    overview = summary(qmodel)
    rows = {row.name: row for row in overview.rows}

    def of_tensor(rounder: Rounder) -> TensorFindings:
        name = remedies.name(rounder)
        return TensorFindings(name, rows[name].grid, distributions[rounder], advice.effects.get(rounder))

    def of_layer(number: int, unit: Unit, error: LayerError) -> LayerFindings:
        helping = {name for rounder in unit.rounders for name in advice.relieved_by.get(rounder, ())}
        rules = [suggestion.rule for suggestion in advice.suggestions if suggestion.layer in helping]
        kernel = of_tensor(unit.wrapper) if unit.wrapper else None
        inputs = [of_tensor(quantizer) for quantizer in unit.quantizers]
        return LayerFindings(number, rows[error.name], error, kernel, inputs, rules)

    layers = [of_layer(index + 1, unit, comparison.rows[index]) for index, unit in enumerate(units)]
    return Findings(
        name=qmodel.name,
        summary=overview,
        comparison=comparison,
        has_float_model=reference is not None,
        layers=layers,
        worst=[layers[index] for index in worst],
        advice=advice,
        health=health,
        scores=scores or _scores(stages, [qmodel, calibrated_model, float_model], batches, scored),
    )


def _stages(
    qmodel: keras.Model, graph: Graph, reference: Graph | None, calibrated_model: keras.Model | None
) -> dict[str, Graph]:
    stages = {scoring.FLOAT: reference} if reference else {}
    if calibrated_model is None:
        return stages | {scoring.stage_of(qmodel): graph}
    if calibrated_model is qmodel:
        return stages | {scoring.CALIBRATED: graph}
    calibrated = measurable_graph(calibrated_model, "report's calibrated_model")
    if _end_shapes(calibrated) != _end_shapes(graph):
        raise QATError("calibrated_model has other inputs or outputs than qmodel. Pass qmodel as it was before fit.")
    return stages | {scoring.CALIBRATED: calibrated, scoring.TRAINED: graph}


def _end_shapes(graph: Graph) -> list[Any]:
    return [[tensor.shape[1:] for tensor in side] for side in (graph.inputs, graph.outputs)]


def _scores(
    stages: dict[str, Graph], models: list[keras.Model | None], batches: list[Batch], scored: Iterable[Batch]
) -> Scores:
    if batches[0].labels is None:
        return scoring.without_labels(stages, batches)
    compiled = [model for model in models if model is not None and model.compiled]
    # A model with metrics is preferred to one with only a loss.
    return scoring.scores_of(stages, max(compiled, key=has_compiled_metrics, default=None), scored)
