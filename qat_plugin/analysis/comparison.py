"""`compare`: where a quantized model's error comes from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.analysis.sensitivity import Sensitivity, float32_view
from qat_plugin.calibration.batches import Batch, Batches
from qat_plugin.errors import QATError
from qat_plugin.guard.simulation import Overrides, Rounder, rounder_nodes, visitor
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.ir.ops import BatchNorm
from qat_plugin.layers.activation import ActivationQuantizer, Quantizer
from qat_plugin.layers.lookup import input_quantizer, is_quantized, layers_of, require_trainable, target_of_quantizers
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.error import relative
from qat_plugin.planning.schemes import Rule, exactly
from qat_plugin.planning.settings import Settings
from qat_plugin.planning.support import Target
from qat_plugin.planning.unfusing import unfuse
from qat_plugin.quantizing.intake import trace_for_quantizing
from qat_plugin.tables import Tabular
from qat_plugin.tracing.graph import Graph, Node, Tensor
from qat_plugin.tracing.importing import holds_kernels, op_of
from qat_plugin.tracing.inference import compiled, infer

_REMEDY = "Pass the model that was given to quantize()."


@dataclass(frozen=True)
class LayerError:
    """A quantized layer, or a quantizer that no such layer reads. Errors are relative, in the root mean square."""

    name: str
    weight_bits: int | None
    activation_bits: int | None
    # The error of the rounded kernel.
    weight_error: float | None
    # The error of the layer's output, after its batch norm, when it gets exact inputs and rounds them and its kernel.
    alone: float
    # The error of that output in the whole quantized model, against the float model's. None for a quantizer.
    accumulated: float | None
    # The error of the model's output, when this layer is the only one that rounds.
    effect: float


@dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    rows: tuple[LayerError, ...]
    # The error of the whole quantized model's worst output, against the float model's.
    output_error: float
    samples: int

    def worst(self, count: int = 3) -> list[LayerError]:
        """The rows with the largest effect on the output."""
        return sorted(self.rows, key=lambda row: -row.effect)[:count]

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]], Sequence[str]]:
        header = ["Layer", "Weight bits", "Input bits", "Weight error", "Alone", "Accumulated", "Effect on output"]
        rows = []
        for row in self.rows:
            errors = row.weight_error, row.alone, row.accumulated, row.effect
            shares = ["" if error is None else f"{error:.2%}" for error in errors]
            rows.append([row.name, str(row.weight_bits or ""), str(row.activation_bits or "float"), *shares])
        worst = ", ".join(row.name for row in self.worst())
        note = f"The output is {self.output_error:.2%} off on {self.samples:,} examples. Worst: {worst}."
        return header, rows, [note]


def compare(model: keras.Model, qmodel: keras.Model, data: Any, *, max_samples: int | None = 128) -> Comparison:
    """Each layer's error alone, accumulated through the model, and at the model's output. Print the result.

    `model` is the float model that `qmodel` came from. `data` is whatever `fit` or `predict` takes; the model
    runs once for each layer on at most `max_samples` examples of it.
    """
    if not isinstance(model, keras.Model) or is_quantized(model):
        raise QATError("compare takes the float model first, and then the quantized one: compare(model, qmodel, data).")
    graph = measurable_graph(qmodel, "compare")
    batches = list(Batches(data, graph, "The data", max_samples))
    reference = float_graph(model, graph, target_of_quantizers(qmodel))
    return compare_graphs(reference, graph, batches, Sensitivity(graph, batches))


@dataclass(frozen=True)
class Unit:
    """What a row is about: a quantized layer with its input's quantizers, or a quantizer that no such layer reads."""

    node: Node
    # The quantizer of the first call's input.
    quantizer: Quantizer | None
    # The input quantizers of all calls: a shared layer may have several.
    quantizers: tuple[Quantizer, ...]
    # The batch norm after the layer. Errors are measured after it, as it cancels a shift or gain that training added.
    norm: Node | None = None

    @property
    def wrapper(self) -> KernelWrapper | None:
        return self.node.op if isinstance(self.node.op, KernelWrapper) else None

    @property
    def rounders(self) -> tuple[Rounder, ...]:
        return (self.wrapper, *self.quantizers) if self.wrapper else self.quantizers

    @property
    def output(self) -> Tensor:
        return (self.norm or self.node).outputs[0]


