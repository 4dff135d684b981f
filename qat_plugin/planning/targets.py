"""The runtimes that a model can be trained for: each one's grids, and where it wants quantizers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qat_plugin.errors import QATError
from qat_plugin.numerics.grid import Grid
from qat_plugin.planning.roles import Role, activation_name, role_of


@dataclass(frozen=True)
class Target:
    name: str
    # Activations have a zero point.
    asymmetric: bool = False
    # Integer ops hand codes to each other, so each has a quantizer on its result, and an int32 bias.
    quantizes_results: bool = False
    # Without this, ops before the first kernel and after the last stay in float, and so may a dense layer's result.
    integer_only: bool = False
    # A sliding average or a bilinear resize writes on the grid that it reads.
    averages_keep_grid: bool = False
    # The kernels have no code -128.
    narrow_weights: bool = False
    # The step and zero point that the runtime prescribes for a function's result.
    fixed_grids: Mapping[str, tuple[float, int]] = field(default_factory=dict, hash=False)

    def fixed_grid(self, op: Any) -> tuple[float, int] | None:
        return self.fixed_grids.get(activation_name(op)) if role_of(op) is Role.ACTIVATION else None

    def activation_grid(self, bits: int, never_negative: bool = False) -> Grid:
        if self.asymmetric:
            return Grid(bits, unsigned=True, asymmetric=True)
        # TensorRT has signed 8-bit codes only, and no narrow mode. A smaller grid rides inside them behind a
        # clip, so it can spend its sign bit on values where none is negative.
        return Grid(bits, unsigned=never_negative and bits < 8)


TARGETS = {
    target.name: target
    for target in [
        Target("tensorrt"),
        Target(
            "litert",
            asymmetric=True,
            quantizes_results=True,
            integer_only=True,
            averages_keep_grid=True,
            narrow_weights=True,
            fixed_grids={"sigmoid": (1 / 256, 0), "softmax": (1 / 256, 0), "tanh": (1 / 128, 128)},
        ),
        Target("onnxruntime", asymmetric=True, quantizes_results=True),
    ]
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise QATError(f"Unknown target {name!r}. Choose from {', '.join(TARGETS)}.")
    return TARGETS[name]
