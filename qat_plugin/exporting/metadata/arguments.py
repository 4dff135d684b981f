"""Check `class_names` and `preprocessing` against the model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qat_plugin.errors import QATError, some
from qat_plugin.exporting.metadata.content import Metadata
from qat_plugin.guard.parts import output_activation
from qat_plugin.preprocessing import SCALINGS, function_for, scaling_of
from qat_plugin.tracing.graph import Graph, Tensor

_IMAGE_RANK = 4
# What stands in for a free size when a function is tried.
_SOME_SIZE = 8


def metadata_for(graph: Graph, class_names: Any, preprocessing: Any) -> Metadata:
    metadata = Metadata() if class_names is None else _of_classes(graph, _as_texts(class_names))
    if preprocessing is None:
        return metadata
    function = function_for(preprocessing)
    index = _image_input(graph)
    tensor = graph.inputs[index]
    sizes = [size or _SOME_SIZE for size in tensor.shape[1:]] or [1]
    scaling = scaling_of(function, sizes)
    if scaling is None:
        raise QATError(
            "A file can state a preprocessing only as a mean and a deviation for each channel, in RGB or BGR order, "
            'and this function does something else. Make it part of the model and pass preprocessing="raw", or leave '
            "out preprocessing."
        )
    if "float" not in tensor.dtype and scaling != SCALINGS["raw"]:
        raise QATError(f'The model takes {tensor.dtype}, which scaled pixels are not. Pass preprocessing="raw".')
    return replace(metadata, scaling=scaling, input=index)


def _as_texts(class_names: Any) -> tuple[str, ...]:
    is_ordered = isinstance(class_names, Sequence) or getattr(class_names, "ndim", None) == 1
    if not is_ordered or isinstance(class_names, str | bytes):
        raise QATError(
            f"class_names is a list of names in the order of the model's outputs, but got {class_names!r:.80}."
        )
    try:
        return tuple((name if isinstance(name, bytes) else str(name).encode()).decode() for name in class_names)
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise QATError(f"The class name {error.object!r} is not valid in UTF-8. Rename it.") from error


def _of_classes(graph: Graph, names: tuple[str, ...]) -> Metadata:
    counts = [_score_count(tensor) for tensor in graph.outputs]
    fitting = [index for index, count in enumerate(counts) if count == len(names)]
    is_binary = not fitting and len(names) == 2
    if is_binary:
        fitting = [index for index, count in enumerate(counts) if count == 1]
    shapes = some([str(tensor.shape) for tensor in graph.outputs])
    if not fitting:
        raise QATError(
            f"class_names has {len(names)} names, but the model gives {shapes}. Give one name for each score on the "
            "last axis."
        )
    activations = {index: output_activation(graph, graph.outputs[index]) for index in fitting}
    if len(fitting) > 1:
        fitting = [index for index in fitting if activations[index]]
    if len(fitting) != 1:
        raise QATError(
            f"The {len(names)} class_names fit several of the outputs {shapes}. End only the one that has the classes "
            "in a softmax or a sigmoid, or leave out class_names."
        )
    (index,) = fitting
    threshold = 0.5 if activations[index] else 0.0
    return Metadata(names, index, threshold if is_binary else None)


def _score_count(tensor: Tensor) -> int | None:
    return tensor.shape[-1] if tensor.ndim > 1 and "float" in tensor.dtype else None


def _image_input(graph: Graph) -> int:
    if len(graph.inputs) == 1:
        return 0
    images = [index for index, tensor in enumerate(graph.inputs) if tensor.ndim == _IMAGE_RANK]
    if len(images) != 1:
        raise QATError(
            f"preprocessing describes one input, but the model has {len(graph.inputs)}, of which {len(images)} are "
            "images. Leave it out."
        )
    return images[0]
