"""A slice that only adds axes, as in `mask[:, None]`. A GPU lacks it, and so does the converter on free sizes."""

from typing import Any

import tensorflow as tf

from qat_plugin.exporting.tf_graph import with_graph


def with_axes_added_by_their_own_op(function: Any) -> Any:
    added = {op.name: _added_axes(op) for op in function.graph.get_operations()}
    found = {name: axes for name, axes in added.items() if axes}
    if not found:
        return function
    graph_def = function.graph.as_graph_def()
    for node in [node for node in graph_def.node if node.name in found]:
        name, source, dtype = node.name, node.input[0], node.attr["T"].type
        graph_def.node.remove(node)
        for axis in found[name]:
            place = graph_def.node.add(name=f"{name}/axis_{axis}", op="Const")
            place.attr["dtype"].type = tf.int32.as_datatype_enum
            place.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(axis, tf.int32))
            own = name if axis == found[name][-1] else f"{name}/with_{axis}"
            graph_def.node.add(name=own, op="ExpandDims", input=[source, place.name]).attr["T"].type = dtype
            source = own
    return with_graph(function, graph_def)


def _added_axes(op: Any) -> list[int]:
    """In rising order. Empty if the op does anything else."""
    if op.type != "StridedSlice" or op.outputs[0].shape.rank is None:
        return []
    new = op.get_attr("new_axis_mask")
    ellipsis = op.get_attr("ellipsis_mask")
    strides = tf.get_static_value(op.inputs[3])
    whole = op.get_attr("begin_mask") & op.get_attr("end_mask") & ~op.get_attr("shrink_axis_mask")
    if strides is None or (strides != 1).any() or new | ellipsis | whole != 2 ** len(strides) - 1:
        return []
    skipped = op.outputs[0].shape.rank - len(strides)
    places = [place for place in range(len(strides)) if new >> place & 1]
    return [place + skipped if 0 < ellipsis < 1 << place else place for place in places]
