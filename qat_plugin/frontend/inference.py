"""Run a graph in inference mode, with a say in how each node is computed."""

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import keras

from qat_plugin.frontend.copying import Copier
from qat_plugin.frontend.graph import Graph, Node
from qat_plugin.frontend.modes import heeds_mode


def infer(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    mode = {"training": bool(node.training)} if heeds_mode(node.op) else {}
    return node.op(*args, **kwargs, **mode)


def in_precision(graph: Graph, dtype: str, in_float32: Container[str] = ()) -> Graph:
    """A view of the graph, on the same variables, whose layers compute under another dtype policy."""
    copier = Copier(share_weights=True)

    def copy(node: Node) -> Any:
        copier.dtype = "float32" if node.name in in_float32 else dtype
        return copier(node.op)

    return graph.with_ops(copy)


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """From Ampere on, TensorFlow keeps only 10 bits of a product's operands unless told otherwise."""
    if keras.backend.backend() != "tensorflow":
        yield
        return
    import tensorflow as tf

    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def compiled(graph: Graph, function: Callable[[list[Any]], Any]) -> Callable[[Sequence[Any]], Any]:
    """`function` of the graph's flat inputs, compiled as `predict` would be, in true float32, from and to NumPy."""

    class Program(keras.Model):
        def __init__(self) -> None:
            super().__init__(name="program", dtype="float32", autocast=False)
            self.parts = [node.op for node in graph.layers()]
            self.built = True

        def call(self, inputs: Any) -> Any:
            return function(list(inputs))

    program = Program()
    return true_float32()(lambda inputs: program.predict_on_batch(tuple(inputs)))
