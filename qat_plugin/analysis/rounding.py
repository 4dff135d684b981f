"""Run a quantized model with only some of its rounding switched on."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.frontend.graph import Graph, Node, Tensor
from qat_plugin.frontend.inference import compiled, in_precision, infer
from qat_plugin.frontend.masks import in_place_of
from qat_plugin.guard.parts import squashing
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import layers_of
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.channels import map_columns
from qat_plugin.numerics.error import relative, squares
from qat_plugin.numerics.fake_quant import snap
from qat_plugin.training.data import Batch


def for_measuring(graph: Graph) -> Graph:
    """A float32 view of the graph. Its nodes keep their names, but its layers get ones that TensorFlow can trace."""
    view = in_precision(graph, "float32")
    for node in view.layers():
        for layer in layers_of(node.op, keras.Layer):
            layer.name = re.sub(r"[^A-Za-z0-9_.-]", "_", layer.name)
    return view


def unrounded(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(node.op, Quantizer):
        return args[0]
    if isinstance(node.op, KernelWrapper):
        return node.op.call_with_kernel(_exact_kernel(node.op), *args, **kwargs)
    return infer(node, args, kwargs)


def _exact_kernel(wrapper: KernelWrapper) -> Any:
    """The kernel without its rounding error.

    `float_kernel` is used only if adaptive rounding set offsets. Otherwise it is already rounded, and shows no error.
    """
    kernel = wrapper.exact_kernel()
    if not (isinstance(wrapper, QuantizedLayer) and wrapper.adaptive):
        return kernel
    return ops.where(ops.any(wrapper.offset != 0), wrapper.float_kernel(), kernel)


def rounded_kernel(wrapper: KernelWrapper) -> Any:
    kernel = wrapper.latent_kernel()
    return map_columns(lambda w: snap(w, wrapper.steps(w), wrapper.grid), kernel, wrapper.channel_axes)


class Switchboard:
    """Measures the model's output with any set of its wrappers and quantizers rounding, all on one trace.

    With `by_divergence`, probabilities are compared by their roots, whose squared error follows the KL divergence.
    """

    def __init__(self, graph: Graph, batches: Sequence[Batch], by_divergence: bool = False) -> None:
        self._by_divergence = by_divergence
        self.rounders = [node.op for node in graph.layers() if isinstance(node.op, KernelWrapper | Quantizer)]
        self._graph, self._batches = graph, batches
        # Rounded once, and not in each pass.
        self._kernels = {op: rounded_kernel(op) for op in self.rounders if isinstance(op, KernelWrapper)}
        self._run = compiled(graph, self._switched, len(self.rounders) * len(batches))

    def errors(self, groups: Sequence[Collection[Any]], verbose: bool = True) -> np.ndarray:
        """For each group of rounders, the relative error of the worst output when they alone round."""
        sums = np.zeros((len(groups), len(self._graph.outputs), 2))
        progress = keras.utils.Progbar(
            len(groups) * len(self._batches), verbose=int(verbose), interval=1, unit_name="pass"
        )
        for batch in self._batches:
            exact = self._outputs(batch, ())
            for index, group in enumerate(groups):
                pairs = zip(exact, self._outputs(batch, group), strict=True)
                sums[index] += [squares(*pair) for pair in pairs]
                progress.add(1)
        return relative(sums).max(axis=1)

    def _outputs(self, batch: Batch, group: Collection[Any]) -> list[np.ndarray]:
        return self._run([*batch.inputs, np.array([op in group for op in self.rounders])])

    def _switched(self, inputs: list[Any]) -> list[Any]:
        *inputs, switches = inputs
        position = {op: index for index, op in enumerate(self.rounders)}

        def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if isinstance(node.op, Quantizer):
                return in_place_of(args[0], ops.where(switches[position[node.op]], infer(node, args, kwargs), args[0]))
            if isinstance(node.op, KernelWrapper):
                kernel = ops.where(switches[position[node.op]], self._kernels[node.op], _exact_kernel(node.op))
                return node.op.call_with_kernel(kernel, *args, **kwargs)
            return infer(node, args, kwargs)

        outputs = self._graph.run(inputs, visit)
        return list(map(self._as_compared, self._graph.outputs, outputs)) if self._by_divergence else outputs

    def _as_compared(self, output: Tensor, values: Any) -> Any:
        if self._graph.gives_logits:
            return ops.sqrt(ops.softmax(values))
        return ops.sqrt(values) if squashing(self._graph, output) == "softmax" else values
