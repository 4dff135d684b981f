"""Measure each rounding's share of the error once, and list the cheapest ways to lessen it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from qat_plugin.analysis.knapsack import pareto_front
from qat_plugin.analysis.sensitivity import Sensitivity, float32_view
from qat_plugin.analysis.tuning.options import Options
from qat_plugin.analysis.tuning.result import print_progress
from qat_plugin.calibration.batches import Batch, Batches
from qat_plugin.calibration.streams import for_repeated_sampling
from qat_plugin.errors import held_warnings
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.planning.schemes import Rule
from qat_plugin.planning.settings import Settings
from qat_plugin.planning.targets import target_named
from qat_plugin.planning.unfusing import unfuse
from qat_plugin.quantizing.intake import keeps_class_by_default, trace_for_quantizing
from qat_plugin.quantizing.pipeline import quantize_keras3
from qat_plugin.tracing.graph import Graph

_MEASURED_EXAMPLES, _MEASURED_VALUES = 128, 2**22
# Choices kept per kernel or quantizer. Four times as many choices cost the bisection only two more trials.
_CHOICES_PER_LAYER = 4


class Candidates:
    def __init__(self, model: keras.Model, data: Any, settings: Settings, target: str, keep_class: bool | None) -> None:
        self.settings = settings
        self._model, self._data, self._target = model, for_repeated_sampling(data), target_named(target)
        self._keep_class = keep_class

    def _fresh_data(self) -> Any:
        if not isinstance(self._data, Iterator):
            return self._data
        self._data, copy = itertools.tee(self._data)
        return copy

    def quantized(self, rules: Sequence[Rule], propagate_error: bool = True) -> keras.Model:
        """The guard is off, since the user's score judges each trial."""
        return quantize_keras3(
            self._model,
            self.settings.scheme,
            calibration_data=self._fresh_data(),
            rules=rules,
            target=self._target.name,
            keep_class=self._keep_class,
            propagate_error=propagate_error,
            guarded=False,
        )

    def cheapest_first(self) -> list[list[Rule]]:
        """Sets of rules, each expected to leave less error than the one before."""
        print_progress("Measuring the effect of each kernel and quantizer")
        with held_warnings():
            qmodel = self.quantized(self.settings.rules, propagate_error=False)
            graph = float32_view(trace_quantized(qmodel, "tune"))
            options = Options(graph, self.settings, self._matched_by_own_rules(graph))
        if not options.by_layer:
            return []
        sensitivity = Sensitivity(graph, self._batches(graph), by_divergence=True)
        errors = sensitivity.squared_errors(list(options.by_layer))
        by_layer = list(options.by_layer.values())
        items = [
            [(option.added_bytes, option.remaining * error) for option in own]
            for own, error in zip(by_layer, errors, strict=True)
        ]
        distinct = {}
        # The first choice changes nothing, and has had its trial.
        for choice in pareto_front(items)[1:]:
            chosen = [own[index] for own, index in zip(by_layer, choice, strict=True)]
            if rules := options.rules(chosen):
                distinct[repr(rules)] = rules
        found = list(distinct.values())
        count = min(len(found), _CHOICES_PER_LAYER * len(by_layer))
        spread = [found[round(place)] for place in np.linspace(0, len(found) - 1, count)]
        widest = options.widest()
        return [*spread, widest] if widest else spread

    def _matched_by_own_rules(self, graph: Graph) -> set[str]:
        """The names of the calls that the user's rules match. `graph` is the quantized model."""
        keeps_class = self._keep_class
        if keeps_class is None:
            keeps_class = keeps_class_by_default(self._model, graph.input_structure)
        source = trace_for_quantizing(self._model, self.settings, self._target, graph.input_structure, keeps_class)
        calls = unfuse(source, self.settings, self._target).nodes
        return {node.name for node in calls if self.settings.rule_for(node)}

    def _batches(self, graph: Graph) -> list[Batch]:
        batches = []
        values = 0
        for batch in Batches(self._fresh_data(), graph, "The data", _MEASURED_EXAMPLES):
            batches.append(batch)
            values += sum(array.size for array in batch.inputs)
            if values >= _MEASURED_VALUES:
                break
        return batches
