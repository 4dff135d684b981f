"""Pair the variables of a converted model with the values that Keras 2 stored."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import h5py
import keras
import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.files.keras2.graph import Converted
from qat_plugin.files.keras2.layers import keras3_name

WeightPairs = Iterable[tuple[keras.Variable, Any]]
# Values with the names of their Keras 2 variables, trainable ones first.
Named = list[tuple[str, Any]]


def assign_weights(root: Converted, pairs: WeightPairs) -> None:
    """Fill the model. A variable left at its random start is an error."""
    missing = {id(variable): variable for variable in root.layer.weights}
    for variable, value in pairs:
        if tuple(variable.shape) != value.shape:
            raise _mismatch(f"{variable.path} has shape {tuple(variable.shape)}, and its value {value.shape}")
        variable.assign(_read(variable.path, value))
        missing.pop(id(variable), None)
    if missing:
        raise _mismatch(f"there is no value for {next(iter(missing.values())).path}")
    for _, node in root.walk():
        if isinstance(node.layer, keras.layers.Normalization):
            node.layer.finalize_state()  # It computes with copies of its variables.


def weights_by_path(stored_at: Callable[[tuple[str, ...]], Named], root: Converted) -> WeightPairs:
    """`stored_at` gives a layer's values from the Keras 2 names that lead to it."""
    for path, node in root.walk():
        if not node.children and (node.layer.weights or node.mark):
            yield from _pair_named(node, stored_at(path))


def weights_in_h5(file: h5py.File, root: Converted) -> WeightPairs:
    """An `.h5` file has one flat list for each top-level layer, even if that is a whole model."""
    if not root.children:
        raise QATError("The file holds a subclassed model. Build it in code and call model.load_weights.")
    for node in root.children:
        if not (node.layer.weights or node.marked):
            continue
        group = file["model_weights"][node.name]
        named = [(keras3_name(name), group[name]) for name in _names(group, "weight_names")]
        if not (node.children and node.applied):
            yield from _pair_named(node, named)
            continue
        # tfmot's wrappers upset the order of a nested model's list, so go by the scope in each name.
        for _, leaf in node.walk():
            scopes = (f".{keras3_name(leaf.name)}", f".{leaf.layer.name}")
            if not leaf.children:
                own = [(name, value) for name, value in named if _scope_of(name).endswith(scopes)]
                yield from _pair_named(leaf, own)


def with_names_from_h5(file: h5py.File, model: dict[str, Any]) -> dict[str, Any]:
    """Up to Keras 2.2.2, the name of a Sequential in another is only in the list of the stored layers."""
    entries = model["config"]
    if not isinstance(entries, list):
        return model
    # Either list may begin with an input layer that the other lacks.
    names = [None, *_names(file["model_weights"], "layer_names")][-len(entries) :]
    return {**model, "config": [{**entry, "name": name} for entry, name in zip(entries, names, strict=True)]}


def _scope_of(variable_name: str) -> str:
    """With a dot before each of its parts."""
    return f".{variable_name}".rpartition(".")[0]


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
        yield from _stored_layer(_inside_wrapper(tree, node), node.layer)
        return
    branches = _branches_by_class(tree.get("layers", {}))
    for child in node.children:
        if id(child) not in seen:  # A shared layer is stored where it first appears.
            seen.add(id(child))
            branch = next(branches[_class_key(child.class_name)], {})
            yield from _stored_model(branch, child, seen)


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
                    of_its_class = branches[_class_key(type(item).__name__)]
                    pairs += _stored_layer(next(of_its_class, {}), item)
    inner = {id(variable) for variable, _ in pairs}
    own = [variable for variable in layer.weights if id(variable) not in inner]
    return [*pairs, *_pair(layer.name, own, _in_order(tree))]


def _inside_wrapper(tree: dict[str, Any], node: Converted) -> dict[str, Any]:
    """The branch as it would be without tfmot, whose wrapper takes over the weights that it quantizes."""
    if node.mark is None:
        return tree
    inner = tree.get("layer", {})
    if not node.mark.applied:
        return inner
    taken = _take_ranges(node, _in_order(tree))
    quantized_count = len(node.mark.weights or ())
    values = taken[len(taken) - quantized_count :] + _in_order(inner)
    return {**inner, "vars": {str(index): value for index, value in enumerate(values)}}


