"""The quantizer of a residual skip. A kernel reads the same tensor through another quantizer with fewer bits."""

import weakref
from collections import Counter
from typing import Any

from qat_plugin.errors import QATError
from qat_plugin.frontend.graph import Graph, Node
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.versioning import serializable


@serializable
class SkipQuantizer(ActivationQuantizer):
    """A weights file numbers layers by class. Having its own class, this one changes no other layer's number.

    So the file of a model whose skips shared the narrow quantizer still loads; the skip then copies that range.
    """

    # Weak, or Keras would save that layer inside this one.
    narrow: "weakref.ref[ActivationQuantizer] | None" = None

    def load_own_variables(self, store: Any) -> None:
        if list(store.keys()):
            super().load_own_variables(store)
        elif self.narrow and (narrow := self.narrow()):
            self.narrow_again()
            if narrow.has_range():
                self.set_step(narrow.step())
        else:
            raise QATError(
                "The file is of a model whose residual skips were not widened, and its layers may be in another "
                "order. Load it into quantize(model, Scheme(weight_bits=4, activation_bits=4))."
            )


def link_skips(graph: Graph, narrow_of: dict[SkipQuantizer, ActivationQuantizer]) -> None:
    """Let each skip copy its narrow quantizer, unless splitting the two may have moved that one in the file.

    Keras orders layers by their distance from the outputs, and equally distant ones in the order that it visits them.
    """
    distances: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        readers = [reader for tensor in node.outputs for reader in graph.consumers[tensor]]
        distances[node] = max((distances[reader] + 1 for reader in readers), default=0)
    crowd, distance = Counter(distances.values()), {id(node.op): count for node, count in distances.items()}
    for skip, narrow in narrow_of.items():
        # Further from the outputs than the skip, it is also loaded before it.
        if distance[id(narrow)] > distance[id(skip)] and crowd[distance[id(narrow)]] == 1:
            skip.narrow = weakref.ref(narrow)
