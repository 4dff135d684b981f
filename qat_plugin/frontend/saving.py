"""What Keras's files and clones do with a Functional model, and where that needs a hand."""

import contextlib
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import keras

from qat_plugin.frontend.modes import FixedMode

# Keras does not export the class of its Functional models.
StockFunctional: Any = next(cls for cls in keras.Function.__subclasses__() if issubclass(cls, keras.Model))


def without_fixed_mode(layer: Any) -> Any:
    return layer.layer if type(layer) is FixedMode else layer


def calls_in_two_modes(model: keras.Model) -> bool:
    return len({(own.name, type(own)) for own in map(without_fixed_mode, model.layers)}) < len(model.layers)


def tie_shared_layers(model: keras.Model) -> None:
    """Share again a layer that is called in two modes. The config has it twice, and only `.keras` loading merges it."""
    first: dict[tuple[str, type], keras.Layer] = {}
    for layer in sorted(model.layers, key=lambda layer: type(layer) is FixedMode):
        own = without_fixed_mode(layer)
        if (shared := first.setdefault((own.name, type(own)), own)) is not own:
            layer._tracker.unlock()
            layer._tracker.untrack(own)
            layer.layer = shared


def layer_paths(model: keras.Model) -> dict[keras.Layer, str]:
    """Where a weights file has each of the model's layers: they are numbered by class."""
    counts, paths = Counter[str](), {}
    for layer in model.layers:
        paths[layer] = numbered_path(type(layer), counts[type(layer).__name__])
        counts[type(layer).__name__] += 1
    return paths


def numbered_path(cls: type, number: int) -> str:
    from keras.src.utils.naming import to_snake_case

    return f"layers/{to_snake_case(cls.__name__)}" + (f"_{number}" if number else "")


class WeightsFile:
    """The whole file behind the `store` that Keras hands to a model. Paths start at that model."""

    def __init__(self, store: Any) -> None:
        self._store, self._root, self._get = store, store._h5_entry_path, store.get

    def write(self, path: str, entries: Mapping[str, Any]) -> None:
        group = self._store.make(posixpath.join(self._root, path))
        for key, value in entries.items():
            group[key] = value

    def read(self, path: str) -> dict[str, Any]:
        return self._read(posixpath.join(self._root, path))

    def has(self, path: str) -> bool | None:
        """Whether a layer is there, even one without weights. None for shards, whose index lists only weights."""
        if hasattr(self._store, "sharding_config"):
            return None
        return posixpath.join(self._root, path) in self._store.h5_file

    def redirect(self, moved: Mapping[str, str], given: Mapping[str, dict[str, Any]]) -> None:
        """For the rest of this load, redirect paths as `moved` says, and serve those in `given` from that mapping."""
        prefix = posixpath.join(self._root, "")

        def get(path: str) -> dict[str, Any]:
            if not path.startswith(prefix):
                return self._read(path)
            if (path := path.removeprefix(prefix)) in given:
                return given[path]
            layer = "/".join(path.split("/")[:2])
            return self.read(moved.get(layer, layer) + path.removeprefix(layer))

        self._store.get = get

    def _read(self, path: str) -> dict[str, Any]:
        with self._undirected():
            group = self._get(path)
            return {key: group[key][()] for key in list(group.keys())}

    @contextlib.contextmanager
    def _undirected(self) -> Iterator[None]:
        """Suspend the redirection, because a sharded store calls its own `get` when it switches shards."""
        redirected, self._store.get = self._store.get, self._get
        try:
            yield
        finally:
            self._store.get = redirected


def entries_of(layer: keras.Layer, path: str) -> dict[str, dict[str, Any]]:
    """What a weights file gets of the layer and of those inside it, by path. Variables stand for their values."""
    from keras.src.saving.saving_lib import H5IOStore, _save_state

    entries: dict[str, dict[str, Any]] = {}
    store = mock.Mock(H5IOStore, make=lambda inner, **_: entries.setdefault(inner, {}))
    _save_state(layer, store, None, path, set())
    return entries
