"""How far a correct file may be from the model.

A runtime's last bits round a few values the other way, and in a deep network each of those changes all that follows.
The tolerance is measured by doing just that to the model. So it says how sensitive the model is, not how much rounding
has cost it: a model whose scores are all zero gets no tolerance.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.guard.simulation import Outputs, Override, quantizer_nodes, rounded, run
from qat_plugin.ir.ops import Lookup
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.qtype import BYTE_BITS, INT8
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.importing import op_of
from qat_plugin.tracing.inference import compiled, infer
from qat_plugin.tracing.masks import in_place_of

# How far a runtime's arithmetic moves a value, in 8-bit levels. With fewer bits, that is a smaller share of a level.
_FLOAT32_LEVELS, _FLOAT16_LEVELS = 0.02, 0.25


class Nudged:
    """Runs the graph with each value nudged, before it is rounded, by as much as the runtime's arithmetic may.

    `qvalue_errors` says, by a quantizer's name, how many levels the runtime's own kernel may be off. With
    `rounds_inputs`, the runtime rounds each kernel's float input as it runs.
    """

    def __init__(self, graph: Graph, float16: bool, qvalue_errors: Mapping[str, float], rounds_inputs: bool) -> None:
        self._graph = graph
        self._noise_levels = _FLOAT16_LEVELS if float16 else _FLOAT32_LEVELS
        self._qvalue_errors = qvalue_errors
        self._rounds_inputs = rounds_inputs
        self._rounded: dict[Quantizer, Override] = {}
        self._run = compiled(graph, self._nudged_run)

    def runs(self, inputs: Sequence[np.ndarray]) -> list[Outputs]:
        """The outputs without nudges, with them, and with their opposites, so that any tie flips in one run."""
        # Most files are so close to the model that this is never called.
        self._rounded = self._rounded or {node.op: rounded(node.op) for node in quantizer_nodes(self._graph)}
        return [self._run([*inputs, np.array([sign], np.float32)]) for sign in (0, 1, -1)]

    def _nudged_run(self, inputs: list[Any]) -> list[Any]:
        *inputs, sign = inputs
        overrides = dict.fromkeys(self._rounded, functools.partial(self._quantize, sign[0]))
        return run(self._graph, inputs, overrides, functools.partial(self._compute, sign[0]))

    def _quantize(self, sign: Any, node: Node, x: Any) -> Any:
        qtype = node.op.qtype
        fineness = qtype.high / INT8.high if qtype.is_float else 2.0 ** (qtype.bits - BYTE_BITS)
        beyond_rounding = max(self._qvalue_errors.get(node.name, 0) - 0.5, 0)
        levels = self._noise_levels * fineness + beyond_rounding
        nudge = self._noise(node, x, levels) * sign * node.op.scale()
        return self._rounded[node.op](node, x + nudge)

    def _compute(self, sign: Any, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._rounds_inputs and isinstance(node.op, KernelWrapper) and not isinstance(op_of(node), Lookup):
            x, *others = args
            scale = ops.max(ops.abs(x), -1, keepdims=True) / INT8.high
            nudge = ops.cast(self._noise(node, x, 0.5) * sign * scale, x.dtype)
            args = (in_place_of(x, x + nudge), *others)
        return infer(node, args, kwargs)

    def _noise(self, node: Node, x: Any, bound: float) -> Any:
        seed = self._graph.nodes.index(node)
        return keras.random.uniform(ops.shape(x), -bound, bound, "float32", seed)
