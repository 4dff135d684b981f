"""The tf2onnx passes that tidy a converted graph."""

from typing import Any

from tf2onnx import optimizer
from tf2onnx.optimizer.transpose_optimizer import TransposeOptimizer, is_transpose, is_useless_transpose


class _SweepingTransposeOptimizer(TransposeOptimizer):
    """tf2onnx's own moves, without its return to the first node after each, which takes quadratic time."""

    def _optimize_at_current_graph_level(self, graph: Any) -> Any:
        self._g = graph
        self.pre_optimize_action()
        while self._sweep(graph):
            self.graph_been_opt = True
        self.merge_duplicated_transposes()
        self.post_optimize_action()
        return self._g

    def _add_handler(self, trans: Any, node: Any) -> Any:
        """tf2onnx takes a scalar behind a convolution for a bias, fails on it, and gives up the whole pass."""
        if node.inputs[1].is_const() and node.inputs[1].get_tensor_value(as_list=False).ndim == 0:
            return self._handle_node_having_branches(trans, node)
        return super()._add_handler(trans, node)

    def _sweep(self, graph: Any) -> bool:
        pending = graph.get_nodes()[::-1]
        moved = False
        known = set(pending)
        while pending:
            node = pending.pop()
            if node.graph is None or node.type != "Transpose":
                continue
            if is_transpose(node) and self._handle_nhwc_tranpose(node):
                moved = True
                pending.append(node)
            elif node.graph is not None and is_useless_transpose(node):
                moved = True
                self._remove_useless_tranpose(node)
            # New nodes are at the end of the graph's list. They go first, so one sweep follows a whole chain.
            for new in reversed(graph.get_nodes()):
                if new in known:
                    break
                known.add(new)
                pending.append(new)
        return moved


def optimize(graph: Any) -> Any:
    passes = {**optimizer._get_optimizers(), "optimize_transpose": _SweepingTransposeOptimizer}
    # An Einsum stays whole: taken apart, it becomes dozens of shape computations.
    del passes["einsum_optimizer"]
    return optimizer.optimize_graph(graph, optimizers=passes)
