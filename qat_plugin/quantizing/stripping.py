"""`strip`: the float model with the trained weights."""

from typing import Any

import keras

from qat_plugin.decompose.joining import join
from qat_plugin.decompose.old_formats import with_parts_of_old_formats
from qat_plugin.in_place.flat_view import kept_model, trace_quantized
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.lookup import without_quantization
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.tracing.adapters import set_kernel
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Node
from qat_plugin.tracing.keras_private import paths_for_torch
from qat_plugin.tracing.rebuilding import rebuild
from qat_plugin.tracing.tracer import trace


@paths_for_torch()
def strip(qmodel: keras.Model) -> keras.Model:
    """A float model of stock layers, on copies of the trained weights. Kept blocks and a kept class stay.

    Below 8 bits those are the float weights that the trained integer values stand for.
    """
    copier = Copier(in_float=True)

    def stock(node: Node) -> Any:
        cls = keras.layers.BatchNormalization if type(node.op) is ScheduledBatchNorm else None
        return copier(node.op, node.name, cls)

    quantized = trace_quantized(qmodel, "strip")
    if kept := kept_model(qmodel):
        stripped = copier(kept)
    else:
        graph = with_parts_of_old_formats(trace(qmodel))
        stripped = without_quantization(graph).with_ops(stock)
    for node in quantized.layers():
        if isinstance(node.op, KernelWrapper):
            set_kernel(copier(node.op.layer), node.op.kernel_name, node.op.float_kernel())
    return stripped if kept else rebuild(join(stripped), stock_only=True)
