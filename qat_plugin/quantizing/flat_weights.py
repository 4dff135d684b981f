"""Load the weights file of a flattened model into the same model in its own class.

The two have the same quantizers on the same tensors. So a flattened twin takes the file, and hands its values over.
"""

from collections.abc import Callable, Iterator
from typing import Any

import keras

from qat_plugin.checkpoints.loading import undone_on_error
from qat_plugin.checkpoints.optimizer_state import SavedVariables, optimizer_entries
from qat_plugin.in_place.flat_view import flat_view
from qat_plugin.layers.dormancy import MayBeDormant
from qat_plugin.layers.plans import OtherPlanError
from qat_plugin.quantizing.stripping import strip
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.keras_private import entries_of, unbuilt_twin

_REMEDY = "The file is of a flattened model that this one does not match. Load it with keep_class=False."


def load_flat_weights(
    qmodel: keras.Model, flatten: Callable[[keras.Model], keras.Model], load: Callable[[keras.Model], None]
) -> None:
    """`flatten` quantizes a float model with the settings of `qmodel`, but without its class. `load` loads the file."""
    twin = flatten(strip(qmodel))
    optimizer = getattr(qmodel, "optimizer", None)
    if optimizer is not None and optimizer.built:
        twin.compile(unbuilt_twin(optimizer), auto_scale_loss=False)
        twin.optimizer.build(twin.trainable_variables)
    load(twin)
    with undone_on_error(qmodel):
        own_variable: dict[int, keras.Variable] = {}
        for theirs, ours in _same_calls(flat_view(twin), flat_view(qmodel)):
            _hand_over(theirs.op, ours.op)
            own_variable |= dict(zip(map(id, theirs.op.variables), ours.op.variables, strict=True))
        if optimizer is not None and optimizer.built:
            trained = SavedVariables("", 0, [own_variable[id(variable)] for variable in twin.trainable_variables])
            saved = {str(index): variable.numpy() for index, variable in enumerate(twin.optimizer.variables)}
            optimizer.load_own_variables(optimizer_entries(saved, optimizer, "", [trained])[""])


def _same_calls(flat: Graph, kept: Graph) -> Iterator[tuple[Node, Node]]:
    """The calls of layers, found by going back from the outputs of both graphs."""
    pending, seen = list(zip(flat.outputs, kept.outputs, strict=True)), set()
    while pending:
        tensors = pending.pop()
        theirs, ours = flat.producer.get(tensors[0]), kept.producer.get(tensors[1])
        if theirs in seen or (theirs is None and ours is None):
            continue
        if theirs is None or ours is None or _outline(theirs) != _outline(ours):
            raise OtherPlanError(_REMEDY)
        seen.add(theirs)
        pending += zip(theirs.inputs, ours.inputs, strict=True)
        if isinstance(theirs.op, keras.Layer) and isinstance(ours.op, keras.Layer):
            yield theirs, ours


def _outline(node: Node) -> tuple[int, bool, list[Any]]:
    shapes = [variable.shape for variable in getattr(node.op, "variables", ())]
    return len(node.inputs), isinstance(node.op, MayBeDormant), shapes


def _hand_over(source: keras.Layer, layer: keras.Layer) -> None:
    for variable, value in zip(layer.variables, source.variables, strict=True):
        variable.assign(value)
    if isinstance(layer, MayBeDormant):
        # Our layers save more than their variables.
        layer.load_own_variables(entries_of(source, "")[""])
