"""What a TensorFlow graph says of where a tensor comes from. Elsewhere a tensor knows no op, and these find nothing."""

from typing import Any

from keras import ops

_RECTIFIERS = {"Relu": ops.relu, "Relu6": ops.relu6}
_HIGHEST = "qat_highest"


def _uncast(x: Any) -> Any:
    while _op_type(x) in ("Cast", "Identity") and not hasattr(x, _HIGHEST) and x.op.inputs[0].dtype.is_floating:
        x = x.op.inputs[0]
    return x


def _op_type(x: Any) -> str | None:
    return getattr(getattr(x, "op", None), "type", None)


def is_rectified(x: Any) -> bool:
    return _op_type(_uncast(x)) in _RECTIFIERS


def sum_before_relu(x: Any) -> Any:
    """If `x` is the ReLU of a sum, as at the end of a residual block, that sum. Otherwise None."""
    if _op_type(x) == "Relu" and _op_type(_uncast(x.op.inputs[0])) in ("Add", "AddV2"):
        return x.op.inputs[0]
    return None


def note_highest(x: Any, highest: Any) -> None:
    """`highest` is a small tensor with the same largest value as `x`."""
    setattr(x, _HIGHEST, highest)


def with_the_same_peak(x: Any) -> Any:
    """A small tensor in place of `x`, if that is the ReLU of a tensor whose highest values are noted."""
    result = _uncast(x)
    rectifier = _RECTIFIERS.get(_op_type(result) or "")
    highest = getattr(_uncast(result.op.inputs[0]), _HIGHEST, None) if rectifier else None
    return rectifier(highest) if rectifier and highest is not None else x
