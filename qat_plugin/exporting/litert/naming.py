"""Which layer each op of a file belongs to, and a name for every tensor: OpenVINO needs one, and Vela reports by it."""

from collections.abc import Mapping, Sequence
from typing import Any


def layers_of_tensors(graph: Any, known: Mapping[Any, str]) -> list[str]:
    """A tensor that the converter made belongs to the layer that reads it."""
    layers = [known.get(tensor, "") for tensor in graph.tensors]
    for op in reversed(graph.operators):
        layer = next(filter(None, (layers[index] for index in op.outputs)), "")
        for index in (*op.inputs, *op.outputs):
            if index >= 0:
                layers[index] = layers[index] or layer
    return layers


def name_tensors(graphs: Sequence[Any], layers: Mapping[Any, str]) -> None:
    """Give each tensor a unique name. The file's inputs and outputs keep theirs."""
    main = graphs[0]
    ends = {main.tensors[index] for index in (*main.inputs, *main.outputs)}
    taken = {tensor.name for tensor in ends}
    for graph in graphs:
        for tensor, layer in zip(graph.tensors, layers_of_tensors(graph, layers), strict=True):
            if tensor not in ends:
                # The converter's names, which are bytes, are dropped: they list the paths of all fused ops.
                name = tensor.name if isinstance(tensor.name, str) else None
                while name is None or name in taken:
                    name = f"{name or layer}/{len(taken)}"
                taken.add(name)
                tensor.name = name
