"""`strip`: the float model with the trained weights."""

from typing import Any

import keras

from qat_plugin.compiling.unfusing import fuse
from qat_plugin.frontend.adapters import set_kernel
from qat_plugin.frontend.composites import join
from qat_plugin.frontend.copying import Copier
from qat_plugin.frontend.graph import Node
from qat_plugin.frontend.keras_private import paths_for_torch
from qat_plugin.frontend.rebuilding import rebuild
from qat_plugin.frontend.tracing import trace
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.flat_view import kept_model
from qat_plugin.layers.lookup import trace_quantized, without_quantization
from qat_plugin.layers.wrapper import KernelWrapper


@paths_for_torch()
def strip(qmodel: keras.Model) -> keras.Model:
    """A float model of stock layers, on copies of the trained weights. Kept blocks and a kept class stay.

    Below 8 bits those are the float weights that the trained integer values stand for.
    """
    copier = Copier(in_float=True)

    def stock(node: Node) -> Any:
        cls = keras.layers.BatchNormalization if type(node.op) is ScheduledBatchNorm else None
        return copier(node.op, node.name, cls)

    wrappers = [node.op for node in trace_quantized(qmodel, "strip").layers() if isinstance(node.op, KernelWrapper)]
    kept = kept_model(qmodel)
    stripped = copier(kept) if kept else without_quantization(trace(qmodel)).with_ops(stock)
    for wrapper in wrappers:
        set_kernel(copier(wrapper.layer), wrapper.kernel_name, wrapper.float_kernel())
    return stripped if kept else rebuild(join(fuse(stripped)), stock_only=True)
