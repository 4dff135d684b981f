"""Which tensors hold codes, in a runtime whose integer ops each round their result."""

from collections.abc import Callable, Container, Sequence

from keras import layers

from qat_plugin.frontend.graph import Graph, Node, Tensor
from qat_plugin.planning.ends import Ends
from qat_plugin.planning.forms import Form, clamp_of, form_of, norm_after, only_returned, stock_name
from qat_plugin.planning.roles import Role, role_of
from qat_plugin.planning.schemes import Scheme
from qat_plugin.planning.streams import FloatStreams
from qat_plugin.planning.targets import Target

_CAN_CLIP = (Form.KERNEL, Form.AFFINE, Form.BINARY)


class Results:
    """`forms` has the calls that run in integers, and `rounded` those of their results that need a quantizer."""

    def __init__(
        self,
        graph: Graph,
        schemes: dict[Node, Scheme | None],
        target: Target,
        ends: Ends,
        scores: set[Tensor],
        streams: FloatStreams,
        apart_from_norm: Container[str],
    ) -> None:
        self._streams, self._apart_from_norm = streams, apart_from_norm
        self.graph, self.target, self.ends = graph, target, ends
        self.forms: dict[Node, Form] = {}
        # Batch norms and clipping activations that the op before them does.
        self.fused: set[Node] = set()
        for node, scheme in schemes.items():
            form = form_of(node)
            if form is not None and self._is_integer(node, form, scheme, scores):
                self.forms[node] = form
                self._fuse(node, scheme)
        self.rounded = {node.outputs[0] for node in self.forms if self._rounds(node)}

    def keeps_grid(self, node: Node) -> bool:
        return self.target.averages_keep_grid and self.forms[node] is Form.BLEND

    def unfit(self) -> list[str]:
        def fits(node: Node) -> bool:
            last = getattr(node.op, "data_format", "") != "channels_first"
            plain = stock_name(node.op) and not stock_name(node.op).startswith(("Einsum", "Conv3D"))
            return node in self.forms and last and bool(plain)

        names = [node.name for node in self.graph.nodes if self.target.integer_only and not fits(node)]
        return list(dict.fromkeys(names))

    def widest_wanted(
        self, tensor: Tensor, wanted: Callable[[Node, Tensor], int], readers: Sequence[Node] | None = None
    ) -> int:
        """The most bits that a reader asks for, looking through the ops that only move codes."""
        if readers is None and any(tensor is output for output in self.graph.outputs):
            return 8
        return max(
            self.widest_wanted(node.outputs[0], wanted) if self.forms.get(node) is Form.MOVE else wanted(node, tensor)
            for node in readers or self.graph.consumers[tensor]
        )

    def _is_integer(self, node: Node, form: Form, scheme: Scheme | None, scores: set[Tensor]) -> bool:
        follows_integers = all(self.graph.producer.get(tensor) in self.forms for tensor in node.inputs)
        if node in self.fused or (follows_integers and (form is Form.MOVE or self._clips_a_result(node))):
            return True
        if scheme is None or not scheme.activation_bits:
            # Quantized weights on an input that is codes anyway make an integer kernel.
            return scheme is not None and form is Form.KERNEL and follows_integers
        if form is Form.KERNEL or self.target.integer_only:
            return True
        result = node.outputs[0]
        if node in self._streams.nodes or result in self._streams.tensors:
            return False
        # What is added on the way into a softmax may be a mask of -1e9.
        return follows_integers and bool(self.ends.after.get(result)) and result not in scores

    def _clips_a_result(self, node: Node) -> bool:
        source = self.graph.producer.get(node.inputs[0])
        if source is None or role_of(node.op) is not Role.ACTIVATION or clamp_of(node.op) is None:
            return False
        return self.graph.sole_consumer(node.inputs[0]) is node and self.forms.get(source) in _CAN_CLIP

    def _fuse(self, node: Node, scheme: Scheme | None) -> None:
        if self._clips_a_result(node):
            self.fused.add(node)
        elif node.name in self._apart_from_norm:
            return
        # A negative gamma flips the codes, and the lowest code of a full range has no negative.
        elif scheme and scheme.narrow_range and (norm := norm_after(self.graph, node, node.op)):
            self.fused.add(norm)

    def _rounds(self, node: Node) -> bool:
        result = node.outputs[0]
        reader = self.graph.sole_consumer(result)
        if self.forms[node] is Form.MOVE or reader in self.fused:
            return False
        # A chain of pointwise ops is one function of a code, which is rounded once.
        if reader and node not in self.fused and self.forms[node] is self.forms.get(reader) is Form.POINTWISE:
            return False
        if self.target.fixed_grid(node.op):
            # A loss needs finer probabilities than 1/256, so a model's last softmax is rounded only in the file.
            return not only_returned(self.graph, result)
        stays_float = not self.ends.after.get(result) or result in self._streams.tensors
        if not self.target.integer_only and stays_float and self._is_dense(node):
            return False
        # Rounding after a concatenation is rounding each part on one shared grid.
        return self.keeps_grid(node) or reader is None or self.forms.get(reader) is not Form.CONCATENATE

    def _is_dense(self, node: Node) -> bool:
        while node in self.fused:
            node = self.graph.producer[node.inputs[0]]
        return isinstance(node.op, layers.Dense | layers.EinsumDense)
