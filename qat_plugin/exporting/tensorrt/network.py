"""Have TensorRT parse an ONNX model and build it. For a worker only."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.exporting.signature import BatchSizes, Input
from qat_plugin.exporting.tensorrt import precisions
from qat_plugin.exporting.tensorrt.toolkit import toolkit

DEFAULT_BATCH_SIZES = BatchSizes(1, 8, 32)
_PRODUCTS = {"CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY", "EINSUM"}


@dataclass(frozen=True)
class Signature:
    inputs: list[Input]
    output_names: list[str]
    batch_sizes: BatchSizes


@dataclass(frozen=True)
class Product:
    """A convolution or matrix product whose two operands are quantized."""

    tag: str
    name: str
    is_transposed: bool


@dataclass(frozen=True)
class Built:
    content: bytes
    products: list[Product]
    # By tag, from the log.
    types: dict[str, str]
    # What made the engine slower than it could be.
    handicap: str


class Network:
    def __init__(self, model: bytes, batch_sizes: BatchSizes | None) -> None:
        tools = toolkit()
        self._definition = new_definition()
        # It owns the weights, so it must outlive the build.
        self._parser = tools.trt.OnnxParser(self._definition, tools.logger)
        if not self._parser.parse(model):
            reasons = "; ".join(str(self._parser.get_error(i)) for i in range(min(self._parser.num_errors, 3)))
            raise QATError(
                f'TensorRT cannot read this ONNX model: {reasons}. It takes the whole file of format="onnx", from a '
                'model that was quantized with target="tensorrt".'
            )
        self._signature = signature_of(self._definition, batch_sizes)

    def signature(self) -> Signature:
        return self._signature

    def build(self) -> Built:
        return build(self._definition, self._signature)


def new_definition() -> Any:
    tools = toolkit()
    tools.logger.clear()
    return tools.builder.create_network(1 << int(tools.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))


def signature_of(definition: Any, given: BatchSizes | None) -> Signature:
    inputs = [
        Input(
            t.name, tuple(None if size < 0 else size for size in t.shape), np.dtype(toolkit().trt.nptype(t.dtype)).name
        )
        for t in map(definition.get_input, range(definition.num_inputs))
    ]
    if not (inputs and all(spec.shape for spec in inputs)):
        raise QATError("The ONNX model is empty, or has an input without a batch axis. Export and copy it again.")
    if free := [spec.name for spec in inputs if None in spec.shape[1:]]:
        raise QATError(f"An engine needs fixed sizes, but {free} have free axes. Export again with input_shape.")
    fixed = inputs[0].shape[0]
    sizes = given or (BatchSizes.parse(fixed) if fixed else DEFAULT_BATCH_SIZES)
    sizes.require_fit(fixed)
    return Signature(inputs, [definition.get_output(i).name for i in range(definition.num_outputs)], sizes)


def build(definition: Any, signature: Signature) -> Built:
    tools, sizes = toolkit(), signature.batch_sizes
    products = _tag_products(definition)
    config = tools.builder.create_builder_config()
    # Only then do the log and the inspector tell each layer's types.
    config.profiling_verbosity = tools.trt.ProfilingVerbosity.DETAILED
    if free := [spec for spec in signature.inputs if spec.shape[0] is None]:
        profile = tools.builder.create_optimization_profile()
        for spec in free:
            profile.set_shape(spec.name, *((n, *spec.shape[1:]) for n in (sizes.smallest, sizes.usual, sizes.largest)))
        config.add_optimization_profile(profile)
    engine = tools.builder.build_serialized_network(definition, config)
    if engine is None:
        raise tools.failure("TensorRT could not build the engine")
    # TensorRT-RTX complains of a missing GPU, which it does not need.
    handicap = "" if tools.is_rtx else tools.remedy_for(" ".join(tools.logger.errors + tools.logger.warnings))
    return Built(bytes(engine), products, precisions.from_log(tools.logger.messages), handicap)


def _tag_products(definition: Any) -> list[Product]:
    """Our ONNX writer tags each one's name. Others get their tag here."""
    layers = [definition.get_layer(index) for index in range(definition.num_layers)]
    producers = {layer.get_output(i).name: layer for layer in layers for i in range(layer.num_outputs)}

    def is_quantized(tensor: Any) -> bool:
        layer = producers.get(tensor.name)
        if layer is not None and layer.type.name in ("SHUFFLE", "SQUEEZE", "UNSQUEEZE"):
            return is_quantized(layer.get_input(0))
        return layer is not None and layer.type.name == "DEQUANTIZE"

    taken = {tag for layer in layers for tag in precisions.TAG.findall(layer.name)}
    fresh = (tag for number in itertools.count() if (tag := f"qat/weighted_{number}/") not in taken)
    products = []
    for layer in layers:
        operands = [layer.get_input(index) for index in range(min(layer.num_inputs, 2))]
        if layer.type.name in _PRODUCTS and len(operands) == 2 and all(t and is_quantized(t) for t in operands):
            if not precisions.TAG.match(layer.name):
                layer.name = layer.metadata = next(fresh) + layer.name
            tag = precisions.TAG.findall(layer.name)[0]
            products.append(Product(tag, layer.name.removeprefix(tag), layer.type.name == "DECONVOLUTION"))
    return products