def _take_ranges(node: Converted, values: list[Any]) -> list[Any]:
    """Store a tfmot layer's ranges in its `Mark`, and return the other values, which are its weights.

    A wrapper's ranges follow its integer step counter; those of a `QuantizeLayer` are all that precedes it.
    """
    assert node.mark is not None
    counter = max((index for index, value in enumerate(values) if value.dtype.kind == "i"), default=None)
    if counter is None:
        raise _mismatch(f"the tfmot layer {node.name!r} has no stored ranges")
    weights, limits = values[:counter], values[counter + 1 :]
    if node.class_name == "QuantizeLayer":
        weights, limits = limits, weights
    learned = [quantizer for quantizer in node.mark.weights or () if not quantizer.fixed]
    if len(limits) % 2 or len(limits) < 2 * len(learned):
        raise QATError(
            f"The quantizers of {node.name!r} keep other variables than a min and a max, so their range is unknown. "
            "Copy the weights into the float model and quantize that."
        )
    node.mark.take_ranges([_read(node.name, limit) for limit in limits])
    return weights


def _pair_named(node: Converted, named: Named) -> WeightPairs:
    variables = _trainable_first(node)
    values = [value for _, value in named]
    if node.mark and node.mark.applied:
        values = _take_ranges(node, values)
        # tfmot's first wrapper class lists the kernel after the bias.
        wanted = [variable.name.removeprefix("depthwise_") for variable in variables]
        names = [re.split(r"[./]", name)[-1].split(":")[0].removeprefix("depthwise_") for name, _ in named]
        if sorted(names[: len(values)]) == sorted(set(wanted)):
            values = [values[names.index(name)] for name in wanted]
    return _pair(node.name, variables, values)


def _in_order(tree: dict[str, Any]) -> list[Any]:
    stored = tree.get("vars", {})
    return [stored[key] for key in sorted(stored, key=int)]


def _read(name: str, value: Any) -> np.ndarray:
    if isinstance(value, h5py.Dataset) and (value.external or value.is_virtual):
        raise QATError(f"The value of {name} lies in another file. Save the model again.")
    return np.asarray(value)


def _class_key(name: str) -> str:
    """The same for a class, such as `Conv2D`, and the branches named after it, such as `conv2d_3`."""
    return re.sub(r"_\d+$|_", "", name).lower()


def _branches_by_class(tree: dict[str, Any]) -> dict[str, Iterator[dict[str, Any]]]:
    groups = defaultdict(list)
    for name in sorted(tree, key=lambda name: (len(name), name)):  # So dense_2 comes before dense_10.
        groups[_class_key(name)].append(tree[name])
    return defaultdict(lambda: iter(()), {key: iter(branches) for key, branches in groups.items()})


def _names(group: h5py.Group, attribute: str) -> list[str]:
    """Keras 2 splits a list that exceeds HDF5's attribute size into numbered parts."""
    keys = [key for key in group.attrs if key.startswith(attribute)]
    names = [name for key in sorted(keys, key=lambda key: (len(key), key)) for name in group.attrs[key]]
    return [name.decode() if isinstance(name, bytes) else name for name in names]


def _trainable_first(node: Converted) -> list[keras.Variable]:
    trainable, frozen = _split_by_trainable(node)
    return list({id(variable): variable for variable in trainable + frozen}.values())


def _split_by_trainable(node: Converted) -> tuple[list[keras.Variable], list[keras.Variable]]:
    """As Keras 2 would split them: Keras 3 may order a model's layers differently."""
    if not node.children:
        return node.layer.trainable_weights, node.layer.non_trainable_weights
    parts = [_split_by_trainable(child) for child in node.children]
    trainable = [variable for variables, _ in parts for variable in variables]
    frozen = [variable for _, variables in parts for variable in variables]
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
