"""Move the size of outlier channels from a norm's result into the kernels that read it (Xiao et al. 2023).

A trained transformer has a few channels that are tens of times larger than the rest, and leave the rest few levels. The
norm's weights are divided by a factor for each channel, and the kernels' rows are multiplied by it. The factors are
powers of two, so the float function stays the same to the last bit.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.calibration.batches import Batch
from qat_plugin.calibration.reconstruction import infer_in_float
from qat_plugin.in_place.exposure import is_exposed
from qat_plugin.ir.attention import passes_on
from qat_plugin.ir.ops import Einsum, MatMul
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.layers.wrapper import unwrapped
from qat_plugin.tracing.adapters import adapters_of
from qat_plugin.tracing.graph import Graph, Node, Tensor
from qat_plugin.tracing.importing import op_of
from qat_plugin.tracing.inference import compiled, infer

# A channel is an outlier if its peak exceeds this many times the median peak. A norm without one is left alone.
_OUTLIER = 4.0
# The share of an outlier's size, in its logarithm, that goes into the kernels.
STRENGTH = 0.5


@dataclass(frozen=True)
class Site:
    norm: Node
    # Each with the axis of its kernel that the channels meet.
    readers: list[tuple[QuantizedLayer, int]]


def sites_of(graph: Graph) -> list[Site]:
    """The norms whose result only quantized matmuls read, and which share no weights, nor do those readers.

    The user's own code must not see that result either, as it would get the scaled one.
    """
    uses = Counter(id(weight) for node in graph.nodes for weight in getattr(unwrapped(node.op), "weights", ()))
    sites = []
    for node in graph.layers():
        op = op_of(node)
        result = node.outputs[0]
        weights = node.op.weights
        is_a_norm = (op.may_normalize or op.is_normalization) and len(node.inputs) == len(node.outputs) == 1
        if not (is_a_norm and weights and all(weight.shape == result.shape[-1:] for weight in weights)):
            continue
        found = list(_readers(graph, node, result))
        if not found or not all(found):
            continue
        readers = list(filter(None, found))
        kernels = [wrapper.kernel for wrapper, _ in readers]
        is_shared = any(uses[id(weight)] != 1 for weight in (*weights, *kernels))
        if not is_shared and _scales_with_its_weights(node):
            sites.append(Site(node, readers))
    return sites


def _readers(graph: Graph, norm: Node, tensor: Tensor) -> Iterator[tuple[QuantizedLayer, int] | None]:
    """Each reader of `tensor` with its kernel's axis, or None for a reader that could not undo the factors."""
    if graph.returns(tensor):
        yield None
    for node in graph.consumers[tensor]:
        op = op_of(node)
        is_stock = isinstance(node.op, Quantizer | keras.layers.Dropout) or not isinstance(node.op, keras.Layer)
        if isinstance(node.op, QuantizedLayer) and is_exposed(graph, norm, node):
            yield None
        elif passes_on(op) and is_stock:
            yield from _readers(graph, norm, node.outputs[0])
        elif not (isinstance(node.op, QuantizedLayer) and isinstance(op, MatMul | Einsum) and op.exact):
            yield None
        elif isinstance(op, Einsum):
            given, own, result = op.axes
            channels = given[-1]
            is_summed = channels in own[:-1] and channels not in result
            yield (node.op, own.index(channels)) if is_summed else None
        else:
            yield node.op, 0


def _scales_with_its_weights(node: Node) -> bool:
    """Whether scaling the weights scales the result alike. Not so for a norm that multiplies by `1 + weight`."""
    source = node.inputs[0]
    random = np.random.default_rng(0)
    x = ops.convert_to_tensor(random.normal(size=[size or 2 for size in source.shape]), "float32")
    factors = random.choice([0.5, 2.0], source.shape[-1]).astype(np.float32)
    results = []
    for each in 1.0, factors:
        with keras.StatelessScope([(weight, (weight + 0.25) * each) for weight in node.op.weights]):
            args, kwargs = keras.tree.map_structure(
                lambda leaf: x if leaf is source else leaf, (node.args, node.kwargs)
            )
            results.append(ops.convert_to_numpy(infer(node, args, kwargs)))
    return np.allclose(results[0] * factors, results[1], 1e-4, 1e-6)


def smooth(graph: Graph, sites: list[Site], batches: Iterable[Batch]) -> dict[QuantizedLayer, float]:
    """`graph` is in float32, on the model's own variables. Returns the largest factor that each kernel took."""
    norms = {site.norm for site in sites}

    def measure(inputs: list[Any]) -> list[Any]:
        found = []

        def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = infer_in_float(node, args, kwargs)
            if node in norms:
                rows = ops.reshape(result, (-1, result.shape[-1]))
                found.append(ops.max(ops.abs(rows), 0)[None])
            return result

        graph.run(inputs, visit)
        return found

    run = compiled(graph, measure)
    by_batch = [run(batch.inputs) for batch in batches]
    largest: dict[QuantizedLayer, float] = {}
    for site, peaks in zip(sites, zip(*by_batch, strict=True), strict=True):
        factors = _factors(np.concatenate(peaks).max(0))
        if factors is not None:
            _move(site, factors)
            largest |= {wrapper: float(factors.max()) for wrapper, _ in site.readers}
    return largest


def _factors(peaks: np.ndarray) -> np.ndarray | None:
    usual = np.median(peaks)
    if not (np.isfinite(peaks).all() and 0 < _OUTLIER * usual < peaks.max()):
        return None
    ratios = np.maximum(peaks / usual, 1.0)
    exponents = np.round(STRENGTH * np.log2(ratios))
    return np.exp2(exponents).astype(np.float32)


def _move(site: Site, factors: np.ndarray) -> None:
    for weight in site.norm.op.weights:
        weight.assign(weight / factors)
    for wrapper, axis in site.readers:
        for variable in wrapper.kernel, *adapters_of(wrapper.layer, wrapper.kernel_name)[:1]:
            variable.assign(variable * factors.reshape(-1, *[1] * (variable.ndim - axis - 1)))
        wrapper.fit_scales()
