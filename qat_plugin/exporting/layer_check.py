"""Check an export one layer at a time.

End to end, two correct runs of a quantized network drift apart, because one value that rounds the other way
changes everything after it. Here the Keras model continues from the file's codes at every quantizer, so each
stretch between quantizers has to match on its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.errors import QATError
from qat_plugin.frontend.graph import Graph, Node, Tensor, fresh_name
from qat_plugin.frontend.importing import op_of
from qat_plugin.frontend.inference import infer
from qat_plugin.frontend.masks import in_place_of
from qat_plugin.ir.ops import Mean, Sum
from qat_plugin.layers.activation import Quantizer


@dataclass(frozen=True)
class Slack:
    # How far past half a step a value may lie from its code, and how far an output from the model's.
    steps: float
    outputs: float


FLOAT32, FLOAT16 = Slack(0.02, 1e-3), Slack(1.5, 3e-2)
_LAST_BITS = 2.0**-22


def check_layers(
    graph: Graph,
    inputs: Sequence[np.ndarray],
    codes: dict[str, np.ndarray],
    outputs: list[np.ndarray],
    slack: Slack,
    code_errors: Mapping[str, float] | None = None,
) -> str:
    """Raise at the first quantizer whose codes differ by more than a tie, or say what was matched.

    `code_errors` has the quantizers whose op is coarser than that in the runtime, with its error in steps.
    """
    counts, names = {"all": 0, "ties": 0}, set[str]()
    # Values that cancel, as in the mean of centred ones, leave float32's own error on a tiny grid.
    noise: dict[Tensor, float] = {}

    def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(node.op, keras.layers.Resizing):
            # In a graph it makes floats of integer pixels, but when run eagerly it rounds its result.
            args = tuple(ops.cast(x, "float32") for x in args)
        rounded = infer(node, args, kwargs)
        if not isinstance(node.op, Quantizer):
            if isinstance(op_of(node), Mean | Sum) and "float" in node.inputs[0].dtype:
                noise[node.outputs[0]] = _LAST_BITS * float(ops.max(ops.abs(args[0])))
            return rounded
        grid, step = node.op.grid, float(node.op.step())
        zero_point = int(node.op.zero_point())
        exact = np.clip(ops.convert_to_numpy(args[0]) / step, grid.low - zero_point, grid.high - zero_point)
        # As `freeze` names the calls of one quantizer.
        theirs = codes[fresh_name(node.name, names)].astype(np.float32).reshape(exact.shape) - zero_point
        distance = np.abs(theirs - exact)
        allowed = max(0.5, (code_errors or {}).get(node.name, 0.0)) + slack.steps * grid.steps_in_a_byte_step
        if not distance.max(initial=0) <= allowed + noise.get(node.inputs[0], 0.0) / step:
            raise QATError(
                f"The export computes something else than the model: at {node.name!r} its codes are up to "
                f"{distance.max():.1f} steps off. Look at the layers just before it; a random or custom op "
                "may not convert."
            )
        counts["all"] += exact.size
        counts["ties"] += int((theirs != np.round(ops.convert_to_numpy(rounded) / step)).sum())
        forced = ops.convert_to_tensor((theirs * np.float32(step)).astype(np.float32))
        return in_place_of(rounded, forced)

    expected = graph.run([ops.convert_to_tensor(x) for x in inputs], visit)
    for index, (ours, theirs) in enumerate(zip(map(ops.convert_to_numpy, expected), outputs, strict=True)):
        error = np.linalg.norm((ours * 1.0 - theirs).ravel()) if ours.shape == theirs.shape else np.inf
        if not error <= slack.outputs * np.linalg.norm(ours.ravel() * 1.0) + 1e-6:
            raise QATError(
                f"The export computes something else than the model between its last quantizers and output "
                f"{index}. Look at the last layers; a random or custom op may not convert."
            )
    cause = "rounding ties" if slack is FLOAT32 else "float16 rounding"
    if code_errors:
        cause += " or in fixed-point arithmetic"
    return f"{counts['all']:,} codes at {len(codes)} quantizers match, but for {counts['ties']:,} on {cause}"
