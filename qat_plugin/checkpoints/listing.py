"""The layers of a weights file, and which of the model's each one is."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import keras

from qat_plugin.checkpoints.keys import Names, producer_of, stem_of, translation
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.keras_private import sublayers
from qat_plugin.tracing.saving import WeightsFile, layer_paths, without_fixed_mode

# Classes, as files spell them.
FROZEN = "frozen_quantizer"
_QUANTIZERS = "activation_quantizer", "skip_quantizer", FROZEN
_WRAPPERS = "quantized_layer", "integer_bias_layer"
_CARRIERS = "output_name", "identity"
_FIXED_MODE = "fixed_mode"


@dataclass(frozen=True)
class Listed:
    """A layer as a weights file lists it."""

    # Where Keras has it, and where it is without a `FixedMode` around it.
    place: str
    path: str
    name: str

    @property
    def cls(self) -> str:
        return stem_of(self.place.rpartition("/")[2])

    @property
    def number(self) -> int:
        return int(self.place.removeprefix(f"layers/{self.cls}").lstrip("_") or 0)

    @property
    def is_quantizer(self) -> bool:
        return self.cls in _QUANTIZERS

    @property
    def is_ours(self) -> bool:
        return self.cls in (*_QUANTIZERS, *_WRAPPERS)


def listing(names: dict[str, str]) -> list[Listed]:
    """`names` has each layer's name by its path, at any depth."""
    listed = []
    for place in (path for path in names if path.count("/") == 1):
        path = f"{place}/layer" if stem_of(place) == f"layers/{_FIXED_MODE}" else place
        # A layer that is called in two modes is saved once.
        listed += [Listed(place, path, names[path])] if path in names else []
    # A layer may have handed its name to one that only names an output.
    carriers = {each.name for each in listed if each.cls in _CARRIERS} & {x.name.removesuffix(".inner") for x in listed}
    displaced = {f"{name}.inner": name for name in carriers if any(x.name == f"{name}.inner" for x in listed)}
    kept = (each for each in listed if each.name not in displaced.values())
    return [Listed(each.place, each.path, displaced.get(each.name, each.name)) for each in kept]


def own_listing(model: keras.Model) -> dict[Listed, keras.Layer]:
    layers: dict[str, keras.Layer] = {}
    for layer, place in layer_paths(model).items():
        layers[place] = layer
        if (inner := without_fixed_mode(layer)) is not layer:
            layers[f"{place}/layer"] = inner
    return {each: layers[each.path] for each in listing({path: layer.name for path, layer in layers.items()})}


def has_same_layout(file: WeightsFile, model: keras.Model) -> bool:
    """Whether the file has the model's layers and quantizers in the model's places, under whatever names."""
    names, own = file.layer_names(), {each.place: each for each in own_listing(model)}
    places, paths = {path for path in names if path.count("/") == 1}, layer_paths(model)
    # Keras saves a layer once, so one that another holds too may be missing from its own place.
    held = {inner for layer in paths for inner in sublayers(layer)[1:]}
    if not {path for layer, path in paths.items() if layer not in held} <= places <= set(paths.values()):
        return False
    pairs = [(each, own[each.place]) for each in listing(names) if each.place in own]
    renamed = {old.name: new.name for old, new in pairs}
    producers = [(producer_of(old.name), producer_of(new.name)) for old, new in pairs if old.is_quantizer]
    return all(renamed[old] == new if old in renamed else stem_of(old) == stem_of(new) for old, new in producers)


def own_names(
    saved: list[Listed], with_values: Collection[Listed], model: keras.Model, source: Graph | None
) -> dict[str, str]:
    """From the file's names to the model's, in the way that finds the most layers and keeps them in order."""
    own = own_listing(model)
    wholes = {whole.name for node in (source.nodes if source else ()) for whole in node.parents}
    ops = {op.name for op in model.operations if not isinstance(op, keras.Layer)}
    sides = _names_in(saved), _names_in(own, ops | wholes)
    by_number = translation(*sides)
    # For layers that were renamed.
    at_place = {each.place: each.name for each in own}
    by_place = by_number | {x.name: at_place[x.place] for x in saved if x.place in at_place and not x.is_quantizer}
    known = {each.name for each in own} | wholes

    def merit(names: dict[str, str]) -> tuple[bool, int]:
        found = {names[each.name]: each for each in with_values if names.get(each.name) in known}
        return source is None or _keeps_order(found, source), len(found)

    return max(by_number, translation(*sides, same_names_first=True), by_place, key=merit)


def _keeps_order(found: dict[str, Listed], source: Graph) -> bool:
    """Keras numbers a layer after those of its class that it depends on, unless one of them is called twice."""
    calls = Counter(node.name for node in source.nodes)
    highest: dict[Node, dict[str, int]] = {}
    for node in source.nodes:
        before = highest[node] = {}
        for producer in filter(None, map(source.producer.get, node.inputs)):
            before |= {cls: max(number, before.get(cls, 0)) for cls, number in highest[producer].items()}
        if (saved := found.get(node.name)) and calls[node.name] == 1:
            if saved.number < before.get(saved.cls, 0):
                return False
            before[saved.cls] = saved.number
    return True


def _names_in(layers: Iterable[Listed], ops: Collection[str] = ()) -> Names:
    plain = {each.name for each in layers if not each.is_quantizer}
    return Names(plain, {producer_of(each.name) for each in layers if each.is_quantizer}, ops)