def units_of(graph: Graph) -> list[Unit]:
    read = {call: input_quantizer(graph, call) for call in graph.nodes if isinstance(call.op, KernelWrapper)}
    units = []
    for node in rounder_nodes(graph):
        if node in read:
            reader = graph.sole_consumer(node.outputs[0])
            norm = reader if reader and isinstance(op_of(reader), BatchNorm) else None
            quantizers = dict.fromkeys(found for call, found in read.items() if found and call.op is node.op)
            units.append(Unit(node, read[node], tuple(quantizers), norm))
        elif node.op not in read.values():
            units.append(Unit(node, node.op, (node.op,)))
    return units


def measurable_graph(qmodel: keras.Model, caller: str) -> Graph:
    require_trainable(qmodel, caller)
    for quantizer in layers_of(qmodel, ActivationQuantizer):
        quantizer.require_range()
    return float32_view(trace_quantized(qmodel, caller))


def compare_graphs(reference: Graph | None, graph: Graph, batches: list[Batch], sensitivity: Sensitivity) -> Comparison:
    """A row for each of `units_of(graph)`. Without a reference, `graph` with no rounding stands in for it."""
    units = units_of(graph)
    local, outputs = _layer_errors(reference, graph, units, batches, sensitivity.unrounded)
    effects = sensitivity.errors([unit.rounders for unit in units])
    rows = tuple(
        LayerError(
            name=unit.node.name,
            weight_bits=unit.wrapper.qtype.bits if unit.wrapper else None,
            activation_bits=unit.quantizer.qtype.bits if unit.quantizer else None,
            weight_error=_weight_error(unit.node, sensitivity) if unit.wrapper else None,
            alone=alone,
            accumulated=accumulated if unit.wrapper else None,
            effect=effect,
        )
        for unit, (alone, accumulated), effect in zip(units, local.tolist(), effects.tolist(), strict=True)
    )
    samples = sum(len(batch.inputs[0]) for batch in batches)
    return Comparison(rows, float(outputs.max()), samples)


def _squares(expected: Any, actual: Any) -> Any:
    """What `relative` takes, summed inside the compiled program."""
    expected, actual = ops.cast(expected, "float32"), ops.cast(actual, "float32")
    return ops.stack([ops.sum(ops.square(expected - actual)), ops.sum(ops.square(expected))])


def _weight_error(node: Node, sensitivity: Sensitivity) -> float:
    unrounded = sensitivity.unrounded[node.op](node)
    rounded = sensitivity.rounded[node.op](node)
    sums = ops.convert_to_numpy(_squares(unrounded, rounded))
    return float(relative(sums))


def float_graph(model: keras.Model, graph: Graph, target: Target) -> Graph:
    """The float model's graph, with the same blocks split into their layers as in `graph`."""
    closed = [node for node in graph.layers() if holds_kernels(node) and not isinstance(node.op, KernelWrapper)]
    settings = Settings("w8a8", [Rule(exactly(node.name), skip=True) for node in closed])
    traced = trace_for_quantizing(model, settings, target, graph.input_structure)
    return float32_view(unfuse(traced, settings, target) if target.quantizes_results else traced)


