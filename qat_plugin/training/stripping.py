"""`strip`: the float model with the trained weights."""

from typing import Any

import keras

from qat_plugin.graph.composites import join
from qat_plugin.graph.copying import Copier
from qat_plugin.graph.ir import Node
from qat_plugin.graph.rebuilding import rebuild
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.lookup import trace_quantized
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.unfusing import fuse


def strip(qmodel: keras.Model) -> keras.Model:
    """A float model of stock layers, on copies of the trained, unrounded weights."""
    copier = Copier()

    def stock(node: Node) -> Any:
        if isinstance(node.op, Quantizer):
            return None
        op = node.op.layer if isinstance(node.op, KernelWrapper) else node.op
        return copier(op, node.name, keras.layers.BatchNormalization if type(op) is ScheduledBatchNorm else None)

    return rebuild(join(fuse(trace_quantized(qmodel, "strip").with_ops(stock))), stock_only=True)
