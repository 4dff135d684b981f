"""Callbacks for `fit`. Each works without arguments."""

from qat_plugin.exporting.callback import ExportModel
from qat_plugin.training.loss_scaling import LossScaleMonitor
from qat_plugin.training.range_logger import QuantizationLogger
from qat_plugin.training.schedule import QuantizationSchedule

__all__ = ["ExportModel", "LossScaleMonitor", "QuantizationLogger", "QuantizationSchedule"]
