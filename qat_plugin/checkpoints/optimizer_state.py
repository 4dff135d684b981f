"""Give each variable its own part of a saved optimizer, where the model has other variables now, or in another order.

An optimizer saves its variables by number, and they follow the order of the model's. A file tells the order of the
layers within each class for certain. The shapes of the optimizer's variables confirm how the classes were interleaved.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import keras

from qat_plugin.layers.plans import OtherPlanError
from qat_plugin.tracing.keras_private import trained_by, unbuilt_twin

Shape = tuple[int, ...]
Variables = list[keras.Variable | None]
# A variable of an optimizer: the index of the model's variable that it is for, what it holds, and its shape.
OptimizerSlot = tuple[int | None, str, Shape]


@dataclass(frozen=True, eq=False)
class SavedVariables:
    """Those that one layer of the file trained, as the model's variables. None is a learned scale that is gone."""

    cls: str
    number: int
    variables: Variables

    @property
    def shapes(self) -> list[Shape]:
        return [() if variable is None else tuple(variable.shape) for variable in self.variables]


def optimizer_entries(
    saved: dict[str, Any], optimizer: keras.Optimizer, path: str, *readings: Iterable[SavedVariables]
) -> dict[str, Any]:
    """What the file would hold for the optimizer at `path` had it been saved from this model, by path.

    A reading has the layers that it trained, in their likeliest order. The first with the right count is taken.
    """
    for layers in map(list, readings) if optimizer.built and saved else ():
        if len(slots := _slots(optimizer, _flat(layers))) == len(saved):
            return _moved_entries(saved, optimizer, path, layers, slots)
    # It is another optimizer, of which Keras warns.
    return {}


def _moved_entries(
    saved: dict[str, Any], optimizer: Any, path: str, layers: list[SavedVariables], slots: list[OptimizerSlot]
) -> dict[str, Any]:
    shapes = [saved[str(index)].shape for index in range(len(saved))]
    # The first slot of a variable has its shape, and its place does not depend on the others' shapes.
    first = {owner: shape for (owner, _, _), shape in reversed(list(zip(slots, shapes, strict=True)))}
    variables = _flat(_in_order(layers, [first.get(index) for index in range(len(_flat(layers)))]) or layers)
    slots = _slots(optimizer, variables)
    if [shape for _, _, shape in slots] != shapes:
        raise OtherPlanError("The optimizer in the file does not fit this model. Load the weights before compile.")
    values = {
        (None if owner is None else id(variables[owner]), role): saved[str(index)]
        for index, (owner, role, _) in enumerate(slots)
    }
    own = trained_by(optimizer)
    keys = [(None if owner is None else id(own[owner]), role) for owner, role, _ in _slots(optimizer, list(own))]
    found = {id(x): values.get(key, x) for x, key in zip(optimizer.variables, keys, strict=True)}
    entries = {}
    while optimizer is not None:
        entries[path] = {str(index): _as_array(found[id(x)]) for index, x in enumerate(optimizer.variables)}
        optimizer, path = getattr(optimizer, "inner_optimizer", None), f"{path}/inner_optimizer"
    return entries


def _as_array(value: Any) -> Any:
    return value.numpy() if isinstance(value, keras.Variable) else value


def _flat(layers: Iterable[SavedVariables]) -> Variables:
    """A variable that two layers share trains once."""
    variables = (variable for layer in layers for variable in layer.variables)
    return list({object() if x is None else id(x): x for x in variables}.values())


def _slots(optimizer: keras.Optimizer, variables: Variables) -> list[OptimizerSlot]:
    """Those of such an optimizer for `variables`."""
    twin = unbuilt_twin(optimizer)
    # An optimizer names its variables after those that they are for. Muon also chooses its method by that name.
    kinds = [((), "") if x is None else (x.shape, x.path.replace("/", "_")) for x in variables]
    twin.build([keras.Variable("zeros", shape, name=f"of.{i}.{path}") for i, (shape, path) in enumerate(kinds)])
    slots, seen = [], dict[Any, int]()
    for slot in twin.variables:
        _, is_owned, rest = slot.name.partition("of.")
        number, _, role = rest.partition(".") if is_owned else ("", "", slot.name)
        # A wrapper and the optimizer in it both have an "iteration".
        seen[number, role] = seen.get((number, role), 0) + 1
        slots.append((int(number) if number else None, f"{role} {seen[number, role]}", tuple(slot.shape)))
    return slots


def _in_order(layers: list[SavedVariables], shapes: list[Shape | None]) -> list[SavedVariables] | None:
    """The layers in an order that gives those shapes. Where several would, the earlier layer of the list goes first."""
    classes = list(dict.fromkeys(layer.cls for layer in layers))
    queues = [sorted((x for x in layers if x.cls == cls), key=lambda layer: layer.number) for cls in classes]
    rank = {layer: index for index, layer in enumerate(layers)}
    # Each state has the count of layers taken from each class, the count of their variables, and the layers.
    pending: list[tuple[tuple[int, ...], int, list[SavedVariables]]] = [((0,) * len(queues), 0, [])]
    tried = set()
    while pending:
        counts, start, taken = pending.pop()
        if len(taken) == len(layers):
            return taken
        heads = [(queue[n], index) for index, (queue, n) in enumerate(zip(queues, counts, strict=True)) if queue[n:]]
        for layer, index in sorted(heads, key=lambda head: -rank[head[0]]):
            end, after = start + len(layer.variables), (*counts[:index], counts[index] + 1, *counts[index + 1 :])
            if shapes[start:end] == layer.shapes and after not in tried:
                tried.add(after)
                pending.append((after, end, [*taken, layer]))
    return None
