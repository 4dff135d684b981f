"""What a row of the table works with. All calls of a layer share what is made for it."""

from collections.abc import Callable, Hashable
from typing import Any

import keras

from qat_plugin.tracing.graph import Graph, Node, Part, Tensor, fresh_name

# Makes a layer of the given name.
MakeLayer = Callable[[str], keras.Layer]
# The role of a part that takes the whole's name, and the whole's role if that is itself a part.
LAST = ""


class PartBuilder:
    """Makes the parts for one call, `whole`. `shared` holds what was made for earlier calls of its layer."""

    def __init__(self, whole: Node, shared: dict[Hashable, Any], name_for: Callable[[str], str]) -> None:
        self.whole = whole
        self.roles: dict[keras.Layer, str] = {}
        self.nodes: list[Node] = []
        self._shared = shared
        self._name_for = name_for

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` gives, for all calls of the whole."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def layer(self, role: str, make: MakeLayer, variant: Hashable = None) -> keras.Layer:
        """The part with this role. Calls with another `variant`, such as another shape, get a layer of their own."""
        layer = self.once((role, variant), lambda: make(self._name_for(role)))
        self.roles[layer] = role
        return layer

    def add(self, role: str, layer: keras.Layer, argument: Any, result: Tensor, training: bool | None = None) -> Tensor:
        """Record a call of a part, in a graph that is already traced."""
        whole = self.whole
        part = whole.part if role == LAST else Part(whole.name, role)
        self.nodes.append(Node(layer.name, layer, (argument,), {}, [result], training, (*whole.parents, whole), part))
        return result


class WholeBuilder:
    """Makes the layers that the parts in `graph` were split from."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._made: dict[Any, keras.Layer] = {}
        self._taken = {node.name for node in graph.nodes}

    def layer(self, part: Node, make: Callable[[], keras.Layer]) -> keras.Layer:
        """The whole, for all calls of this part of it."""
        if part.op not in self._made:
            self._made[part.op] = make()
        return self._made[part.op]

    def is_made(self, part: Node) -> bool:
        return part.op in self._made

    def unused_name(self, wanted: str) -> str:
        """For a whole whose name none of its parts has kept."""
        return fresh_name(wanted, self._taken)

    def source(self, tensor: Tensor) -> Tensor:
        """The first input of the call that gives `tensor`."""
        return self.graph.producer[tensor].inputs[0]

    def reader(self, tensor: Tensor, role: str, whole: str) -> Node | None:
        """The part with this role in `whole` that reads `tensor`. A part that no output depends on is gone."""
        return next((node for node in self.graph.consumers[tensor] if node.whole_if(role) == whole), None)
