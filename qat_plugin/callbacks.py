"""Callbacks for `fit`. All but `Distillation`, which needs its teacher, work without arguments."""

from qat_plugin.exporting.callback import ExportModel
from qat_plugin.training.distillation import Distillation
from qat_plugin.training.loss_scaling import LossScaleMonitor
from qat_plugin.training.range_logger import QuantizationLogger
from qat_plugin.training.schedule import QuantizationSchedule

__all__ = ["Distillation", "ExportModel", "LossScaleMonitor", "QuantizationLogger", "QuantizationSchedule"]
