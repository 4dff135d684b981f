"""`strip`: the float model with the trained weights."""

from typing import Any

import keras

from qat_plugin.compiling.unfusing import fuse
from qat_plugin.frontend.composites import join
from qat_plugin.frontend.copying import Copier
from qat_plugin.frontend.graph import Node
from qat_plugin.frontend.rebuilding import rebuild
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.lookup import trace_quantized, without_quantization
from qat_plugin.layers.wrapper import KernelWrapper


def strip(qmodel: keras.Model) -> keras.Model:
    """A float model of stock layers, on copies of the trained weights.

    Below 8 bits those are the float weights that the trained codes stand for.
    """
    copier = Copier()

    def stock(node: Node) -> Any:
        cls = keras.layers.BatchNormalization if type(node.op) is ScheduledBatchNorm else None
        return copier(node.op, node.name, cls)

    quantized = trace_quantized(qmodel, "strip")
    graph = without_quantization(quantized).with_ops(stock)
    for node in quantized.layers():
        if isinstance(node.op, KernelWrapper):
            getattr(copier(node.op.layer), node.op.kernel_name).assign(node.op.float_kernel())
    return rebuild(join(fuse(graph)), stock_only=True)
