"""Compare a weights file with the model before Keras loads any layer, and load by key where the two differ."""

import contextlib
import posixpath
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras

from qat_plugin.checkpoints.blocks_by_key import BlocksByKey
from qat_plugin.checkpoints.by_key import KeyedLoad, warn_of_other_places
from qat_plugin.checkpoints.listing import has_same_layout, listing
from qat_plugin.layers.plans import (
    MARK,
    REMEDY,
    SETTINGS,
    Entry,
    OtherPlanError,
    decoded,
    encoded,
    require_same,
    require_same_target,
)
from qat_plugin.layers.saved_blocks import adopt_saved_blocks
from qat_plugin.layers.widening import Widenable
from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.handlers import HANDLER, handler_of, has_handlers
from qat_plugin.tracing.keras_private import current_path_in, members_in_files
from qat_plugin.tracing.saving import (
    WeightsFile,
    layer_paths,
    without_fixed_mode,
)

# An attribute of the store, which lasts for one load.
_SAME_UNDER = "qat_same_under"
_TAKES_FLAT_FILES: ContextVar[keras.Model | None] = ContextVar("takes_flat_files", default=None)


class FlatFile(BaseException):
    """The file is of a flattened model. It is no `Exception`, because Keras would catch that and load on."""


@contextlib.contextmanager
def stopping_at_a_flat_file(model: keras.Model | None) -> Iterator[None]:
    """In the block, a load into `model`, which keeps its class, may raise `FlatFile` before it changes anything."""
    token = _TAKES_FLAT_FILES.set(model)
    try:
        yield
    finally:
        _TAKES_FLAT_FILES.reset(token)


@dataclass(frozen=True)
class Origin:
    """What `quantize` made a model from."""

    graph: Graph
    # Tells a file of other settings from one that another release planned.
    settings: Entry


def write_keys(store: Any, model: keras.Model, origin: Origin | None) -> None:
    if _is_in_memory(store):
        return
    keys = {"order": list(layer_paths(model).values()), "settings": origin and origin.settings}
    # In an HDF5 group of its own, which a model of Keras's class ignores.
    WeightsFile(store).write(MARK, {"layers": encoded(_plan(model)), "keys": encoded([keys])})


def find_layers(store: Any, model: keras.Model, origin: Origin | None) -> None:
    """For a flat model."""
    if _is_in_memory(store):
        return
    file, root = WeightsFile(store), current_path_in(store)
    layers = _layers_with_weights(model)
    entries = file.read(MARK)
    saved = decoded(entries["layers"]) if entries else []
    (keys,) = decoded(entries["keys"]) if "keys" in entries else [{}]
    if len(saved) == len(layers):
        for layer, entry in zip(layers, saved, strict=True):
            adopt_saved_blocks(layer, entry)
    require_same_target(saved, _plan(model))
    is_same = has_same_layout(file, model)
    has_same_settings = _compared(keys.get("settings"), origin.settings if origin else None)
    # Another release may have planned the same settings otherwise, but a model that was loaded has the plan it had.
    if saved and (has_same_settings is False or (is_same and origin is None)):
        require_same(saved, _plan(model), [layer.name for layer in layers])
    is_same = is_same and saved in ([], _plan(model))
    kept = members_in_files(model) if has_handlers(model) else {}
    if is_same and kept and has_same_settings is not False:
        is_same = not BlocksByKey(file, kept, lambda path: path).differs
        if is_same:
            _note_as_same(store, root)
    if not is_same:
        load = KeyedLoad(file, model, origin.graph if origin else None, bool(has_same_settings))
        load.redirect(keys.get("order"), kept)


def find_quantizers(store: Any, model: keras.Model) -> None:
    """For a model that keeps its class."""
    if _is_in_memory(store) or _is_known_as_same(store):
        return
    file, root = WeightsFile(store), current_path_in(store)
    if MARK not in file.keys(HANDLER):
        is_flat = bool(file.keys(MARK)) or any(saved.is_ours for saved in listing(file.layer_names()))
        if is_flat and _TAKES_FLAT_FILES.get() is model:
            raise FlatFile
        if is_flat:
            raise OtherPlanError(f"The file is of a flattened model, as keep_class=False gives. {REMEDY}")
        # It is of a float model, and each quantized layer says so.
        return
    saved = decoded(file.entry(HANDLER, SETTINGS))[0] if SETTINGS in file.keys(HANDLER) else None
    has_same_settings = _compared(saved, handler_of(model).contents.settings.get(SETTINGS))
    # Where it is of other settings, each layer refuses what it cannot take.
    if has_same_settings is False:
        return
    blocks = BlocksByKey(file, members_in_files(model), lambda path: path)
    if not blocks.differs:
        _note_as_same(store, root)
        return
    given = blocks.entries(has_same_settings=bool(has_same_settings))
    given |= blocks.optimizer_entries()
    file.serve(given)
    warn_of_other_places(blocks.is_any_gone, blocks.dormant)


def _note_as_same(store: Any, root: str) -> None:
    """The file has the model at `root` as it is, so the models inside that need no comparison of their own."""
    setattr(store, _SAME_UNDER, posixpath.join(root, ""))


def _is_known_as_same(store: Any) -> bool:
    return hasattr(store, _SAME_UNDER) and current_path_in(store).startswith(getattr(store, _SAME_UNDER))


def _is_in_memory(store: Any) -> bool:
    """Then our own loader has it. In a load, a model around this one has found everything already."""
    return isinstance(store, dict)


def _compared(saved: Entry | None, own: Entry | None) -> bool | None:
    """None if one of them does not say."""
    return None if saved is None or own is None else saved == own


def _layers_with_weights(model: keras.Model) -> list[keras.Layer]:
    return [without_fixed_mode(layer) for layer in model.layers if layer.weights]


def _plan(model: keras.Model) -> list[Entry]:
    layers = _layers_with_weights(model)
    return [layer.planned() if isinstance(layer, Widenable) else {"class": type(layer).__name__} for layer in layers]
