"""Everything that the report says of a model, measured once."""

from dataclasses import dataclass
from typing import Any

import keras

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
from qat_plugin.analysis.sensitivity import Sensitivity
from qat_plugin.analysis.summary import Row, Summary, summary
from qat_plugin.calibration.batches import Batches
from qat_plugin.guard.remedies import Remedies
from qat_plugin.guard.simulation import Rounder
from qat_plugin.layers.lookup import target_of_quantizers
from qat_plugin.planning.schemes import Rule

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

    @property
    def reference(self) -> str:
        return "the float model" if self.has_float_model else "the model's own unrounded weights"


def examine(qmodel: keras.Model, data: Any, float_model: keras.Model | None, max_samples: int | None) -> Findings:
    graph = measurable_graph(qmodel, "report")
    batches = list(Batches(data, graph, "The data", max_samples))
    reference = None if float_model is None else float_graph(float_model, graph, target_of_quantizers(qmodel))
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
    )
