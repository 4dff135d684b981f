"""`allocate_bits`: spend a size budget on the kernels whose rounding the output feels most."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras
from keras import tree

from qat_plugin.analysis.knapsack import best_choice
from qat_plugin.analysis.sensitivity import Sensitivity
from qat_plugin.analysis.summary import summary
from qat_plugin.calibration.batches import Batch, Batches
from qat_plugin.errors import QATError
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.ir.ops import Weighted
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import is_quantized
from qat_plugin.numerics.qtype import BYTE_BITS, QType
from qat_plugin.planning.schemes import Rule, Scheme, exactly
from qat_plugin.planning.settings import Choice, Settings
from qat_plugin.planning.structure import Structure
from qat_plugin.planning.targets import TENSORRT
from qat_plugin.planning.widths import weight_bits
from qat_plugin.quantizing.intake import trace_for_quantizing
from qat_plugin.quantizing.pipeline import quantize_keras3
from qat_plugin.quantizing.subclass_inputs import inputs_like
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.importing import Imported, op_of
from qat_plugin.tracing.inference import in_precision
from qat_plugin.tracing.tasks import preprocessing_of
from qat_plugin.tracing.tracer import functional_of


def allocate_bits(
    model: keras.Model,
    data: Any,
    *,
    max_bytes: float,
    scheme: str | Scheme = "w4a8",
    rules: Sequence[Rule] = (),
    max_samples: int | None = 128,
) -> list[Rule]:
    """Rules for `quantize(model, scheme, rules=...)` that give 8 bits to the kernels that need them most.

    The weights then take at most `max_bytes`, as `summary(qmodel).size_bytes` counts them. Your own `rules` come
    first in the result, unchanged, and the layers that they match get no other rule.
    """
    settings = Settings(scheme, rules)
    narrow = settings.scheme.weight_bits
    if not QType(narrow).is_coarse:
        raise QATError('The scheme has 8-bit weights, so there is nothing to allocate. Pass one such as "w4a8".')
    if settings.scheme.block_size:
        raise QATError('allocate_bits weighs kernels with a scale per channel. Pass a scheme such as "w4a8" or "w4".')
    if not (isinstance(max_bytes, numbers.Real) and math.isfinite(max_bytes)):
        raise QATError(f"max_bytes must be a number of bytes, but is {max_bytes!r}.")
    if not (isinstance(model, keras.Model) and model.built) or is_quantized(model):
        raise QATError("allocate_bits takes the built Keras 3 float model, from before quantize().")
    example = None
    if functional_of(model) is None:
        example, data = inputs_like(model, data)
    source = trace_for_quantizing(model, settings, TENSORRT, example)
    source.preprocess = preprocessing_of(model)
    free = [node for node in source.layers() if isinstance(op_of(node), Weighted) and not settings.rule_for(node)]
    outer = _widened_by_the_scheme(source, free, settings.scheme)

    batches = list(Batches(data, source, "The data", max_samples))
    smallest = quantize_keras3(
        model,
        dataclasses.replace(settings.scheme, activation_bits=None),
        rules=[*settings.rules, *_rules(outer, narrow)],
        calibration_data=[(tree.pack_sequence_as(source.input_structure, batch.inputs),) for batch in batches],
        keep_class=False,
        propagate_error=False,
        guarded=False,
    )
    least = summary(smallest).size_bytes
    if max_bytes < least:
        raise QATError(f"max_bytes is {max_bytes:,}, but the weights take {least:,} even at {narrow} bits. Raise it.")
    names = [node.name for node in free]
    wide = _worth_widening(smallest, names, batches, math.floor(max_bytes) - least)
    narrowed = [name for name in outer if name not in wide]
    return [*settings.rules, *_rules(wide, BYTE_BITS), *_rules(narrowed, narrow)]


def _rules(names: Sequence[str], bits: int) -> list[Rule]:
    return [Rule(exactly(name), weight_bits=bits) for name in names]


def _widened_by_the_scheme(graph: Graph, kernels: Sequence[Node], scheme: Scheme) -> list[str]:
    """The first and last layers. They compete for the budget like all others."""
    imported = Imported(graph)
    structure = Structure(imported.program)
    without_rule = Choice(scheme, None)
    widths = {node.name: weight_bits(structure, imported.instruction[node], without_rule) for node in kernels}
    return [name for name, bits in widths.items() if bits != scheme.weight_bits]


def _worth_widening(qmodel: keras.Model, names: Sequence[str], batches: Sequence[Batch], budget: int) -> list[str]:
    """Those of these kernels on which `budget` more bytes remove the most error."""
    graph = in_precision(trace_quantized(qmodel, "allocate_bits"), "float32")
    graph = graph.with_ops(lambda node: None if isinstance(node.op, Quantizer) else node.op)
    by_name = {node.name: node.op for node in graph.layers()}
    wrappers = [by_name[name] for name in names]
    errors = Sensitivity(graph, batches, by_divergence=True).squared_errors(wrappers)
    items = []
    for wrapper, error in zip(wrappers, errors, strict=True):
        weights = math.prod(wrapper.kernel.shape)
        added_bytes = weights - math.ceil(weights * wrapper.qtype.bits / BYTE_BITS)
        # Beside the error of a narrow kernel, that of 8 bits is none.
        items.append([(0, error), (added_bytes, 0)])
    choice = best_choice(items, budget)
    return [name for name, is_widened in zip(names, choice, strict=True) if is_widened]
