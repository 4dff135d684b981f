"""The switches that a schedule turns during training."""

from dataclasses import dataclass
from typing import Any

from keras import ops

from qat_plugin.tracing.call_time import at_each_call


@dataclass
class Phase:
    """No switch is a variable, so none is saved. Inference ignores them: validation measures the model that ships."""

    quantize: bool = True
    move_ranges: bool = True
    move_statistics: bool = True
    # The switches that change during this run, and are fed to each step. The others are constants of the trace.
    turning: tuple[str, ...] = ()

    def switch(self, name: str) -> Any:
        """True, False or, if it is in `turning`, a boolean tensor."""
        if name in self.turning:
            return at_each_call(lambda: getattr(self, name), (id(self), name))
        return getattr(self, name)


def either(switch: Any, on: Any, off: Any) -> Any:
    """`on` and `off` are functions, so that a fixed switch traces only one of them."""
    if isinstance(switch, bool):
        return on() if switch else off()
    return ops.where(switch, on(), off())
