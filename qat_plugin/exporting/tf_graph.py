"""Trace a frozen graph into one flat TensorFlow function with constant weights."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.wrap_function import function_from_graph_def
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Job
from qat_plugin.frontend.graph import Graph, Visit
from qat_plugin.frontend.recursion import deep_recursion


@contextlib.contextmanager
def _inlined_functions() -> Iterator[None]:
    """Keras wraps grouped and channels-first convolutions in XLA functions, which no converter looks into."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def constant_function(
    job: Job,
    graph: Graph,
    visit_with: Callable[[Sequence[Any]], Visit],
    extra_inputs: Sequence[tf.TensorSpec] = (),
    *,
    inline: bool = True,
    keep_erfc: bool = False,
) -> Any:
    """A function from the job's flat inputs, then `extra_inputs`, to its flat outputs.

    `visit_with` gets the extra inputs, and says how each node of `graph` is computed.
    """

    def compute(*tensors: Any) -> list[Any]:
        count = len(job.inputs)
        with _inlined_functions() if inline else contextlib.nullcontext():
            outputs = graph.run(tensors[:count], visit_with(tensors[count:]))
        return [tf.cast(output, tf.float32) if output.dtype.is_floating else output for output in outputs]

    specs = [tf.TensorSpec(spec.shape, spec.dtype, f"input_{i}") for i, spec in enumerate(job.inputs)]
    with deep_recursion():
        try:
            function = tf.function(compute, autograph=False).get_concrete_function(*specs, *extra_inputs)
        except (TypeError, ValueError) as error:
            raise QATError(
                f"The model cannot be traced on inputs of shape {[spec.shape for spec in job.inputs]}. If it "
                f"needs fixed sizes, pass batch_size or input_shape. TensorFlow says: {error}"
            ) from error
        _refuse_state(function)
        function = convert_variables_to_constants_v2(function, lower_control_flow=False, aggressive_inlining=inline)
        return function if keep_erfc else _without_erfc(function)


def _refuse_state(function: Any) -> None:
    for op in function.graph.get_operations():
        if op.type.startswith(("Assign", "LookupTable")):
            what = "reads a vocabulary table" if "Lookup" in op.type else "changes a seed, a state or a metric"
            raise QATError(
                f"Layer {op.name.partition('/')[0]!r} {what} at inference, which a frozen graph cannot hold. Export "
                "the model without that layer, or call freeze(qmodel).export(path) for Keras's own SavedModel."
            )


def _without_erfc(function: Any) -> Any:
    """TensorFlow now computes GELU with Erfc, where 2.17 used Erf. The converters know only that."""
    if all(op.type != "Erfc" for op in function.graph.get_operations()):
        return function
    graph_def = function.graph.as_graph_def()
    for node in [node for node in graph_def.node if node.op == "Erfc"]:
        dtype = node.attr["T"]
        erf = graph_def.node.add(name=f"{node.name}/erf", op="Erf", input=node.input, attr={"T": dtype})
        one = graph_def.node.add(name=f"{node.name}/one", op="Const", attr={"dtype": dtype})
        one.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1, dtype.type))
        node.op, node.input[:] = "Sub", [one.name, erf.name]
    return function_from_graph_def(graph_def, *([t.name for t in side] for side in (function.inputs, function.outputs)))
