"""The runtimes that a model can be trained for."""

from dataclasses import dataclass

from qat_plugin.errors import QATError
from qat_plugin.numerics.grid import Grid


@dataclass(frozen=True)
class Target:
    name: str

    def activation_grid(self, bits: int, never_negative: bool) -> Grid:
        # TensorRT has signed 8-bit codes only, and no narrow mode. A smaller grid rides inside them behind a
        # clip, so it can spend its sign bit on values where none is negative.
        return Grid(bits, unsigned=never_negative and bits < 8)


_TARGETS = {target.name: target for target in [Target("tensorrt")]}


def target_named(name: str) -> Target:
    if name not in _TARGETS:
        raise QATError(f"Unknown target {name!r}. Choose from {', '.join(_TARGETS)}.")
    return _TARGETS[name]
