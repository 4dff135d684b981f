"""What a format's writer is given, and what it hands back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from keras import tree

from qat_plugin.errors import QATError
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.signature import BatchSizes, Input, Run, Shape
from qat_plugin.frontend.graph import Graph
from qat_plugin.frontend.history import maker
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.floats import why_float
from qat_plugin.planning.targets import TARGETS, Target


@dataclass(frozen=True)
class Job:
    graph: Graph
    inputs: list[Input]
    output_names: list[str]
    batch_sizes: BatchSizes | None
    float16: bool = False
    allow_fallback: bool = False
    int8_io: bool = False
    int8_weights: bool = False
    target: Target = TARGETS["tensorrt"]

    @classmethod
    def of(cls, graph: Graph, batch_size: Any, input_shape: Any, **options: Any) -> "Job":
        sizes = None if batch_size is None else BatchSizes.parse(batch_size)
        names = [maker(tensor).name for tensor in graph.inputs]
        shapes = _shapes(graph, names, input_shape)
        inputs = [
            Input(
                name, (sizes.fixed if sizes else None, *shape), "float32" if "float" in tensor.dtype else tensor.dtype
            )
            for name, shape, tensor in zip(names, shapes, graph.inputs, strict=True)
        ]
        return cls(graph, inputs, _output_names(graph, names), sizes, **options)

    def require_fixed_sizes(self, result: str = "An engine") -> None:
        if free := [spec.name for spec in self.inputs if None in spec.shape[1:]]:
            raise QATError(
                f"{result} needs fixed sizes, but {free} have free axes. Pass input_shape, as (224, 224, 3)."
            )


@dataclass(frozen=True)
class FloatFile:
    """The same network without quantization, in the same format and runtime."""

    size_bytes: int
    run: OpenFile


@dataclass
class Artifact:
    """A written file, described from the file itself."""

    integer_layers: list[str]
    # Why the runtime does a fully quantized layer in float all the same, by name.
    fallbacks: dict[str, str] = field(default_factory=dict)
    # Runs the file on flat inputs; None where this machine cannot.
    run: Run | None = None
    runtime: str = ""
    # Each activation quantizer's codes, by name and in the file's own layout, and then the outputs.
    run_codes: Callable[[Sequence[np.ndarray]], tuple[dict[str, np.ndarray], list[np.ndarray]]] | None = None
    # Milliseconds for one batch of these inputs.
    time: Callable[[Sequence[np.ndarray]], float] | None = None
    batch_sizes: BatchSizes | None = None
    details: dict[str, str] = field(default_factory=dict)
    not_checked: list[str] = field(default_factory=list)
    # For an integer runtime: the frozen graph that the file's codes must match, with its rounded biases.
    graph: Graph | None = None
    # The quantizers of that graph that the trained model lacks.
    added_quantizers: list[str] = field(default_factory=list)
    # By quantizer, how many steps a code may be off where the runtime's arithmetic is coarser than rounding.
    code_errors: dict[str, float] = field(default_factory=dict)
    float_file: Callable[[], FloatFile] | None = None

    def float_layers(self, graph: Graph) -> dict[str, str]:
        """The reason, by layer name."""
        integer = set(self.integer_layers)
        reasons = {
            node.name: "integer weights, float arithmetic" if isinstance(node.op, KernelWrapper) else why_float(node.op)
            for node in graph.layers()
            if node.op.weights and node.name not in integer
        }
        return reasons | self.fallbacks


def _shapes(graph: Graph, names: list[str], given: Any) -> list[Shape]:
    shapes = {name: tuple(tensor.shape[1:]) for name, tensor in zip(names, graph.inputs, strict=True)}
    if given is not None and not isinstance(given, Mapping):
        if len(names) > 1:
            raise QATError(f"The model has several inputs, so input_shape must be a dict with keys from {names}.")
        given = {names[0]: given}
    for name, shape in (given or {}).items():
        if name not in shapes:
            raise QATError(f"input_shape names {name!r}, but the model's inputs are {names}.")
        fits = isinstance(shape, Sequence) and len(shape) == len(shapes[name])
        if not fits or any(own not in (None, size) for own, size in zip(shapes[name], shape, strict=True)):
            raise QATError(f"input_shape {shape} does not fit {name!r}, which is {shapes[name]} less its batch axis.")
        shapes[name] = tuple(shape)
    return list(shapes.values())


def _output_names(graph: Graph, taken: list[str]) -> list[str]:
    """Dict keys where the model returns a dict, and otherwise Keras's output names."""
    paths = [path for path, _ in tree.flatten_with_path(graph.output_structure)]
    names: list[str] = []
    for index, path in enumerate(paths):
        if any(isinstance(part, str) for part in path):
            stem = "_".join(map(str, path))
        else:
            stem = graph.output_names[index] if graph.output_names else f"output_{index}"
        names.append(f"{stem}_{index}" if stem in names or stem in taken else stem)
    return names
