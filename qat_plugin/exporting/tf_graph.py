"""Trace ops into one flat TensorFlow function with constant weights."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.wrap_function import function_from_graph_def
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Job
from qat_plugin.ir.ops import CHANGES_STATE, READS_A_TABLE
from qat_plugin.ir.program import Instruction, Program, Shape
from qat_plugin.planning.refusals import cannot_be_frozen
from qat_plugin.process_settings import deep_recursion, tracing_functions

Compute = Callable[[Instruction, list[Any]], list[Any]]
# What a traced tensor raises for `x.numpy()` and for `np.asarray(x)`.
EAGER_ONLY_ERRORS = AttributeError, NotImplementedError


@contextlib.contextmanager
def tracing_errors(shapes: Sequence[Shape]) -> Iterator[None]:
    """`shapes` are those of the model's inputs."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise QATError(
            f"The model cannot be traced on inputs of shape {shapes}. If it needs fixed sizes, pass batch_size or "
            f"input_shape. TensorFlow says: {error}"
        ) from error
    except EAGER_ONLY_ERRORS as error:
        raise QATError(
            "The model cannot be traced. If a layer computes with NumPy, write it in keras.ops. TensorFlow says: "
            f"{error}"
        ) from error


def as_keras_does(node: Instruction, inputs: list[Any]) -> list[Any]:
    return node.op.call(*inputs)


def program_function(job: Job, program: Program, compute: Compute = as_keras_does, **options: bool) -> Any:
    """From the job's flat inputs to its flat outputs."""
    specs = [tf.TensorSpec(spec.shape, spec.dtype, f"input_{i}") for i, spec in enumerate(job.inputs)]
    return constant_function(job, lambda inputs: program.run(inputs, compute), specs, **options)


def constant_function(
    job: Job,
    compute: Callable[[Sequence[Any]], list[Any]],
    specs: Sequence[tf.TensorSpec],
    *,
    inline: bool = True,
    any_op: bool = False,
) -> Any:
    def traced(*inputs: Any) -> list[Any]:
        # Keras wraps grouped and channels-first convolutions in XLA functions, which no converter looks into.
        with tracing_functions(inline=inline):
            return [tf.cast(output, tf.float32) if output.dtype.is_floating else output for output in compute(inputs)]

    with deep_recursion():
        with tracing_errors([spec.shape for spec in job.inputs]):
            function = tf.function(traced, autograph=False).get_concrete_function(*specs)
        _refuse_state(function)
        function = convert_variables_to_constants_v2(function, lower_control_flow=False, aggressive_inlining=inline)
        return function if any_op else _in_common_ops(function)


def _refuse_state(function: Any) -> None:
    """`quantize` foresees the state of Keras's layers, but only the trace shows that of the user's own."""
    for op in function.graph.get_operations():
        if op.type.startswith(("Assign", "LookupTable")):
            state = READS_A_TABLE if "Lookup" in op.type else CHANGES_STATE
            raise QATError(cannot_be_frozen(op.name.partition("/")[0], state))


def _in_common_ops(function: Any) -> Any:
    """Replace Erfc, Expm1 and Log1p, which tf2onnx and TF-TRT lack. After 2.17, TensorFlow's GELU uses Erfc."""
    if all(op.type not in ("Erfc", "Expm1", "Log1p") for op in function.graph.get_operations()):
        return function
    graph_def = function.graph.as_graph_def()
    for node in [node for node in graph_def.node if node.op in ("Erfc", "Expm1", "Log1p")]:
        dtype = node.attr["T"]
        inner = graph_def.node.add(name=f"{node.name}/inner", input=node.input, attr={"T": dtype})
        one = graph_def.node.add(name=f"{node.name}/one", op="Const", attr={"dtype": dtype})
        one.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1, dtype.type))
        inner.op, node.op, node.input[:] = {
            "Erfc": ("Erf", "Sub", [one.name, inner.name]),
            "Expm1": ("Exp", "Sub", [inner.name, one.name]),
            "Log1p": ("AddV2", "Log", [inner.name]),
        }[node.op]
        if inner.op == "AddV2":
            inner.input.insert(1, one.name)
    return with_graph(function, graph_def)


def with_graph(function: Any, graph_def: Any) -> Any:
    """`graph_def` has the same names for the inputs and outputs."""
    inputs = [tensor.name for tensor in function.inputs]
    outputs = [tensor.name for tensor in function.outputs]
    return function_from_graph_def(graph_def, inputs, outputs)
