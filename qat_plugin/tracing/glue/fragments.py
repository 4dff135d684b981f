"""A piece of a traced TensorFlow graph, as a function that can be saved."""

import base64
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from qat_plugin.errors import QATError
from qat_plugin.tracing.glue.tensorflow_op import definition_of
from qat_plugin.tracing.keras_private import in_safe_mode

# Ops that `definition_of` refuses for having state or no inputs, but that cannot reach code or files.
_HARMLESS = {"Const", "Placeholder", "RandomStandardNormal", "RandomUniform", "RandomUniformInt", "TruncatedNormal"}


class Fragment:
    """Its nodes are numbered, so two fragments that compute the same have the same `serialized` form."""

    def __init__(self, serialized: bytes, outputs: Sequence[str]) -> None:
        self.serialized, self.outputs = serialized, list(outputs)

    @classmethod
    def computing(cls, results: Sequence[Any], is_source: Callable[[Any], bool]) -> tuple["Fragment", list[Any]]:
        """The ops from which `results` follow, back to the tensors that `is_source` accepts, and those tensors."""
        import tensorflow as tf

        graph = results[0].graph
        graph_def = tf.compat.v1.GraphDef()
        captured = {inner.ref(): outer for outer, inner in graph.captures}
        names: dict[Any, str] = {}
        sources: list[Any] = []

        def name_of(tensor: Any) -> str:
            if tensor.ref() in names:
                return names[tensor.ref()]
            if is_source(tensor):
                node = graph_def.node.add(name=f"input_{len(sources)}", op="Placeholder")
                node.attr["dtype"].type = tensor.dtype.as_datatype_enum
                sources.append(tensor)
                return names.setdefault(tensor.ref(), f"{node.name}:0")
            operands = list(map(name_of, tensor.op.inputs))
            node = graph_def.node.add(name=f"op_{len(graph_def.node)}", op=tensor.op.type, input=operands)
            if tensor.ref() in captured:
                node.op = "Const"
                node.attr["dtype"].type = tensor.dtype.as_datatype_enum
                node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(captured[tensor.ref()].numpy()))
            else:
                for key, value in tensor.op.node_def.attr.items():
                    if not key.startswith("_"):
                        node.attr[key].CopyFrom(value)
            for index, output in enumerate(tensor.op.outputs):
                if output is tensor or not is_source(output):
                    names[output.ref()] = f"{node.name}:{index}"
            return names[tensor.ref()]

        outputs = list(map(name_of, results))
        attributes = (value for node in graph_def.node for value in node.attr.values())
        if any(value.HasField("func") or value.list.func for value in attributes):
            graph_def.library.CopyFrom(graph.as_graph_def().library)
        return cls(graph_def.SerializeToString(deterministic=True), outputs), sources

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        import tensorflow as tf

        # The import needs a graph, even where the user has functions run eagerly.
        function = self._function.get_concrete_function(*tensors) if tf.executing_eagerly() else self._function
        return list(function(*tensors))

    def evaluated(self, arrays: Sequence[Any]) -> list[Any]:
        import tensorflow as tf

        try:
            return [result.numpy() for result in self(list(map(tf.constant, arrays)))]
        except tf.errors.OpError as error:
            raise ValueError(error.message) from error

    def shape_for(self, specs: Sequence[Any]) -> list[int | None]:
        """The shape of the first result, for inputs of these specs."""
        return self._function.get_concrete_function(*specs).outputs[0].shape.as_list()

    @cached_property
    def valued_sources(self) -> set[int]:
        """The indices of the inputs whose values it reads, and not only their shapes."""
        import tensorflow as tf

        nodes = tf.compat.v1.GraphDef.FromString(self.serialized).node
        value_readers = (node for node in nodes if node.op not in ("Shape", "Size"))
        read = {name for node in value_readers for name in node.input}
        read.update(self.outputs)
        return {index for index in range(len(nodes)) if f"input_{index}:0" in read}

    @cached_property
    def reshapes_its_first_source(self) -> bool:
        """Whether that is all it does."""
        import tensorflow as tf

        last = tf.compat.v1.GraphDef.FromString(self.serialized).node[-1]
        is_a_reshape = last.op == "Reshape" and last.input[0] == "input_0:0"
        return is_a_reshape and self.outputs == [f"{last.name}:0"] and self.valued_sources == {0}

    @cached_property
    def _function(self) -> Any:
        """Imported anew for each set of shapes, so that the results' shapes follow."""
        import tensorflow as tf

        def glue(*tensors: Any) -> list[Any]:
            inputs = {f"input_{index}:0": tensor for index, tensor in enumerate(tensors)}
            graph_def = tf.compat.v1.GraphDef.FromString(self.serialized)
            return tf.graph_util.import_graph_def(graph_def, inputs, self.outputs, name="glue")

        return tf.function(glue, autograph=False)

    def get_config(self) -> dict[str, Any]:
        return {"graph": base64.b64encode(self.serialized).decode(), "outputs": self.outputs}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Fragment":
        import tensorflow as tf

        serialized = base64.b64decode(config["graph"])
        graph_def = tf.compat.v1.GraphDef.FromString(serialized)
        try:
            for op in {node.op for node in graph_def.node} - _HARMLESS:
                definition_of(op)
        except QATError as error:
            if in_safe_mode() is not False:
                raise QATError(
                    f"A block of this frozen model holds the TensorFlow op {op}, which may reach code, files or "
                    "state. If you trust the file, pass safe_mode=False."
                ) from error
        return cls(serialized, config["outputs"])
