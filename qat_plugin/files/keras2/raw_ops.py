"""Replay a `TensorFlowOpLayer`: how TensorFlow 2.0 to 2.3 recorded each op of an expression such as `x + 3`.

An op on constants and sizes is worked out now. One that `keras.ops` has becomes that call, so that the planner knows
it. Any other becomes a layer that runs the op itself.
"""

from typing import Any

from keras import KerasTensor, tree

from qat_plugin.tracing.glue.functions import BY_FUNCTION, FreeSize
from qat_plugin.tracing.glue.raw_ops import unknowns, with_keras
from qat_plugin.tracing.glue.tensorflow_op import TensorFlowOp, by_argument, read_node, run

RAW_OP_CLASS = "TensorFlowOpLayer"
# Ops that only rearrange their first argument.
_MOVES = ("Cast", "ConcatV2", "ExpandDims", "GatherV2", "Identity", "Pack", "Slice", "StridedSlice", "Unpack")
_FIRST_STAND_IN = -(2**30)


def call_raw_op(config: dict[str, Any], inputs: list[Any]) -> list[Any]:
    """The outputs of the op that a layer's `config` records."""
    op, attributes = read_node(config["node_def"])
    operands = list(inputs)
    for index in sorted(config.get("constants") or {}, key=int):
        operands.insert(int(index), config["constants"][index])
    arguments = by_argument(op, attributes, operands)
    for attempt in _on_numbers, _on_sizes, with_keras:
        if (results := attempt(op, attributes, arguments)) is not None:
            return results
    return _as_layer(op, attributes, arguments)


def _is_size(value: Any) -> bool:
    return isinstance(value, FreeSize) or (value.shape == () and "int" in value.dtype)


def _on_numbers(op: str, attributes: dict[str, Any], arguments: list[Any]) -> list[Any] | None:
    return None if unknowns(arguments) else [result.numpy().tolist() for result in run(op, attributes, arguments)]


def _on_sizes(op: str, attributes: dict[str, Any], arguments: list[Any]) -> list[Any] | None:
    """Keeps a shape as a list, so that its fixed sizes stay known beside the free ones."""
    first, *others = arguments
    if op == "Shape" and isinstance(first, KerasTensor):
        return [BY_FUNCTION["shape"](first)]
    free = unknowns(first)
    if (
        op not in _MOVES
        or unknowns(others)
        or not all(map(_is_size, free))
        or attributes.get("DstT", "int32") not in ("int32", "int64")
    ):
        return None
    stand_ins = {id(size): _FIRST_STAND_IN + index for index, size in enumerate(free)}
    numbers = tree.map_structure(lambda x: stand_ins.get(id(x), x), first)
    moved = _on_numbers(op, attributes, [numbers, *others])
    sizes = dict(enumerate(free, _FIRST_STAND_IN))
    return tree.map_structure(lambda number: sizes.get(number, number), moved)


def _as_layer(op: str, attributes: dict[str, Any], arguments: list[Any]) -> list[Any]:
    inputs: dict[KerasTensor, int] = {}

    def recorded(leaf: Any) -> Any:
        if isinstance(leaf, FreeSize):
            return {**recorded(leaf.tensor), "axis": leaf.axis}
        return {"input": inputs.setdefault(leaf, len(inputs))} if isinstance(leaf, KerasTensor) else leaf

    layer = TensorFlowOp(op, attributes, tree.map_structure(recorded, arguments))
    return tree.flatten(layer(list(inputs)))
