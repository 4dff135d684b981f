"""Entry point of `qat-plugin`.

It lives outside the package because importing `qat_plugin` loads TensorFlow, which takes seconds and reads its
settings only once.
"""

import atexit
import contextlib
import gc
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator


def import_without_keras() -> None:
    """Let this process import our modules that need no Keras, which the package's `__init__` would load."""
    if "qat_plugin" not in sys.modules and (spec := importlib.util.find_spec("qat_plugin")):
        sys.modules["qat_plugin"] = importlib.util.module_from_spec(spec)


@contextlib.contextmanager
def _loaded_for(command: str) -> Iterator[None]:
    from qat_plugin.cli.activity import doing, never_silent

    with never_silent():
        # A machine that only builds engines need not have TensorFlow.
        if command != "build":
            doing("Loading TensorFlow")
            package = sys.modules["qat_plugin"]
            package.__loader__.exec_module(package)  # type: ignore[union-attr]
        doing(f"Running {command}")
        yield


def main() -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The engine builders need GPU memory, all of which TensorFlow would take.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # TensorFlow counts the first traces of different models as one function's repeated ones.
    logging.getLogger("tensorflow").addFilter(lambda record: "retracing" not in record.getMessage())
    # Tracing makes millions of objects, which the collector would otherwise go over again and again.
    gc.set_threshold(100_000, 50, 50)
    # It would also go over them as the process ends, which takes a second or two.
    atexit.register(gc.freeze)
    import_without_keras()
    try:
        from qat_plugin.cli.main import main as run

        return run(around=_loaded_for)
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
