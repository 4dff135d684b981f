"""Entry point of `qat-plugin`.

It lives outside the package because importing `qat_plugin` loads TensorFlow, which reads its log level once.
"""

import os


def main() -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from qat_plugin.cli.main import main as run

    return run()
