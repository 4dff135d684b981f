"""Run a graph in inference mode, with control over how each node is computed."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from qat_plugin.process_settings import shared_by_threads
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.modes import heeds_mode
from qat_plugin.tracing.replicas import replica_count

# Tracing and optimizing a graph costs about as much time as it saves over this many eager runs.
_RUNS_IN_A_TRACE = 8


def infer(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(node.op, keras.layers.Resizing):
        # In a graph it makes floats of integer pixels, but when run eagerly it rounds its result.
        args = tuple(x if keras.backend.is_float_dtype(x.dtype) else keras.ops.cast(x, "float32") for x in args)
    mode = {"training": bool(node.training)} if heeds_mode(node.op) else {}
    return node.op(*args, **kwargs, **mode)


def in_precision(graph: Graph, dtype: str) -> Graph:
    """A view of the graph, on the same variables, whose layers compute under another dtype policy."""
    copier = Copier(dtype=dtype, share_weights=True)
    return graph.with_ops(lambda node: copier(node.op))


@shared_by_threads
def true_float32() -> Iterator[None]:
    """From Ampere on, each back end keeps only 10 bits of a convolution's operands unless told otherwise."""
    if keras.backend.backend() == "jax":
        import jax

        precision = jax.default_matmul_precision.value
        jax.config.update("jax_default_matmul_precision", "highest")
        yield
        jax.config.update("jax_default_matmul_precision", precision)
    elif keras.backend.backend() == "torch":
        import torch

        convolutions: Any = torch.backends.cudnn
        was_allowed = convolutions.allow_tf32
        convolutions.allow_tf32 = False
        yield
        convolutions.allow_tf32 = was_allowed
    else:
        import tensorflow as tf

        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        yield
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def as_tensor(array: np.ndarray) -> Any:
    return array if array.dtype.kind in "OSU" else keras.ops.convert_to_tensor(array)


def compiled(graph: Graph, function: Callable[[list[Any]], Any], calls: int = 0) -> Callable[[Sequence[Any]], Any]:
    """Wrap `function` of the graph's flat inputs to run in true float32, from and to NumPy.

    It runs eagerly at first, and is compiled like `predict` once it has run often enough to pay for a trace. `calls` is
    the number of calls that are certain to come.
    """

    class Program(keras.Model):
        def __init__(self) -> None:
            super().__init__(name="program", dtype="float32", autocast=False)
            self.parts = [node.op for node in graph.layers()]
            self.built = True

        def call(self, inputs: Any) -> Any:
            return function(list(inputs))

    program = Program()
    seen = Counter[Any]()
    # Never run eagerly on JAX, which compiles each op separately, on replicas, which must be entered through the
    # strategy, or on strings, which become tensors only in a trace.
    is_plain = keras.backend.backend() == "tensorflow" and replica_count() == 1
    may_wait = is_plain and calls <= _RUNS_IN_A_TRACE and all(x.dtype != "string" for x in graph.inputs)

    @true_float32()
    def run(inputs: Sequence[Any]) -> Any:
        shapes = tuple(map(np.shape, inputs))
        seen[shapes] += 1
        if may_wait and seen[shapes] <= _RUNS_IN_A_TRACE and seen.total() <= 4 * _RUNS_IN_A_TRACE:
            results = function(list(map(_as_fed, inputs)))
            return keras.tree.map_structure(keras.ops.convert_to_numpy, results)
        return program.predict_on_batch(tuple(inputs))

    return run


def _as_fed(array: np.ndarray) -> Any:
    return keras.ops.convert_to_tensor(array, "float32" if array.dtype == np.float64 else None)
