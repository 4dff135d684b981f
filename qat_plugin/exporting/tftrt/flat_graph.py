"""A SavedModel as one GraphDef, and back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.wrap_function import function_from_graph_def
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Nesting
from qat_plugin.exporting.saved_model import save_function


@dataclass(frozen=True)
class FlatGraph:
    graph_def: Any
    # Tensor names, in the order of the flattened structures.
    inputs: list[str]
    outputs: list[str]
    input_structure: Any
    output_structure: Any

    @classmethod
    def load(cls, path: Path) -> "FlatGraph":
        serve = load_serve(path).concrete_functions[0]
        function = convert_variables_to_constants_v2(serve, lower_control_flow=False, aggressive_inlining=True)
        inputs, outputs = ([tensor.name for tensor in side] for side in (function.inputs, function.outputs))
        structures = serve.structured_input_signature[0][0], serve.structured_outputs
        return cls(function.graph.as_graph_def(), inputs, outputs, *structures)

    def function(self) -> Any:
        return function_from_graph_def(self.graph_def, self.inputs, self.outputs)

    def save(self, specs: list[tf.TensorSpec], output_names: list[str], path: Path) -> None:
        save_function(
            self.function(), specs, output_names, _nesting(self.input_structure), _nesting(self.output_structure), path
        )


def load_serve(path: Path) -> Any:
    try:
        return tf.saved_model.load(str(path)).serve
    except Exception as error:
        raise QATError(
            f"TensorFlow {tf.__version__} cannot load {path}: {error}. Copy the whole folder again; if an op is "
            "unknown, export with this version of TensorFlow."
        ) from error


def make_identity(node: Any, source: str) -> None:
    node.op, node.input[:] = "Identity", [source]
    for name in set(node.attr) - {"T"}:
        del node.attr[name]


def _nesting(structure: Any) -> Nesting:
    return Nesting(lambda flat: tf.nest.pack_sequence_as(structure, flat), tf.nest.flatten, True)
