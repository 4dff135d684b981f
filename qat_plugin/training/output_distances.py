"""How far each of a model's outputs is from a teacher's, by what the output means."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import ops, tree

from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.layers.activation import Quantizer
from qat_plugin.tracing.graph import Graph, Tensor
from qat_plugin.tracing.importing import op_of
from qat_plugin.tracing.modes import LayerWrapper
from qat_plugin.tracing.rows.arithmetic import activation_name

Distance = Callable[[Any, Any], Any]

# The logarithm's gradient is the reciprocal, which for this value stays finite in float32 under any loss scale.
_LEAST_PROBABILITY = 1e-20


class _Reduced(keras.losses.Loss):
    """Keras's mean over the batch, in float32 and across replicas."""

    def __init__(self, distance: Distance) -> None:
        super().__init__(name="distillation", dtype="float32")
        self.distance = distance

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return self.distance(y_true, y_pred)


def distances_for(qmodel: keras.Model, temperature: float, given: Distance | None) -> list[keras.losses.Loss]:
    graph = trace_quantized(qmodel, "Distillation")
    if given is not None:
        return [given if isinstance(given, keras.losses.Loss) else _Reduced(given)] * len(graph.outputs)
    return [
        _Reduced(_distance(graph, tensor, loss, temperature))
        for tensor, loss in zip(graph.outputs, _compiled_losses(graph, qmodel.loss), strict=True)
    ]


def _compiled_losses(graph: Graph, loss: Any) -> list[Any]:
    """The loss of each output, which Keras takes by position, by the output's key or by its layer's name."""
    paths = [path for path, _ in tree.flatten_with_path(graph.output_structure)]
    if isinstance(loss, dict):
        names = graph.output_names or [""] * len(paths)
        return [loss.get(path[0] if path else None, loss.get(name)) for path, name in zip(paths, names, strict=True)]
    return list(loss) if isinstance(loss, list | tuple) and len(loss) == len(paths) else [loss] * len(paths)


def _distance(graph: Graph, output: Tensor, loss: Any, temperature: float) -> Distance:
    op = _last_op(graph, output)
    activation = activation_name(op, any_package=True)
    config = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
    scores = type(loss).__name__ if config.get("from_logits") else ""
    axis = getattr(op, "axis", -1) if activation == "softmax" else config.get("axis", -1)
    if activation == "softmax":
        return partial(_divergence, _log, temperature, axis)
    if activation == "sigmoid":
        return partial(_divergence, lambda p: _log(ops.stack([p, 1 - p], -1)), temperature, -1)
    if scores.startswith("Binary"):
        return partial(_divergence, lambda z: ops.stack([z, ops.zeros_like(z)], -1), temperature, -1)
    if scores or activation in ("log_softmax", "logsoftmax"):
        return partial(_divergence, lambda z: z, temperature, axis)
    return lambda wanted, actual: ops.square(wanted - actual)


def _last_op(graph: Graph, tensor: Tensor) -> Any:
    node = graph.producer.get(tensor)
    while node and (isinstance(node.op, Quantizer) or op_of(node).is_identity):
        node = graph.producer.get(node.inputs[0])
    if node is None:
        return None
    return node.op.layer if isinstance(node.op, LayerWrapper) else node.op


def _log(probabilities: Any) -> Any:
    return ops.log(ops.maximum(probabilities, _LEAST_PROBABILITY))


def _divergence(logits_of: Callable[[Any], Any], temperature: float, axis: int, wanted: Any, actual: Any) -> Any:
    """Hinton et al. 2015. The square keeps the size of the gradient whatever the temperature."""
    log_wanted, log_actual = (ops.log_softmax(logits_of(x) / temperature, axis=axis) for x in (wanted, actual))
    return temperature**2 * ops.sum(ops.exp(log_wanted) * (log_wanted - log_actual), axis=axis)
