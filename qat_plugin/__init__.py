"""Quantization-aware training for Keras 3. The names here are the whole public interface."""

from qat_plugin import callbacks, data, distribute
from qat_plugin.analysis.allocation import allocate_bits
from qat_plugin.analysis.comparison import compare
from qat_plugin.analysis.reporting import report
from qat_plugin.analysis.summary import summary
from qat_plugin.analysis.tuning.search import tune
from qat_plugin.calibration.ranges import calibrate
from qat_plugin.errors import QATError, QATWarning
from qat_plugin.exporting.pipeline import export
from qat_plugin.files.loading import load_model
from qat_plugin.files.tfmot.opening import from_tfmot
from qat_plugin.planning.schemes import Rule, Scheme
from qat_plugin.quantization import quantize
from qat_plugin.quantizing.freezing import freeze
from qat_plugin.quantizing.stripping import strip
from qat_plugin.tracing.registry import register_layer
from qat_plugin.tracing.versions import require_working_versions as _require_working_versions
from qat_plugin.training.loss_scaling import LossScaleOptimizer
from qat_plugin.training.reestimation import reestimate_batch_norm

_require_working_versions()

__all__ = [
    "LossScaleOptimizer",
    "QATError",
    "QATWarning",
    "Rule",
    "Scheme",
    "allocate_bits",
    "calibrate",
    "callbacks",
    "compare",
    "data",
    "distribute",
    "export",
    "freeze",
    "from_tfmot",
    "load_model",
    "quantize",
    "reestimate_batch_norm",
    "register_layer",
    "report",
    "strip",
    "summary",
    "tune",
]
