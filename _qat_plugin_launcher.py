"""Entry point of `qat-plugin`.

It lives outside the package because importing `qat_plugin` loads TensorFlow, which reads these settings once.
"""

import importlib.util
import logging
import os
import sys


def import_without_keras() -> None:
    """Let this process import our modules that need no Keras, which the package's `__init__` would load."""
    if "qat_plugin" not in sys.modules and (spec := importlib.util.find_spec("qat_plugin")):
        sys.modules["qat_plugin"] = importlib.util.module_from_spec(spec)


def main() -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The engine builders need GPU memory, all of which TensorFlow would take.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # TensorFlow counts the first traces of different models as one function's repeated ones.
    logging.getLogger("tensorflow").addFilter(lambda record: "retracing" not in record.getMessage())
    if sys.argv[1:2] == ["build"]:
        import_without_keras()
    try:
        from qat_plugin.cli.main import main as run

        return run()
    except KeyboardInterrupt:
        return 130
    except ModuleNotFoundError as error:
        if importlib.util.find_spec("tensorflow") and importlib.util.find_spec("keras"):
            raise
        print(
            f"qat-plugin: {error}. Without TensorFlow, the only command is `qat-plugin build model.onnx model.engine`. "
            "For the others, install this package with its dependencies.",
            file=sys.stderr,
        )
        return 1
