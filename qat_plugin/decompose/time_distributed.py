"""`TimeDistributed` is its layer, on a batch that has time folded into it."""

import functools
from typing import Any

import keras
from keras import layers

from qat_plugin.decompose.builders import PartBuilder, WholeBuilder
from qat_plugin.decompose.primitives import Step
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph, Node, Tensor, mask_of
from qat_plugin.tracing.keras_private import sublayers
from qat_plugin.tracing.penalties import calls_add_loss
from qat_plugin.tracing.rebuilding import rebuild
from qat_plugin.versioning import serializable


@functools.cache
def _keras_divides_by_the_batch() -> bool:
    """Keras 3.12 does not."""
    probe = layers.Identity(activity_regularizer=keras.regularizers.L1(1.0), name="probe", dtype="float32")
    with keras.StatelessScope(collect_losses=True) as scope:
        probe(keras.ops.ones((2, 1), "float32"))
    return float(scope.losses[0]) == 1


@serializable
class OverSteps(keras.Regularizer):
    """Keras divides a penalty by the size of the batch, which now has `length` times as many rows."""

    def __init__(self, regularizer: Any, length: int) -> None:
        self.regularizer = keras.regularizers.get(regularizer)
        self.length = length
        self._factor = length if _keras_divides_by_the_batch() else 1

    def __call__(self, x: Any) -> Any:
        return self.regularizer(x) * self._factor

    def get_config(self) -> dict[str, Any]:
        return {"regularizer": keras.regularizers.serialize(self.regularizer), "length": self.length}


def applies_to(node: Node) -> bool:
    """Not with `add_loss` inside: Keras adds that once for each step, and it may be a sum or a mean over the batch."""
    return type(node.op) is layers.TimeDistributed and not calls_add_loss(node.op)


def split(parts: PartBuilder) -> Tensor:
    x = parts.whole.inputs[0]
    length = x.shape[1]
    fold = parts.layer("fold", lambda name: Step("fold_time", {}, name=name))
    # The inner layer is not given a role, so its own parts are joined as if it stood alone.
    inner = parts.once("inner", lambda: _for_all_steps(parts.whole.op.layer, length))
    unfold = parts.layer("unfold", lambda name: Step("unfold_time", {"length": length}, name=name), variant=length)
    frames = inner(fold([x]))
    needs_source = length is None or (mask_of(x) is not None and unfold.supports_masking)
    return unfold([frames, x] if needs_source else [frames])


def _for_all_steps(layer: keras.Layer, length: int | None) -> keras.Layer:
    copy = Copier(share_weights=True)(layer)
    # Keras calls the layer's `call` directly, which leaves out its own regularizer.
    copy.activity_regularizer = None
    for inner in sublayers(copy):
        if inner.activity_regularizer is not None and length:
            inner.activity_regularizer = OverSteps(inner.activity_regularizer, length)
    return copy


def join(wholes: WholeBuilder, unfold: Node) -> Node | None:
    if not _is(unfold, "unfold_time"):
        return None
    above = Graph("", [], [unfold.inputs[0]], None, wholes.graph.nodes).nodes
    start = max((index for index, node in enumerate(above) if _is(node, "fold_time")), default=None)
    # Another one inside it is joined first.
    if start is None or any(_is(node, "unfold_time") for node in above[start:]):
        return None
    fold, *inner = above[start:]
    layer = wholes.layer(fold, lambda: _whole(fold, inner, unfold))
    return Node(layer.name, layer, (fold.inputs[0],), {}, unfold.outputs)


def _is(node: Node, kind: str) -> bool:
    return isinstance(node.op, Step) and node.op.kind == kind


def _whole(fold: Node, inner: list[Node], unfold: Node) -> keras.Layer:
    name = unfold.whole_if("unfold") or unfold.name
    if len(inner) == 1 and isinstance(inner[0].op, keras.Layer):
        layer = inner[0].op
    else:
        frames = fold.outputs[0]
        frame = keras.Input(batch_shape=frames.shape, dtype=frames.dtype, name=f"{fold.name}.frame")
        calls = [node.reading({frames: frame}) for node in inner]
        layer = rebuild(Graph(f"{name}.model", frame, unfold.inputs[0], None, calls), stock_only=True)
    for part in sublayers(layer):
        if isinstance(part.activity_regularizer, OverSteps):
            part.activity_regularizer = part.activity_regularizer.regularizer
    return layers.TimeDistributed(layer, name=name, dtype=layer.dtype_policy)
