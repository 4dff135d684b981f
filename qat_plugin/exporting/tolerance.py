"""How far a correct file may be from the model.

A runtime's last bits round a few values the other way, and in a deep network each of those changes all that follows.
The tolerance is measured by doing just that to the model. So it says how sensitive the model is, not how much rounding
has cost it: a model whose scores are all zero gets no tolerance.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.frontend.graph import Graph, Node
from qat_plugin.frontend.importing import op_of
from qat_plugin.frontend.inference import compiled, infer
from qat_plugin.frontend.masks import in_place_of
from qat_plugin.ir.ops import Lookup
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.grid import BYTE_BITS, INT8, Grid

# How far a runtime's arithmetic moves a value, in 8-bit steps. With fewer bits, that is a smaller share of a step.
_FLOAT32_STEPS, _FLOAT16_STEPS = 0.02, 0.25


class Nudged:
    """Runs the graph with each value nudged, before it is rounded, by as much as the runtime's arithmetic may."""

    def __init__(self, graph: Graph, float16: bool, code_errors: Mapping[str, float], rounds_inputs: bool) -> None:
        def run(inputs: list[Any]) -> list[Any]:
            *inputs, sign = inputs

            def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                if isinstance(node.op, Quantizer):
                    steps, step = _steps(node.op.grid, float16, code_errors.get(node.name, 0)), node.op.step()
                elif rounds_inputs and isinstance(node.op, KernelWrapper) and not isinstance(op_of(node), Lookup):
                    steps, step = 0.5, ops.max(ops.abs(args[0]), -1, keepdims=True) / INT8.high
                else:
                    return infer(node, args, kwargs)
                noise = keras.random.uniform(ops.shape(args[0]), -steps, steps, "float32", graph.nodes.index(node))
                nudge = ops.cast(noise * sign[0] * step, args[0].dtype)
                return infer(node, (in_place_of(args[0], args[0] + nudge), *args[1:]), kwargs)

            return graph.run(inputs, visit)

        self._run = compiled(graph, run)

    def runs(self, inputs: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        """The outputs without nudges, with them, and with their opposites, so that any tie flips in one run."""
        return [self._run([*inputs, np.array([sign], np.float32)]) for sign in (0, 1, -1)]


def _steps(grid: Grid, float16: bool, code_error: float) -> float:
    fineness = grid.high / INT8.high if grid.is_float else 2.0 ** (grid.bits - BYTE_BITS)
    return (_FLOAT16_STEPS if float16 else _FLOAT32_STEPS) * fineness + max(code_error - 0.5, 0)
