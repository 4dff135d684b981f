"""Run a quantized model on a few examples: with all of its rounding, with some, or with none.

Nothing here is compiled, since one trace takes longer than all of these runs.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.frontend.graph import Graph, Node
from qat_plugin.frontend.importing import Imported
from qat_plugin.frontend.inference import as_tensor, infer, true_float32
from qat_plugin.frontend.masks import in_place_of
from qat_plugin.guard.examples import Inputs
from qat_plugin.guard.parts import in_three_axes
from qat_plugin.guard.starving import Starved, starved_shares, starved_values, starved_weights
from qat_plugin.ir.attention import attentions
from qat_plugin.ir.program import Instruction
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.channels import as_columns, map_columns
from qat_plugin.numerics.elementwise import snap_elementwise
from qat_plugin.numerics.fake_quant import snap
from qat_plugin.numerics.grid import MIN_STEP, Grid

Rounder = Quantizer | KernelWrapper
Outputs = list[np.ndarray]

# Below 8 bits some clipping is intended, so only values this many times beyond the range count as clipped.
_FAR_BEYOND = 4.0


@dataclass(frozen=True)
class Suspect:
    """A quantizer or a kernel that starves some of its parts, or a quantizer that clips."""

    node: Node
    starved: Starved | None
    # Of the values that reach a quantizer.
    reach: tuple[float, float] = (0.0, 0.0)
    clipped: float = 0.0

    @property
    def share(self) -> float:
        return max(self.starved.share if self.starved else 0.0, self.clipped)


def is_trained(op: Any) -> bool:
    """Whether training has adapted to this rounding: its learned scale, or the integers from calibration, moved."""
    gain = getattr(op, "gain", None)
    if gain is not None and ops.convert_to_numpy(gain).any():
        return True
    return isinstance(op, QuantizedLayer) and op.has_left_its_chosen_codes()


def _quantizers_of_attention(graph: Graph) -> set[Node]:
    """Those between a softmax and the product that reads it."""
    imported, found = Imported(graph), set()
    for attention in attentions(imported.program):
        node: Instruction | None = attention.softmax
        while node and node is not attention.result:
            found.add(imported.node[node])
            node = imported.program.sole_consumer(node.result)
    return found


class _Kernel:
    """A wrapper's kernel, rounded once for all runs."""

    def __init__(self, wrapper: KernelWrapper) -> None:
        self._axes, self._grid = wrapper.channel_axes, wrapper.grid
        self.exact, latent = wrapper.exact_kernel(), wrapper.latent_kernel()
        self._steps = wrapper.steps(as_columns(latent, self._axes))
        # On a CPU, the real op takes longer for a large model's kernels than all runs together.
        self.rounded = map_columns(self._round, latent, self._axes)

    def _round(self, columns: Any) -> Any:
        return snap_elementwise(columns, self._steps, self._grid)

    def relieved(self) -> tuple[Any, Starved | None]:
        exact = as_columns(self.exact, self._axes)
        starved = starved_weights(ops.convert_to_numpy(exact), ops.convert_to_numpy(self._steps), self._grid)
        if starved is None:
            return self.rounded, None
        return map_columns(lambda rounded: ops.where(starved.mask, exact, rounded), self.rounded, self._axes), starved


class _Range:
    def __init__(self, grid: Grid, step: Any, zero_point: Any) -> None:
        self._grid, self._step, self._zero_point = grid, np.float32(step), np.float32(zero_point)

    @classmethod
    def covering(cls, x: Any, grid: Grid) -> "_Range":
        lowest, highest = min(float(ops.min(x)), 0.0), max(float(ops.max(x)), MIN_STEP)
        step, zero = grid.covering(lowest, highest) if grid.asymmetric else (grid.step_for(max(highest, -lowest)), 0)
        return cls(grid, step, round(zero))

    def rounded(self, x: Any) -> Any:
        return in_place_of(x, snap(x, np.asarray(self._step), self._grid, self._zero_point))

    def relieved(self, node: Node, x: Any, are_shares: bool) -> tuple[Any, Suspect]:
        values, grid = ops.convert_to_numpy(x), self._grid
        if not values.size:
            return x, Suspect(node, None)
        starved = (starved_shares if are_shares else starved_values)(values, float(self._step), grid)
        reach, margin = (float(values.min()), float(values.max())), 1.0 if not grid.is_coarse else _FAR_BEYOND
        lowest, highest = (margin * self._step * (code - self._zero_point) for code in (grid.low - 1, grid.high + 1))
        spared, clipped, result = starved.mask if starved else np.False_, 0.0, self.rounded(x)
        if reach[0] < lowest or reach[1] > highest:
            beyond = in_three_axes((values < lowest) | (values > highest))
            spared, clipped = spared | beyond, np.count_nonzero(beyond) / beyond.size
        if starved or clipped:
            spared = np.broadcast_to(spared, in_three_axes(values).shape).reshape(values.shape)
            result = in_place_of(x, ops.convert_to_tensor(np.where(spared, values, ops.convert_to_numpy(result))))
        return result, Suspect(node, starved, reach, clipped)


