"""Check an export one layer at a time.

End to end, two correct runs of a quantized network drift apart, because one value that rounds the other way
changes everything after it. Here the Keras model continues from the file's quantized values at every quantizer, so
each stretch between quantizers has to match on its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from qat_plugin.errors import QATError
from qat_plugin.ir.attention import passes_on
from qat_plugin.ir.ops import Mean, Softmax, Sum
from qat_plugin.layers.activation import Quantizer
from qat_plugin.numerics.qtype import INT8, QType
from qat_plugin.tracing.graph import Graph, Node, Tensor, fresh_name
from qat_plugin.tracing.importing import op_of
from qat_plugin.tracing.inference import infer
from qat_plugin.tracing.masks import in_place_of


@dataclass(frozen=True)
class Slack:
    # How far a value's rounding error may exceed half the scale, and how far an output may be from the model's.
    levels: float
    outputs: float


FLOAT32 = Slack(0.02, 1e-3)
FLOAT16 = Slack(1.5, 3e-2)
_LAST_BITS = 2.0**-22
# A tie in a block's scale moves all of its values, by up to this share of its peak. It is as rare as any tie.
_BLOCK_SCALE_TIE = 0.25


def check_layers(
    graph: Graph,
    inputs: Sequence[np.ndarray],
    qvalues: dict[str, np.ndarray],
    outputs: list[np.ndarray],
    slack: Slack,
    qvalue_errors: Mapping[str, float] | None = None,
) -> str:
    """Raise at the first quantizer whose values differ by more than a tie, or say what was matched.

    For a float format, `qvalues` has the dequantized values. `qvalue_errors` has the quantizers whose op is coarser
    than a tie in the runtime, with its error in units of the scale.
    """
    counts = {"all": 0, "ties": 0}
    names = set[str]()
    # Where values cancel, as in the mean of centred ones, the scale is so small that float32's own error shows.
    noise: dict[Tensor, float] = {}
    zeroed: set[Tensor] = set()

    def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rounded = infer(node, args, kwargs)
        if not isinstance(node.op, Quantizer):
            op = op_of(node)
            makes_zeros = isinstance(op, Softmax) and op.zeros_where_masked
            if makes_zeros or (passes_on(op) and node.inputs[0] in zeroed):
                zeroed.add(node.outputs[0])
            if isinstance(op, Mean | Sum) and "float" in node.inputs[0].dtype:
                noise[node.outputs[0]] = _LAST_BITS * float(ops.max(ops.abs(args[0])))
            return rounded
        qtype = node.op.qtype
        scale = float(node.op.scale())
        zero_point = int(node.op.zero_point())
        exact, ours = (ops.convert_to_numpy(x) / np.float32(scale) for x in (args[0], rounded))
        exact = exact if qtype.dynamic_block else np.clip(exact, qtype.low - zero_point, qtype.high - zero_point)
        # As `freeze` names the calls of one quantizer.
        theirs = qvalues[fresh_name(node.name, names)].astype(np.float32).reshape(exact.shape) - zero_point
        if node.inputs[0] in zeroed:
            # A file may zero the fully masked rows only after attention's second product.
            theirs = theirs * exact.any(-1, keepdims=True)
        if qtype.is_float:
            theirs = theirs / np.float32(scale)
            distance = _excess_error(theirs, ours, exact, qtype, slack)
            allowed = slack.levels
        else:
            distance = np.abs(theirs - exact)
            runtime_error = (qvalue_errors or {}).get(node.name, 0.0)
            allowed = max(0.5, runtime_error) + slack.levels * qtype.levels_in_a_byte_level
        if not distance.max(initial=0) <= allowed + noise.get(node.inputs[0], 0.0) / scale:
            raise QATError(
                f"The export computes something else than the model: at {node.name!r} its values are up to "
                f"{distance.max():.1f} levels off. Look at the layers just before it; a random or custom op "
                "may not convert."
            )
        counts["all"] += exact.size
        rtol, atol = (2e-3, 1e-4) if qtype.is_float else (0.0, 0.5)
        counts["ties"] += int((~np.isclose(theirs, ours, rtol, atol)).sum())
        forced = ops.convert_to_tensor((theirs * np.float32(scale)).astype(np.float32))
        return in_place_of(rounded, forced)

    expected = graph.run([ops.convert_to_tensor(x) for x in inputs], visit)
    for index, (ours, theirs) in enumerate(zip(map(ops.convert_to_numpy, expected), outputs, strict=True)):
        error = np.linalg.norm((ours * 1.0 - theirs).ravel()) if ours.shape == theirs.shape else np.inf
        allowed = slack.outputs * np.linalg.norm(ours.ravel() * 1.0) + 1e-6
        if not error <= allowed:
            raise QATError(
                f"The export computes something else than the model between its last quantizers and output "
                f"{index}. Look at the last layers; a random or custom op may not convert."
            )
    cause = "rounding ties" if slack is FLOAT32 else "float16 rounding"
    if qvalue_errors:
        cause += " or in fixed-point arithmetic"
    ties = f", but for {counts['ties']:,} on {cause}" if counts["ties"] else ""
    return f"{counts['all']:,} values at {len(qvalues)} quantizers match{ties}"


def _excess_error(theirs: np.ndarray, ours: np.ndarray, exact: np.ndarray, qtype: QType, slack: Slack) -> np.ndarray:
    """For a float format: how much further from `exact` the file's value is than the model's, in 8-bit levels."""
    excess = (np.abs(theirs - exact) - np.abs(ours - exact)) * (INT8.high / qtype.high)
    if not qtype.dynamic_block:
        return excess
    excess, peaks = (np.abs(x).reshape(-1, qtype.dynamic_block).max(1) for x in (excess, exact))
    most_ties = max(slack.levels / 4 * len(excess), 1)
    if np.count_nonzero(excess > slack.levels) > most_ties:
        return excess
    return excess - _BLOCK_SCALE_TIE * peaks * (INT8.high / qtype.high)
