"""TensorFlow's converter has no `Abs` or `Sign` of int64 values, as in the buckets of relative positions."""

from typing import Any

import tensorflow as tf

from qat_plugin.exporting.tf_graph import with_graph

_INT64 = tf.int64.as_datatype_enum


def with_signs_by_extremes(function: Any) -> Any:
    operations = function.graph.get_operations()
    found = {op.name for op in operations if op.type in ("Abs", "Sign") and op.outputs[0].dtype == tf.int64}
    if not found:
        return function
    graph_def = function.graph.as_graph_def()

    def add(op: str, name: str, *inputs: str) -> str:
        graph_def.node.add(name=name, op=op, input=inputs).attr["T"].type = _INT64
        return name

    def constant(name: str, value: int) -> str:
        node = graph_def.node.add(name=name, op="Const")
        node.attr["dtype"].type = _INT64
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.int64))
        return name

    for node in [node for node in graph_def.node if node.name in found]:
        name, x = node.name, node.input[0]
        if node.op == "Abs":
            node.input[:] = x, add("Neg", f"{name}/negative", x)
        else:
            at_most_one = add("Minimum", f"{name}/at_most_one", x, constant(f"{name}/one", 1))
            node.input[:] = at_most_one, constant(f"{name}/minus_one", -1)
        node.op = "Maximum"
    return with_graph(function, graph_def)
