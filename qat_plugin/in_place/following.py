"""Keep what is quantized in place true to the attributes of its layer, which the user may set at any time."""

import inspect
from collections.abc import Collection, Iterable
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.layers.wrapper import unwrapped
from qat_plugin.tracing.blocks import Untraceable
from qat_plugin.tracing.bodies import Body, BodyReader, is_glue
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.handlers import own_class
from qat_plugin.tracing.registry import is_from


def traced_again(block: keras.Layer, bodies: list[Body], glue: Collection[str], changed: list[str]) -> list[Body]:
    """`glue` has the keys of the glue that has quantizers."""
    read, fresh = BodyReader(), []
    for body in bodies:
        if body.signature is None:
            fresh.append(body)
            continue
        try:
            again = read(Node(block.name, block, body.signature.args, body.signature.kwargs))
        except Untraceable as reason:
            raise _refusal(block, changed, f"it cannot be traced now, because {reason}") from reason
        if not _suits_the_quantizers(body.graph, again.graph, glue):
            raise _refusal(block, changed, "it now makes other calls than those that were quantized")
        fresh.append(again)
    return fresh


def _suits_the_quantizers(old: Graph, new: Graph, glue: Collection[str]) -> bool:
    """A layer may be called more or less often. Glue may be added, unless that renumbers the glue with quantizers."""
    known = {node.key for node in old.nodes if glue}
    kinds = {key.rpartition("_")[0] for key in glue}

    def calls(graph: Graph) -> list[Any]:
        keyed = [node for node in graph.nodes if node.key]
        fixed = (node for node in keyed if not is_glue(node.key) or node.key in known or _kind(node) in kinds)
        return list(dict.fromkeys(node.key if is_glue(node.key) else id(node.op) for node in fixed))

    return calls(old) == calls(new)


def _kind(node: Node) -> str:
    return node.key.rpartition("_")[0]


def hand_to_parts(layer: keras.Layer, parts: Iterable[Any], changed: list[str]) -> None:
    """A number such as a momentum goes to the copy that runs for the layer. Anything else would need a new plan."""
    copies = [part for part in map(unwrapped, parts) if isinstance(part, own_class(type(layer)))]
    for name in (name for name in changed if _is_the_users(layer, name)):
        value = getattr(layer, name, None)
        if not (copies and any(isinstance(getattr(each, name, None), float) for each in (layer, *copies))):
            raise _refusal(layer, [name], "its quantizers were placed for the earlier value")
        for copy in copies:
            setattr(copy, name, value)


def _is_the_users(layer: keras.Layer, name: str) -> bool:
    """Keras's layers also note things for themselves, as they run or load. Their settings are their arguments."""
    classes: list[Any] = [cls for cls in own_class(type(layer)).__mro__ if issubclass(cls, keras.Layer)]
    if name.startswith("lora_"):
        # The call itself refuses late adapters, with their own remedy.
        return False
    if any(name in inspect.signature(cls.__init__).parameters for cls in classes):
        return True
    return not (name.startswith("_") or is_from("keras", type(layer).call) or is_from("keras_hub", type(layer).call))


def _refusal(layer: keras.Layer, changed: list[str], cause: str) -> QATError:
    return QATError(
        f"{', '.join(changed)} of {layer.name!r} changed after quantize, and {cause}. Set it back. Then make the "
        "change on strip(qmodel), and quantize that."
    )
