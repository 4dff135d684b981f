"""Find our layers in a model."""

from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.layers.activation import ActivationQuantizer, Quantizer
from qat_plugin.layers.dormancy import MayBeDormant, is_dormant
from qat_plugin.layers.mends import Mend, Mendable
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.layers.wrapper import KernelWrapper, unwrapped
from qat_plugin.planning.support import Target
from qat_plugin.planning.targets import TENSORRT, target_named
from qat_plugin.tracing.adapters import restart_dead_adapters
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.importing import keeps_quantization
from qat_plugin.tracing.keras_private import sublayers


def layers_of(model: keras.Layer, kind: Any) -> list[Any]:
    """The layers of that class at any depth."""
    return [layer for layer in sublayers(model) if isinstance(layer, kind)]


def is_quantized(layer: Any) -> bool:
    return isinstance(layer, keras.Layer) and bool(layers_of(layer, KernelWrapper | Quantizer))


def has_ranges(qmodel: keras.Model) -> bool:
    return all(quantizer.has_range() for quantizer in layers_of(qmodel, ActivationQuantizer))


def dormant_layers(qmodel: keras.Model) -> list[Any]:
    """Those that calibration or training will wake."""
    return [layer for layer in layers_of(qmodel, MayBeDormant) if layer.awaits_waking]


def without_dormant(graph: Graph, keeps_mended: bool = False) -> Graph:
    dormant = {node.op for node in graph.nodes if is_dormant(node.op) and (node.op.awaits_waking or not keeps_mended)}
    if not dormant:
        return graph
    return graph.with_ops(lambda node: getattr(node.op, "layer", None) if node.op in dormant else node.op)


def mends_of(qmodel: keras.Model) -> dict[Any, Mend]:
    """By the layer."""
    return {layer: layer.mend for layer in layers_of(qmodel, Mendable) if layer.mend}


def forget_traces(qmodel: keras.Model) -> None:
    """For when a layer computes otherwise than it did."""
    for model in layers_of(qmodel, keras.Model):
        model.train_function = model.test_function = model.predict_function = None


def wake(qmodel: keras.Model, dormant: list[Any]) -> None:
    """From now on these layers round. The quantizers among them still need their ranges."""
    if dormant:
        forget_traces(qmodel)
    for layer in dormant:
        layer.set_dormant(False)
        # What it had before the file was loaded was for other weights.
        if isinstance(layer, ActivationQuantizer):
            layer.forget_range()
        elif isinstance(layer, QuantizedLayer):
            if layer.adaptive:
                layer.offset.assign(keras.ops.zeros_like(layer.offset))
            layer.fit_scales()


def wake_for_training(qmodel: keras.Model, is_forced: bool) -> None:
    """Only a run that is under way forces a new training step, and it may have frozen the ranges already."""
    if not is_forced:
        wake(qmodel, [layer for layer in dormant_layers(qmodel) if layer.trainable])
        for wrapper in layers_of(qmodel, QuantizedLayer):
            wrapper.review_pruning()
        restart_dead_adapters(qmodel)


def require_quantized(model: Any, caller: str) -> None:
    if not (isinstance(model, keras.Model) and is_quantized(model)):
        raise QATError(f"{caller} takes a model returned by qat_plugin.quantize(), but {model!r} is not quantized.")


def target_of(model: keras.Model) -> Target:
    """The target it was quantized for. Up to format 2, a model of quantized weights alone did not record it."""
    if layers_of(model, Quantizer):
        return target_of_quantizers(model)
    names = {wrapper.record.get("target", TENSORRT.name) for wrapper in layers_of(model, KernelWrapper)}
    return target_named(names.pop()) if len(names) == 1 else TENSORRT


def target_of_files(model: keras.Model) -> Target:
    """The target whose file formats the model can take. Kernels in blocks tie it to the one it was quantized for."""
    return target_of(model) if has_blocks(model) else target_of_quantizers(model)


def has_blocks(model: keras.Model) -> bool:
    return any(wrapper.block_size for wrapper in layers_of(model, KernelWrapper))


def target_of_quantizers(model: keras.Model | Graph) -> Target:
    """The target of its activation quantizers. A model that has none counts as one for the default target."""
    layers = [node.op for node in model.nodes] if isinstance(model, Graph) else sublayers(model)
    names = {layer.target for layer in layers if isinstance(layer, Quantizer)}
    if len(names) > 1:
        raise QATError(
            f"The parts of {model.name!r} were quantized for different targets: {', '.join(sorted(names))}. "
            "Give them one, with quantize(part, target=..., calibration_data=...)."
        )
    return target_named(names.pop()) if names else TENSORRT


def input_quantizer(graph: Graph, node: Node) -> Quantizer | None:
    """The quantizer whose integer values the node gets as its first input."""
    source = graph.producer.get(node.inputs[0])
    while source is not None and keeps_quantization(source):
        source = graph.producer.get(source.inputs[0])
    return source.op if source is not None and isinstance(source.op, Quantizer) else None


def without_quantization(graph: Graph) -> Graph:
    """The same layers, without wrappers and quantizers."""
    return graph.with_ops(lambda node: None if isinstance(node.op, Quantizer) else unwrapped(node.op))


def require_trainable(model: Any, caller: str) -> None:
    require_quantized(model, caller)
    if not layers_of(model, QuantizedLayer | ActivationQuantizer):
        raise QATError(f"{caller} takes the model from before freeze(): a frozen model's ranges are constants.")
