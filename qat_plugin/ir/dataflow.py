"""Who writes and who reads each tensor of a graph."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

# Anything with lists of tensors in `inputs` and `outputs`.
NodeT = TypeVar("NodeT", bound=Any)
TensorT = TypeVar("TensorT")


class Dataflow(Generic[NodeT, TensorT]):
    """Nodes in the order of execution, less those that no output depends on."""

    def __init__(self, inputs: Sequence[TensorT], outputs: Sequence[TensorT], nodes: Sequence[NodeT]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.nodes: list[NodeT] = []
        self.producer: dict[TensorT, NodeT] = {}
        self.consumers: dict[TensorT, list[NodeT]] = defaultdict(list)
        needed = set(outputs)
        for node in reversed(nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                self.nodes.append(node)
        self.nodes.reverse()
        for node in self.nodes:
            self.producer.update(dict.fromkeys(node.outputs, node))
            for tensor in dict.fromkeys(node.inputs):
                self.consumers[tensor].append(node)

    def returns(self, tensor: TensorT) -> bool:
        return any(tensor is output for output in self.outputs)

    def sole_consumer(self, tensor: TensorT) -> NodeT | None:
        """The only reader of `tensor`, if the model does not also return it."""
        readers = self.consumers[tensor]
        return readers[0] if len(readers) == 1 and not self.returns(tensor) else None
