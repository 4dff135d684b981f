"""Show what is quantized in a model file or, for a float model, what would be."""

from qat_plugin.cli.arguments.common import add_model_arguments

EXAMPLES = """
qat-plugin summary qat-run/model.keras
qat-plugin summary float.keras --scheme w4a8
"""
add_arguments = add_model_arguments
