"""Have TensorRT parse an ONNX model and build it. For a worker only."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.exporting.earlier_export import NETWORK_NAME
from qat_plugin.exporting.signature import BatchSizes, Input
from qat_plugin.exporting.tensorrt import precisions
from qat_plugin.exporting.tensorrt.toolkit import toolkit

DEFAULT_BATCH_SIZES = BatchSizes(1, 8, 32)
# By the name of an input, its `ranges`.
Ranges = Mapping[str, tuple[tuple[int, int, int], ...]]
# By the number format: its name in the log, and the first compute capability that has kernels for it.
_TYPES = {
    "INT8": (precisions.INT8, (0, 0)),
    "INT4": (precisions.INT4, (8, 0)),
    "FP8": (precisions.FP8, (8, 9)),
    "FP4": (precisions.FP4, (12, 0)),
}
_PRODUCTS = {"CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY", "EINSUM"}


@dataclass(frozen=True)
class Signature:
    inputs: list[Input]
    output_names: list[str]
    batch_sizes: BatchSizes


@dataclass(frozen=True)
class Product:
    """A convolution or matrix product whose two operands are quantized, or whose kernel is INT4."""

    tag: str
    name: str
    is_transposed: bool
    type: str = precisions.INT8


@dataclass(frozen=True)
class Built:
    content: bytes
    products: list[Product]
    # By tag, from the log.
    types: dict[str, str]
    # What made the engine slower than it could be.
    handicap: str
    # For each attention, by name, the type that its fused kernel reads. Empty if it has none.
    attentions: dict[str, str] = field(default_factory=dict)
    least_capability: tuple[int, int] = (0, 0)


class Network:
    def __init__(self, model: bytes | str, batch_sizes: BatchSizes | None, ranges: Ranges | None = None) -> None:
        """`model` is a file's content or its path."""
        tools = toolkit()
        self._definition = new_definition()
        # It owns the weights, so it must outlive the build.
        self._parser = tools.trt.OnnxParser(self._definition, tools.logger)
        parse = self._parser.parse_from_file if isinstance(model, str) else self._parser.parse
        is_read = parse(model)
        # First, since such blocks may be why the parser stopped.
        tools.require_block_sizes(_block_sizes(self._definition))
        if not is_read:
            shown = range(min(self._parser.num_errors, 3))
            reasons = "; ".join(str(self._parser.get_error(index)) for index in shown)
            raise QATError(
                f'TensorRT cannot read this ONNX model: {reasons}. It takes the whole file of format="onnx", from a '
                'model that was quantized with target="tensorrt".'
            )
        self._signature = signature_of(self._definition, batch_sizes, ranges)

    def signature(self) -> Signature:
        return self._signature

    def build(self) -> Built:
        return build(self._definition, self._signature)


