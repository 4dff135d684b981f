"""`strip`: the float model with the trained weights."""

from typing import Any

import keras

from qat_plugin.graph.composites import join
from qat_plugin.graph.copying import Copier
from qat_plugin.graph.ir import Node
from qat_plugin.graph.rebuilding import rebuild
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.lookup import trace_quantized, without_quantization
from qat_plugin.planning.unfusing import fuse


def strip(qmodel: keras.Model) -> keras.Model:
    """A float model of stock layers, on copies of the trained, unrounded weights."""
    copier = Copier()

    def stock(node: Node) -> Any:
        cls = keras.layers.BatchNormalization if type(node.op) is ScheduledBatchNorm else None
        return copier(node.op, node.name, cls)

    graph = without_quantization(trace_quantized(qmodel, "strip"))
    return rebuild(join(fuse(graph.with_ops(stock))), stock_only=True)
