"""Keras traces other ops where it sees a GPU. An exported file must not depend on that."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from qat_plugin.frontend.copying import Copier
from qat_plugin.frontend.graph import Graph


def _all_layers(graph: Graph) -> list[Any]:
    return [layer for node in graph.layers() for layer in node.op._flatten_layers()]


def without_cudnn(copies: Graph) -> Graph:
    """Turn cuDNN off in these layers, in place. No converter has its recurrent op, and no CPU runs it."""
    for layer in _all_layers(copies):
        if hasattr(layer, "use_cudnn"):
            layer.use_cudnn = False
    return copies


def on_this_device(graph: Graph) -> Graph:
    """The graph with its variables on the current device. XLA cannot read those of another."""
    import tensorflow as tf

    copier = Copier()
    return graph.with_ops(lambda node: copier(node.op)) if len(tf.config.list_logical_devices()) > 1 else graph


@contextlib.contextmanager
def as_without_gpu(graph: Graph) -> Iterator[None]:
    """Compute on the CPU, and have Keras write channels-first layers in the form that runs there."""
    import tensorflow as tf

    backend = [module for name, module in sys.modules.items() if name.startswith("keras.src.backend.tensorflow.")]
    asking = [module for module in backend if "_cpu_only" in vars(module)]
    with contextlib.ExitStack() as stack:
        for module in asking:
            stack.enter_context(mock.patch.object(module, "_cpu_only", return_value=True))
        # Keras 3.12 has no such form, so there such a model stays on the GPU.
        if asking or all(getattr(layer, "data_format", "") != "channels_first" for layer in _all_layers(graph)):
            stack.enter_context(tf.device("CPU"))
        yield
