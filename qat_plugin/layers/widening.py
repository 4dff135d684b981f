"""A layer or quantizer that got more bits than its scheme's, and the checkpoints in which others did."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qat_plugin.errors import warn
from qat_plugin.layers.plans import MARK, Entry, decoded, encoded, require_same
from qat_plugin.numerics.qtype import QType

_WIDENED = "widened"
_REDUCED = "reduced"
# In the record of a layer to which a file gave another width: the bits that `quantize` gave it.
_PLANNED_BITS = "narrowed_from"


class Widenable:
    """Mixin for layers with a `qtype`. A widened layer has the variables that it would have with `widened_from`.

    Each saves its own entry of the plan in a weights file, so a model cut from a quantized one is checked too.
    """

    name: str
    qtype: QType
    unmended_qtype: QType
    record: Mapping[str, Any]
    note: Callable[..., None]
    widened_from: QType | None = None

    def remember_narrow_qtype(self, qtype: QType | dict[str, Any] | None) -> None:
        self.widened_from = QType(**qtype) if isinstance(qtype, dict) else qtype

    def planned(self) -> Entry:
        """How `quantize` made this layer, even if an old file has changed its width since."""
        entry = {"class": type(self).__name__, "bits": self.record.get(_PLANNED_BITS, self.unmended_qtype.nominal_bits)}
        settings = ("target", "per_channel", "adaptive", "learned")
        own = {name: getattr(self, name) for name in settings if hasattr(self, name)}
        if "per_channel" in own:
            # A mend may have changed it since.
            own["per_channel"] = getattr(self, "channels", None) is not None
        rare = {"block_size": getattr(self, "block_size", None), "float": self.unmended_qtype.is_float}
        rare = {key: value for key, value in rare.items() if value}
        return {**entry, "narrow_range": self.unmended_qtype.narrow, **own, **rare}

    def get_config(self) -> dict[str, Any]:
        narrow = dataclasses.asdict(self.widened_from) if self.widened_from else None
        return {**super().get_config(), "widened_from": narrow}  # type: ignore[misc]

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)  # type: ignore[misc]
        store[MARK] = encoded([self.planned()])
        if self.widened_from:
            store[_WIDENED] = self.unmended_qtype.bits
        if self.qtype.reduced:
            store[_REDUCED] = 1

    def load_own_variables(self, store: Any) -> None:
        entries = {key: store[key] for key in list(store.keys())}
        self.qtype = self.unmended_qtype.with_reduced(entries.pop(_REDUCED, None) is not None)
        if self.lacks_width_of(entries):
            del entries[MARK]
            self._widen(int(np.asarray(entries[_WIDENED])))
        elif MARK in entries:
            require_same(decoded(entries.pop(MARK)), [self.planned()], [self.name])
        bits = entries.pop(_WIDENED, None)
        if bits is not None:
            saved = {**self.planned(), "bits": int(np.asarray(bits))}
            require_same([saved], [{**saved, "bits": self.unmended_qtype.bits}], [self.name])
        super().load_own_variables(entries)  # type: ignore[misc]
        if bits is None:
            self.narrow_again()

    def lacks_width_of(self, entries: Mapping[str, Any]) -> bool:
        """Whether the file has it as a first or last layer, which it no longer is, and otherwise as it is."""
        if _WIDENED not in entries or MARK not in entries:
            return False
        (saved,), own = decoded(entries[MARK]), self.planned()
        differing = {key for key in saved | own if saved.get(key) != own.get(key)}
        return int(np.asarray(entries[_WIDENED])) > own["bits"] and differing <= {"bits", "adaptive"}

    def with_bits(self, bits: int) -> QType:
        return dataclasses.replace(self.qtype, bits=bits)

    def _note_planned_bits(self) -> None:
        self.note(**{_PLANNED_BITS: self.planned()["bits"]})

    def _widen(self, bits: int) -> None:
        if self.widened_from:
            return
        self._note_planned_bits()
        self.widened_from = self.unmended_qtype
        self.qtype = self.with_bits(bits)
        warn(
            f"The file has {self.name!r} at {bits} bits, as a first or last layer, so this model now has too. If it "
            "has run before, compile it again."
        )

    def narrow_again(self) -> None:
        if self.widened_from:
            self._note_planned_bits()
            self.qtype = self.widened_from
            self.widened_from = None
            warn(
                f"The file has {self.qtype.bits} bits in its first and last layers or its residual skips, so this "
                "model now has too. If it has run before, compile it again. A Scheme without first_last_bits and "
                "residual_bits gives that model from the start."
            )
