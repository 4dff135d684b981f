"""Run an unknown call on test inputs, to learn what it does."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from qat_plugin.tracing.call import as_array
from qat_plugin.tracing.graph import Node, Tensor, results_in, substitute
from qat_plugin.tracing.inference import infer

_BATCH, _FREE_SIZE = 4, 6


def probe_shape(tensor: Tensor) -> list[int]:
    return [size or (_FREE_SIZE if axis else _BATCH) for axis, size in enumerate(tensor.shape)]


def result_on(node: Node, inputs: dict[Tensor, np.ndarray], weights: Sequence[Any] = ()) -> np.ndarray | None:
    """None if the call fails. `weights` are pairs of a variable and the value that it is to have."""
    try:
        tensors = {x: keras.ops.convert_to_tensor(values.astype(x.dtype)) for x, values in inputs.items()}
        with keras.StatelessScope(weights):
            (result,) = results_in(infer(node, *substitute((node.args, node.kwargs), tensors)))
        return as_array(result).astype(float)
    except Exception:  # The user's own code may raise anything on inputs that it was not made for.
        return None


def is_a_table_of_positions(node: Node) -> bool:
    """Whether its result, or what it adds to its first input, is the same whatever values the inputs have.

    A function of integers whose weights are mere vectors counts too, such as a rotary embedding with its frequencies.
    """
    reads_floats = any("float" in x.dtype for x in node.inputs)
    if not reads_floats and all(v.ndim == 1 for v in node.op.weights):
        return True
    random = np.random.default_rng(0)
    # A kernel of zeros would ignore its input too.
    weights = [(v, v + 0.25) for v in node.op.weights if "float" in v.dtype]
    inputs = [{x: random.integers(2, size=probe_shape(x)) for x in node.inputs} for _ in range(2)]
    first, second = (result_on(node, each, weights) for each in inputs)
    if first is None or second is None or first.shape != second.shape:
        return False
    change = inputs[1][node.inputs[0]] - inputs[0][node.inputs[0]]
    is_added = change.shape == first.shape and np.allclose(second - first, change, atol=0.01)
    return is_added or np.array_equal(first, second)