def _counterparts(reference: Graph, graph: Graph, units: list[Unit]) -> dict[Tensor, Tensor]:
    """The float model's tensor for each layer's output, and for each of the model's."""
    calls = {node.name: node for node in reference.layers()}
    twins = {}
    for unit in units:
        if unit.wrapper:
            twin = calls.get(unit.node.name)
            if twin and unit.norm:
                twin = reference.sole_consumer(twin.outputs[0])
            if twin is None or twin.outputs[0].shape[1:] != unit.output.shape[1:]:
                raise QATError(f"The float model has no layer like {unit.node.name!r}. {_REMEDY}")
            twins[unit.output] = twin.outputs[0]
    for ours, theirs in ((graph.inputs, reference.inputs), (graph.outputs, reference.outputs)):
        if [tensor.shape[1:] for tensor in ours] != [tensor.shape[1:] for tensor in theirs]:
            raise QATError(f"The float model has other inputs or outputs than the quantized one. {_REMEDY}")
    return twins | dict(zip(graph.outputs, reference.outputs, strict=True))


class _FloatRun:
    """Runs the float model node by node, only as far as the tensor that is asked for."""

    def __init__(self, reference: Graph, inputs: list[Any], twins: dict[Tensor, Tensor]) -> None:
        self._reference, self._twins = reference, twins
        self._nodes = iter(reference.nodes)
        self._values = dict(zip(reference.inputs, inputs, strict=True))
        # How often each tensor is still to be asked for. It is kept until then.
        self._wanted = Counter(twins.values())
        self._kept = dict(self._values)

    def twin_of(self, tensor: Tensor) -> Any:
        twin = self._twins[tensor]
        while twin not in self._kept:
            node = next(self._nodes)
            self._reference.compute(node, self._values, infer)
            self._kept |= {result: self._values[result] for result in node.outputs if self._wanted[result]}
        self._wanted[twin] -= 1
        return self._kept[twin] if self._wanted[twin] else self._kept.pop(twin)


def _layer_errors(
    reference: Graph | None, graph: Graph, units: list[Unit], batches: list[Batch], unrounded: Overrides
) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's error alone and accumulated, and each output's."""
    twins = _counterparts(reference, graph, units) if reference else {}
    by_node = {unit.node: unit for unit in units}
    unit_outputs = {unit.output for unit in units}
    compared = set(twins) if reference else unit_outputs | set(graph.outputs)
    compute_unrounded = visitor(unrounded)

    def measure(inputs: list[Any]) -> Any:
        """The rounded, unrounded and float runs advance together, so that each holds only its live tensors."""
        rounded = dict(zip(graph.inputs, inputs, strict=True))
        exact = dict(rounded)
        float_run = _FloatRun(reference, inputs, twins) if reference else None
        # The results of the units that got exact inputs, until the unrounded run has caught up with them.
        pending: dict[Tensor, Any] = {}
        alone, accumulated = {}, {}

        def compute_exact(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if unit := by_node.get(node):
                pending[unit.output] = _run_unit(unit, args, kwargs)
            return compute_unrounded(node, args, kwargs)

        def compare_at(tensor: Tensor) -> None:
            if tensor in unit_outputs:
                alone[tensor] = _squares(exact[tensor], pending.pop(tensor))
            if tensor in compared:
                expected = float_run.twin_of(tensor) if float_run else exact[tensor]
                accumulated[tensor] = _squares(expected, rounded[tensor])

        for tensor in graph.inputs:
            compare_at(tensor)
        for node in graph.nodes:
            graph.compute(node, rounded, infer)
            graph.compute(node, exact, compute_exact)
            for tensor in node.outputs:
                compare_at(tensor)
        layers = [ops.stack([alone[unit.output], accumulated.get(unit.output, ops.zeros(2))]) for unit in units]
        outputs = [accumulated[tensor] for tensor in graph.outputs]
        return ops.stack(layers), ops.stack(outputs)

    run = compiled(graph, measure, len(batches))
    layers, outputs = zip(*(run(batch.inputs) for batch in batches), strict=True)
    return relative(np.sum(layers, axis=0, dtype=float)), relative(np.sum(outputs, axis=0, dtype=float))


def _run_unit(unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Its output, with its own rounding, on these inputs of its layer."""
    x, *others = args
    if unit.wrapper and unit.quantizer:
        x = unit.quantizer(x)
    x = infer(unit.node, (x, *others), kwargs)
    return infer(unit.norm, (x,), {}) if unit.norm else x
