"""Callbacks for `fit`."""

from qat_plugin.training.schedule import QuantizationSchedule

__all__ = ["QuantizationSchedule"]