def new_definition() -> Any:
    tools = toolkit()
    tools.logger.clear()
    definition = tools.builder.create_network(1 << int(tools.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    definition.name = NETWORK_NAME
    return definition


def signature_of(definition: Any, given: BatchSizes | None, ranges: Ranges | None = None) -> Signature:
    inputs = [
        Input(
            t.name,
            tuple(None if size < 0 else size for size in t.shape),
            np.dtype(toolkit().trt.nptype(t.dtype)).name,
            (ranges or {}).get(t.name, ()),
        )
        for t in map(definition.get_input, range(definition.num_inputs))
    ]
    if not (inputs and all(spec.shape for spec in inputs)):
        raise QATError("The ONNX model is empty, or has an input without a batch axis. Export and copy it again.")
    if free := [spec.name for spec in inputs if not spec.has_ranges]:
        raise QATError(f"An engine needs fixed sizes, but {free} have free axes. Export again with input_shape.")
    fixed = inputs[0].shape[0]
    sizes = given or (BatchSizes.parse(fixed) if fixed else DEFAULT_BATCH_SIZES)
    sizes.require_fit(fixed)
    return Signature(inputs, [definition.get_output(i).name for i in range(definition.num_outputs)], sizes)


def build(definition: Any, signature: Signature) -> Built:
    tools = toolkit()
    sizes = signature.batch_sizes
    products = _tag_products(definition)
    config = tools.builder.create_builder_config()
    # Only then do the log and the inspector tell each layer's types.
    config.profiling_verbosity = tools.trt.ProfilingVerbosity.DETAILED
    # The builder itself finds the kernels that are pruned 2:4, and this changes no weight.
    config.set_flag(tools.trt.BuilderFlag.SPARSE_WEIGHTS)
    layers = [definition.get_layer(index) for index in range(definition.num_layers)]
    least = max((_TYPES[kind][1] for kind in map(_type_of_qvalues, layers) if kind), default=(0, 0))
    tools.name_gpus(config, least)
    if free := [spec for spec in signature.inputs if None in spec.shape]:
        profile = tools.builder.create_optimization_profile()
        for spec in free:
            profile.set_shape(spec.name, *map(spec.sized, (sizes.smallest, sizes.usual, sizes.largest), range(3)))
        config.add_optimization_profile(profile)
    engine = tools.builder.build_serialized_network(definition, config)
    if engine is None:
        raise tools.failure("TensorRT could not build the engine")
    # TensorRT-RTX complains of a missing GPU, which it does not need.
    handicap = "" if tools.is_rtx else tools.remedy_for(" ".join(tools.logger.errors + tools.logger.warnings))
    fused = precisions.fused_attention(tools.logger.messages)
    matches = (precisions.ATTENTION.match(layer.name) for layer in layers if layer.type.name in _PRODUCTS)
    attentions = {match.string[match.end() :]: fused.get(match[0], "") for match in matches if match}
    return Built(bytes(engine), products, precisions.from_log(tools.logger.messages), handicap, attentions, least)


def _type_of_qvalues(layer: Any) -> str:
    """The type of the values that the layer dequantizes, or "" if it does not."""
    name = layer.get_input(0).dtype.name if layer.type.name == "DEQUANTIZE" else ""
    return name if name in _TYPES else ""


def _block_sizes(definition: Any) -> dict[str, int]:
    """For each kernel in INT4 blocks, by the name of the op that reads it."""
    layers = [definition.get_layer(index) for index in range(definition.num_layers)]
    readers = {x.name: layer for layer in layers for x in map(layer.get_input, range(layer.num_inputs)) if x}
    sizes = {}
    for layer in layers:
        if _type_of_qvalues(layer) != "INT4":
            continue
        qvalues, scales = (tuple(layer.get_input(index).shape) for index in range(2))
        # A scale for each channel, or one in all, has fewer axes.
        if len(scales) == len(qvalues):
            reader = layer
            while reader.type.name not in {*_PRODUCTS, "GATHER"} and reader.get_output(0).name in readers:
                reader = readers[reader.get_output(0).name]
            sizes[precisions.TAG.sub("", reader.name)] = math.prod(qvalues) // math.prod(scales)
    return sizes


def _tag_products(definition: Any) -> list[Product]:
    """The quantized products. Our ONNX writer has tagged their names, and any untagged ones get a tag here."""
    layers = [definition.get_layer(index) for index in range(definition.num_layers)]
    producers = {layer.get_output(i).name: layer for layer in layers for i in range(layer.num_outputs)}

    def quantized_type(tensor: Any) -> str:
        layer = tensor and producers.get(tensor.name)
        if layer and layer.type.name in ("SHUFFLE", "SQUEEZE", "UNSQUEEZE"):
            return quantized_type(layer.get_input(0))
        return _type_of_qvalues(layer) if layer else ""

    taken = {tag for layer in layers for tag in precisions.TAG.findall(layer.name)}
    tags = (f"qat/weighted_{number}/" for number in itertools.count())
    fresh = (tag for tag in tags if tag not in taken)
    products = []
    for layer in layers:
        operands = [layer.get_input(index) for index in range(min(layer.num_inputs, 2))]
        is_product = layer.type.name in _PRODUCTS and len(operands) == 2
        kinds = list(map(quantized_type, operands)) if is_product else [""]
        if (all(kinds) or kinds[-1] == "INT4") and not precisions.ATTENTION_PART.match(layer.name):
            if not precisions.TAG.match(layer.name):
                layer.name = layer.metadata = next(fresh) + layer.name
            tag = precisions.TAG.findall(layer.name)[0]
            is_transposed = layer.type.name == "DECONVOLUTION"
            type_name, _ = _TYPES[kinds[0] or kinds[1]]
            products.append(Product(tag, layer.name.removeprefix(tag), is_transposed, type_name))
    return products
