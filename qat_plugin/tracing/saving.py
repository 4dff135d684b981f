"""What Keras's files and clones do with a Functional model, and where that needs a hand."""

import contextlib
import functools
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import h5py
import keras

from qat_plugin.tracing.keras_private import class_in_files, current_path_in, switch_shard, unlocked, untrack
from qat_plugin.tracing.modes import FixedMode

# Keras does not export the class of its Functional models.
StockFunctional: Any = next(cls for cls in keras.Function.__subclasses__() if issubclass(cls, keras.Model))


def without_fixed_mode(layer: Any) -> Any:
    return layer.layer if type(layer) is FixedMode else layer


def tie_shared_layers(model: keras.Model) -> None:
    """Share again a layer that a `FixedMode` holds. The config has it twice, and only `.keras` loading merges it."""
    first: dict[tuple[str, type], keras.Layer] = {}
    for layer in sorted(model.layers, key=lambda layer: type(layer) is FixedMode):
        own = without_fixed_mode(layer)
        shared = first.setdefault((own.name, type(own)), own)
        if shared is not own:
            with unlocked(layer):
                untrack(layer, own)
                layer.layer = shared


def layer_paths(model: keras.Model) -> dict[keras.Layer, str]:
    """Where a weights file has each of the model's layers: they are numbered by class."""
    counts = Counter[str]()
    paths = {}
    for layer in model.layers:
        cls = class_in_files(type(layer))
        paths[layer] = f"layers/{cls}_{counts[cls]}" if counts[cls] else f"layers/{cls}"
        counts[cls] += 1
    return paths


def moved_path(path: str, moved: Mapping[str, str]) -> str | None:
    """Where a file has a path of a Functional model, given where it has the model's layers."""
    parts = path.split("/")
    starts = ("/".join(parts[:count]) for count in range(len(parts), 1, -1))
    if layer := next((start for start in starts if start in moved), None):
        return moved[layer] + path.removeprefix(layer)
    # Whatever the file has at a layer's own number is of another layer.
    return None if parts[0] == "layers" else path


class WeightsFile:
    """The whole file behind the `store` that Keras hands to a model. Paths start at that model."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._root = current_path_in(store)
        self._get = store.get

    def write(self, path: str, entries: Mapping[str, Any]) -> None:
        group = self._store.make(posixpath.join(self._root, path))
        for key, value in entries.items():
            group[key] = value

    def read(self, path: str) -> dict[str, Any]:
        return self._read(posixpath.join(self._root, path))

    def entry(self, path: str, key: str) -> Any:
        with self._without_redirection():
            return self._get(posixpath.join(self._root, path))[key][()]

    def keys(self, path: str) -> list[str]:
        """Those of `read`, without reading the values."""
        with self._without_redirection():
            return list(self._get(posixpath.join(self._root, path)).keys())

    def layer_names(self) -> dict[str, str]:
        """The name of each layer of the model, at any depth, by its path."""
        names: dict[str, str] = {}

        def note(path: str, group: Any) -> None:
            if path.endswith("/vars") and isinstance(group, h5py.Group):
                layer = f"layers/{path.removesuffix('/vars')}"
                # A layer that goes on in the next shard has its name only in the first.
                names[layer] = names.get(layer) or group.attrs.get("name", "")

        for layers in self._groups_of_layers():
            layers.visititems(note)
        return names

    def order_of_writing(self) -> list[str]:
        """The paths of the model's layers that have values. HDF5 lists them by name, but almost always appends."""
        ends: dict[str, tuple[int, int]] = {}

        def note(shard: int, path: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset):
                layer = f"layers/{path.partition('/')[0]}"
                end = shard, h5py.h5o.get_info(item.id).addr
                ends[layer] = max(end, ends.get(layer, end))

        for index, layers in enumerate(self._groups_of_layers()):
            layers.visititems(functools.partial(note, index))
        return sorted(ends, key=ends.__getitem__)

    def _groups_of_layers(self) -> Iterator[h5py.Group]:
        path = posixpath.join(self._root, "layers")
        return (shard[path] for shard in self._shards() if path in shard)

    def _shards(self) -> Iterator[h5py.File]:
        store = self._store
        if not hasattr(store, "sharding_config"):
            yield store.h5_file
            return
        names = keras.tree.flatten(list(store.sharding_config["weight_map"].values()))
        for name in sorted(set(names)):
            switch_shard(store, name)
            yield store.h5_file

    def serve(self, given: Mapping[str, dict[str, Any]], place_of: Callable[[str], str | None] = str) -> None:
        """For the rest of this load, Keras gets `given` by path, and any other path from its place in the file."""
        prefix = posixpath.join(self._root, "")

        def get(path: str) -> dict[str, Any]:
            if not path.startswith(prefix):
                return self._read(path)
            path = path.removeprefix(prefix)
            if path in given:
                return given[path]
            place = place_of(path)
            return {} if place is None else self.read(place)

        self._store.get = get

    def _read(self, path: str) -> dict[str, Any]:
        with self._without_redirection():
            group = self._get(path)
            return {key: group[key][()] for key in list(group.keys())}

    @contextlib.contextmanager
    def _without_redirection(self) -> Iterator[None]:
        """Suspend the redirection, because a sharded store calls its own `get` when it switches shards."""
        redirected, self._store.get = self._store.get, self._get
        try:
            yield
        finally:
            self._store.get = redirected
