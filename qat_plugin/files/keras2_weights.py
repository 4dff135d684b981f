"""Pair the variables of a converted model with the values that Keras 2 stored."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import h5py
import keras
import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.files.keras2_graph import Converted

WeightPairs = Iterable[tuple[keras.Variable, Any]]


def assign_weights(root: Converted, pairs: WeightPairs) -> None:
    """Fill the model. A variable left at its random start is an error."""
    missing = {id(variable): variable for variable in root.layer.weights}
    for variable, value in pairs:
        if tuple(variable.shape) != value.shape:
            raise _mismatch(f"{variable.path} has shape {tuple(variable.shape)}, and its value {value.shape}")
        if isinstance(value, h5py.Dataset) and (value.external or value.is_virtual):
            raise QATError(f"The value of {variable.path} lies in another file. Save the model again.")
        variable.assign(np.asarray(value))
        missing.pop(id(variable), None)
    if missing:
        raise _mismatch(f"there is no value for {next(iter(missing.values())).path}")
    for _, node in root.walk():
        if isinstance(node.layer, keras.layers.Normalization):
            node.layer.finalize_state()  # It computes with copies of its variables.


def weights_by_path(arrays_at: Callable[[tuple[str, ...]], Sequence[Any]], root: Converted) -> WeightPairs:
    """`arrays_at` gives a layer's values, trainable ones first, from the Keras 2 names that lead to it."""
    for path, node in root.walk():
        if not node.children and node.layer.weights:
            yield from _pair(node.name, _trainable_first(node), arrays_at(path))


def weights_in_h5(file: h5py.File, root: Converted) -> WeightPairs:
    """An `.h5` file has one flat list for each top-level layer, even if that is a whole model."""
    if not root.children:
        raise QATError("The file holds a subclassed model. Build it in code and call model.load_weights.")
    for node in root.children:
        if node.layer.weights:
            group = file["model_weights"][node.name]
            yield from _pair(node.name, _trainable_first(node), [group[name] for name in _weight_names(group)])


def weights_in_archive(file: h5py.File, root: Converted) -> WeightPairs:
    """A `.keras` archive nests values by attribute name, and the items of a list by their class."""
    tree: dict[str, Any] = {}

    def add(path: str, item: Any) -> None:
        # Keras 2.13 has another name for the layers, and on Windows joins paths with backslashes.
        *parents, name = re.split(r"[/\\]", path.replace("_layer_checkpoint_dependencies", "layers"))
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch.setdefault(name, item if isinstance(item, h5py.Dataset) else {})

    file.visititems(add)
    return _stored_model(tree, root, set())


def _stored_model(tree: dict[str, Any], node: Converted, seen: set[int]) -> WeightPairs:
    if not node.children:
        yield from _stored_layer(tree, node.layer)
        return
    branches = _branches_by_class(tree.get("layers", {}))
    for child in node.children:
        if id(child) not in seen:  # A shared layer is stored where it first appears.
            seen.add(id(child))
            yield from _stored_model(next(branches[_class_key(child.class_name)], {}), child, seen)


def _stored_layer(tree: dict[str, Any], layer: keras.Layer) -> WeightPairs:
    pairs: list[tuple[keras.Variable, Any]] = []
    for attribute, branch in tree.items():
        held = getattr(layer, attribute, None)
        if isinstance(held, keras.Layer):
            pairs += _stored_layer(branch, held)
        elif isinstance(held, (list, tuple, dict)) and attribute != "vars":
            branches = _branches_by_class(branch)
            for item in held.values() if isinstance(held, dict) else held:
                if isinstance(item, keras.Layer):
                    pairs += _stored_layer(next(branches[_class_key(type(item).__name__)], {}), item)
    inner = {id(variable) for variable, _ in pairs}
    own = [variable for variable in layer.weights if id(variable) not in inner]
    stored = tree.get("vars", {})
    return [*pairs, *_pair(layer.name, own, [stored[key] for key in sorted(stored, key=int)])]


def _class_key(name: str) -> str:
    """The same for a class, such as `Conv2D`, and the branches named after it, such as `conv2d_3`."""
    return re.sub(r"_\d+$|_", "", name).lower()


def _branches_by_class(tree: dict[str, Any]) -> dict[str, Iterator[dict[str, Any]]]:
    groups = defaultdict(list)
    for name in sorted(tree, key=lambda name: (len(name), name)):  # So dense_2 comes before dense_10.
        groups[_class_key(name)].append(tree[name])
    return defaultdict(lambda: iter(()), {key: iter(branches) for key, branches in groups.items()})


def _weight_names(group: h5py.Group) -> list[str | bytes]:
    """Keras 2 splits a list that exceeds HDF5's attribute size into numbered parts."""
    keys = [key for key in group.attrs if key.startswith("weight_names")]
    return [name for key in sorted(keys, key=lambda key: (len(key), key)) for name in group.attrs[key]]


def _trainable_first(node: Converted) -> list[keras.Variable]:
    trainable, frozen = _split_by_trainable(node)
    return list({id(variable): variable for variable in trainable + frozen}.values())


def _split_by_trainable(node: Converted) -> tuple[list[keras.Variable], list[keras.Variable]]:
    """As Keras 2 would split them: Keras 3 may order a model's layers differently."""
    if not node.children:
        return node.layer.trainable_weights, node.layer.non_trainable_weights
    parts = [_split_by_trainable(child) for child in node.children]
    trainable, frozen = ([variable for part in parts for variable in part[side]] for side in (0, 1))
    return (trainable, frozen) if node.trainable else ([], trainable + frozen)


def _pair(name: str, variables: Sequence[keras.Variable], values: Sequence[Any]) -> WeightPairs:
    if len(variables) != len(values):
        raise _mismatch(f"the layer {name!r} has {len(variables)} weights, and {len(values)} are stored")
    return zip(variables, values, strict=True)


def _mismatch(detail: str) -> QATError:
    return QATError(
        f"The Keras 2 weights do not fit the Keras 3 model: {detail}. "
        "A class in custom_objects must create the same weights, in the same order, as the original."
    )