class Trials:
    """Runs the model with any part of its rounding switched off.

    Trained rounding below 8 bits stays on in the float reference: the weights are tuned to it, and have drifted
    between levels, where the loss did not see them. The clipping of a trained range stays on too.
    """

    def __init__(self, graph: Graph, inputs: Inputs, only: Collection[str] | None = None) -> None:
        self.graph = graph = graph.with_ops(
            lambda node: None if isinstance(node.op, Quantizer) and node.op.idle else node.op
        )
        self._inputs = list(map(as_tensor, inputs))
        every = [node.op for node in graph.layers() if isinstance(node.op, Rounder)]
        self._trained = set(filter(is_trained, every))
        # Those that are switched off in the float reference.
        self.rounders = [op for op in every if op not in self._trained or not op.grid.has_few_bits]
        if only is not None:
            self.rounders = [node.op for node in graph.layers() if node.name in only]
        self._kernels = {op: _Kernel(op) for op in every if isinstance(op, KernelWrapper)}
        self._ranges = {op: _Range(op.grid, op.step(), op.zero_point()) for op in every if isinstance(op, Quantizer)}

    def floats(self) -> Outputs:
        return self.without(self.rounders)

    def without(self, unrounded: Collection[Rounder], refitted: Collection[Rounder] = ()) -> Outputs:
        """The `refitted` ranges cover the values that reach them here. Biases are never rounded."""

        def kernel(node: Node) -> Any:
            return self._kernels[node.op].exact if node.op in unrounded else self._kernels[node.op].rounded

        def values(node: Node, x: Any) -> Any:
            if node.op in unrounded:
                return self._exact(node.op, x)
            return (_Range.covering(x, node.op.grid) if node.op in refitted else self._ranges[node.op]).rounded(x)

        return self._run(kernel, values)

    def relieved(self) -> tuple[Outputs, list[Suspect]]:
        """The outputs with only the starved and clipped values left unrounded, and the layers that had such values."""
        found: list[Suspect] = []
        attending = _quantizers_of_attention(self.graph)

        def kernel(node: Node) -> Any:
            if node.op not in self.rounders:
                return self._kernels[node.op].rounded
            result, starved = self._kernels[node.op].relieved()
            found.append(Suspect(node, starved))
            return result

        def values(node: Node, x: Any) -> Any:
            if node.op not in self.rounders:
                return self._ranges[node.op].rounded(x)
            result, suspect = self._ranges[node.op].relieved(node, self._exact(node.op, x), node in attending)
            found.append(suspect)
            return result

        return self._run(kernel, values), [suspect for suspect in found if suspect.share]

    def _exact(self, quantizer: Quantizer, x: Any) -> Any:
        return in_place_of(x, ops.clip(x, *quantizer.ends())) if quantizer in self._trained else x

    def _run(self, kernel: Callable[[Node], Any], values: Callable[[Node, Any], Any]) -> Outputs:
        """`kernel` gives each wrapper's kernel, and `values` each quantizer's result."""

        def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if isinstance(node.op, KernelWrapper):
                return node.op.call_with_kernel(kernel(node), *args, **kwargs)
            if isinstance(node.op, Quantizer):
                # A Lambda may hand on another dtype than its policy's.
                x = args[0]
                return (
                    values(node, x) if x.dtype == "float32" else ops.cast(values(node, ops.cast(x, "float32")), x.dtype)
                )
            return infer(node, args, kwargs)

        # The scope drops what a run assigns, such as a stateful layer's state.
        with true_float32(), np.errstate(all="ignore"), keras.StatelessScope(initialize_variables=False):
            return [ops.convert_to_numpy(output) for output in self.graph.run(self._inputs, visit)]
