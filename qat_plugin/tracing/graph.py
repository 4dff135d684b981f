"""A model as a flat list of Keras calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import keras
from keras import KerasTensor as Tensor
from keras import tree

from qat_plugin.ir.dataflow import Dataflow
from qat_plugin.tracing.keras_private import has_history, maker, set_symbolic_mask, symbolic_mask
from qat_plugin.tracing.registry import Recorded


def is_tensor(value: Any) -> bool:
    """Whether it is a symbolic tensor or one of the back end's."""
    return isinstance(value, Tensor) or keras.ops.is_tensor(value)


def tensors_in(structure: Any) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(structure) if isinstance(leaf, Tensor)]


def results_in(structure: Any) -> list[Any]:
    """What a call returns, without the Nones, such as a cache that it was not given."""
    return [leaf for leaf in tree.flatten(structure) if leaf is not None]


def with_results(structure: Any, results: Sequence[Any]) -> Any:
    """The inverse of `results_in`."""
    remaining = iter(results)
    leaves = [None if leaf is None else next(remaining) for leaf in tree.flatten(structure)]
    return tree.pack_sequence_as(structure, leaves)


def substitute(structure: Any, values: dict[Tensor, Any]) -> Any:
    return tree.map_structure(lambda x: values.get(x, x) if isinstance(x, Tensor) else x, structure)


class StandInMask(Tensor):
    """Says that a tensor has a mask, which no node of the graph computes."""


def mask_of(tensor: Tensor) -> Tensor | None:
    return symbolic_mask(tensor)


def like(tensor: Tensor, masked: bool = False) -> Tensor:
    """A new tensor with the same shape and dtype, which remembers whether it carries a mask."""
    twin = Tensor(tensor.shape, dtype=tensor.dtype, sparse=tensor.sparse)
    if masked or mask_of(tensor) is not None:
        set_symbolic_mask(twin, StandInMask(tensor.shape[:-1], dtype="bool"))
    return twin


def stand_ins(structure: Any) -> Any:
    """The structure with a new tensor in the place of each one, even where the same tensor occurs twice."""
    return tree.map_structure(lambda x: like(x) if isinstance(x, Tensor) else x, structure)


def fresh_name(wanted: str, taken: set[str]) -> str:
    """`wanted`, or a variant of it that is not yet in `taken`, which gains it."""
    while wanted in taken:
        wanted += "_"
    taken.add(wanted)
    return wanted


class Part(NamedTuple):
    """For a layer that was split off another: the name of that whole layer, and the role of this part in it."""

    whole: str
    role: str


# The keyword under which a call gets its `KnownCall`.
KNOWN_CALL = "qat_known_call"


@dataclass(frozen=True)
class KnownCall:
    """Which call of a kept Functional model a node of Keras is, and the handler that quantizes it."""

    handler: Any
    path: tuple[str, ...]


@dataclass(eq=False)
class Node:
    """One call of a layer or of a `keras.ops` operation. Calls of the same layer share a name."""

    name: str
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Tensor] = field(default_factory=list)
    # The mode that the model's author fixed for this call; None follows the model's.
    training: bool | None = None
    # The calls of nested models and blocks that this one was lifted out of, outermost first.
    parents: tuple["Node", ...] = ()
    part: Part | None = None
    # What the quantized model that this call is from has recorded of its users' classes.
    declared: Recorded = field(default_factory=dict)
    # For a block or model that is quantized in place, and so stays in the quantized model.
    kept: "Kept | None" = None
    # For a call inside such a block: the key that identifies it there, from `BodyReader`.
    key: str = ""
    # There, how many calls of the same layer come before it. A kept block that is called several times has one too.
    call_number: int | None = None
    # For a call that a model has because it was cut from a kept one.
    known: KnownCall | None = None

    def whole_if(self, *roles: str) -> str | None:
        """The layer that this one was split from, if it has one of these roles in it."""
        return self.part.whole if self.part and self.part.role in roles else None

    @cached_property
    def inputs(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def reading(self, tensors: dict[Tensor, Tensor]) -> "Node":
        """The same call on other inputs."""
        args, kwargs = substitute((self.args, self.kwargs), tensors)
        return replace(self, args=args, kwargs=kwargs)


@dataclass
class Kept:
    body: "Graph"
    # The calls before the block. Its `call` may read results of theirs that its outputs do not need at inference.
    before: Sequence[Node] = ()


Visit = Callable[[Node, tuple[Any, ...], dict[str, Any]], Any]


class Graph(Dataflow[Node, Tensor]):
    # What the model's `fit` and `predict` do to their data first.
    preprocess: Callable[..., Any] | None = None
    # Whether its one output is known to be logits for a softmax.
    gives_logits = False

    def __init__(
        self, name: str, inputs: Any, outputs: Any, output_names: Sequence[str] | None, nodes: Sequence[Node]
    ) -> None:
        super().__init__(tree.flatten(inputs), results_in(outputs), nodes)
        self.name = name
        self.input_structure = inputs
        self.output_structure = outputs
        self.output_names = output_names

    def with_nodes(self, nodes: Sequence[Node], outputs: dict[Tensor, Tensor] | None = None) -> "Graph":
        structure = substitute(self.output_structure, outputs or {})
        graph = Graph(self.name, self.input_structure, structure, self.output_names, nodes)
        graph.preprocess, graph.gives_logits = self.preprocess, self.gives_logits
        return graph

    def with_ops(self, op_for: Callable[[Node], Any]) -> "Graph":
        """Swap each node's op. None drops the node, and its readers get its input."""
        nodes = []
        bypass: dict[Tensor, Tensor] = {}
        for node in self.nodes:
            if (op := op_for(node)) is None:
                bypass.update(zip(node.outputs, substitute(node.inputs, bypass), strict=False))
            else:
                nodes.append(replace(node.reading(bypass), op=op))
        return self.with_nodes(nodes, bypass)

    def layers(self) -> list[Node]:
        """The first call of each layer."""
        first: dict[int, Node] = {}
        for node in self.nodes:
            if isinstance(node.op, keras.Layer):
                first.setdefault(id(node.op), node)
        return list(first.values())

    def names(self) -> set[str]:
        """The names that a new layer must avoid."""
        makers = (maker(tensor) for tensor in self.inputs if has_history(tensor))
        inputs = (layer.name for layer in makers if layer is not None)
        return {*inputs, *(self.output_names or ()), *(node.name for node in self.nodes)}

    def run(self, inputs: Sequence[Any], visit: Visit) -> list[Any]:
        """Push flat `inputs`, symbolic or not, through the graph; `visit` computes each node."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            self.compute(node, values, visit)
        return [values[tensor] for tensor in self.outputs]

    def compute(self, node: Node, values: dict[Tensor, Any], visit: Visit) -> None:
        """Add the node's results to `values`, and drop those that no later node reads."""
        result = visit(node, *substitute((node.args, node.kwargs), values))
        values.update(zip(node.outputs, results_in(result), strict=True))
        for tensor in set(node.inputs):
            if self.consumers[tensor][-1] is node and not self.returns(tensor):
                del values[tensor]
