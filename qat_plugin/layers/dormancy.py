"""A quantizer or wrapper that does nothing.

Either an older weights file did not have it, and it waits to be calibrated or trained, or calibration left its tensor
in float.
"""

from typing import Any

from qat_plugin.layers.mends import Change, Mendable

DORMANT = "dormant"


class MayBeDormant(Mendable):
    """Mixin for layers."""

    @property
    def dormant(self) -> bool:
        return self.awaits_waking or self.is_mended_with(Change.FLOAT)

    @property
    def awaits_waking(self) -> bool:
        return DORMANT in self.record

    def set_dormant(self, dormant: bool) -> None:
        self.note(**{DORMANT: dormant or None})

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.awaits_waking:
            store[DORMANT] = 1

    def load_own_variables(self, store: Any) -> None:
        entries = {key: store[key] for key in list(store.keys())}
        self.set_dormant(entries.pop(DORMANT, None) is not None)
        super().load_own_variables(entries)


def is_dormant(op: Any) -> bool:
    return isinstance(op, MayBeDormant) and op.dormant
