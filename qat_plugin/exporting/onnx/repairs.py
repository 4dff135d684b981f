"""Put right what tf2onnx converts wrongly at odd sizes, and for negative integers."""

from typing import Any

import numpy as np
import tensorflow as tf
from tf2onnx.utils import make_name

_CENTRES = "tf_half_pixel_for_nn"
_SIGNED = tf.int32.as_datatype_enum, tf.int64.as_datatype_enum


def prepare(graph_def: Any) -> None:
    _keep_pads_apart(graph_def)
    for node in [node for node in graph_def.node if node.op in ("FloorDiv", "FloorMod")]:
        if node.attr["T"].type in _SIGNED:
            _round_down(graph_def, node)


def _round_down(graph_def: Any, node: Any) -> None:
    """tf2onnx divides integers towards zero. This form gives the same whichever way its divisions round."""
    dividend, divisor = node.input[:2]

    def add(op: str, *inputs: str) -> str:
        name = f"{node.name}/{op}_{len(graph_def.node)}"
        return graph_def.node.add(name=name, op=op, input=inputs, attr={"T": node.attr["T"]}).name

    shifted = add("AddV2", add("FloorMod", dividend, divisor), divisor)
    node.input[0] = shifted if node.op == "FloorMod" else add("Sub", dividend, add("FloorMod", shifted, divisor))


def _keep_pads_apart(graph_def: Any) -> None:
    """tf2onnx would put a Pad's widths in the place of a dilated convolution's own, unless a node is in between."""
    pads = {node.name for node in graph_def.node if node.op == "Pad"}
    for node in [node for node in graph_def.node if node.op == "SpaceToBatchND" and node.input[0] in pads]:
        name = f"{node.name}/padded"
        graph_def.node.add(name=name, op="Identity", input=node.input[:1], attr={"T": node.attr["T"]})
        node.input[0] = name


def repair(graph: Any) -> None:
    """`graph` is tf2onnx's own, before it is tidied."""
    for node in list(graph.get_nodes()):
        if node.type == "ConvTranspose":
            _pad_outputs(node)
        elif node.type in ("MaxPool", "AveragePool") and node.get_attr_value("auto_pad") == b"SAME_UPPER":
            _keep_pads_positive(node)
        elif node.type == "Resize" and len(node.input) == 3 and node.inputs[2].is_const():
            _resize_exactly(graph, node)
    graph.topological_sort(graph.get_nodes())


def _pad_outputs(node: Any) -> None:
    """A result that reaches past the last tap, as with a kernel smaller than its stride, gets negative pads."""
    pads = np.reshape(node.get_attr_value("pads", []), (2, -1))
    if (pads < 0).any():
        node.set_attr("output_padding", np.maximum(-pads.sum(0), 0).tolist())
        node.set_attr("pads", np.maximum(pads, 0).ravel().tolist())


def _keep_pads_positive(pool: Any) -> None:
    """On free sizes the runtime works out the padding, which comes out negative for a window below its stride."""
    window = np.array(pool.get_attr_value("kernel_shape"))
    if (window == 1).all():
        pool.set_attr("auto_pad", "VALID")
    elif (window < pool.get_attr_value("strides")).any():
        raise ValueError(f"the window of {pool.name!r} is smaller than its stride, so it needs input_shape")


def _resize_exactly(graph: Any, node: Any) -> None:
    """Sizes become ratios in float32, on which a row can get lost or a tie can go to the other neighbour."""
    scales = node.inputs[2].get_tensor_value(as_list=False)
    before = np.array(graph.get_shape(node.inputs[0].input[0])[1:3])
    after = np.round(before * scales[2:].astype(float))
    if node.get_attr_str("mode") != "nearest" or node.get_attr_str("coordinate_transformation_mode") != _CENTRES:
        low = np.append([False, False], before * scales[2:].astype(float) < after)
        node.inputs[2].set_tensor_value(np.where(low, np.nextafter(scales, np.float32(np.inf)), scales))
        graph.set_shape(node.output[0], [*graph.get_shape(node.input[0])[:2], *map(int, after)])
    elif (after % before).any():
        value = node.input[0]
        for axis, (old, new) in enumerate(np.array([before, after], np.float32).T, 2):
            picked = np.minimum((np.arange(new, dtype=np.float32) + 0.5) * (old / new), old - 1).astype(np.int64)
            indices = graph.make_const(make_name("nearest"), picked).output[0]
            value = graph.make_node("Gather", [value, indices], {"axis": axis}).output[0]
        graph.replace_all_inputs(node.output[0], value)
        graph.remove_node(node.name)
