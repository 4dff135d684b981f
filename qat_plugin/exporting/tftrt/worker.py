"""A second Python process for everything that touches TF-TRT.

TF-TRT aborts the process on several errors, tells its reasons only to the log, and needs global options.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from qat_plugin.errors import QATError

T = TypeVar("T")
_ENVIRONMENT = {
    "KERAS_BACKEND": "tensorflow",
    "TF_CPP_MIN_LOG_LEVEL": "0",
    # Makes the segmenter name each op that it refuses.
    "TF_CPP_VMODULE": "segment=1",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}
# Replies get the real standard output before any import can print to it.
_MAIN = f"import os; out = os.dup(1); os.dup2(2, 1); from {__name__} import serve; serve(out)"


class Worker(contextlib.AbstractContextManager):
    """Its process ends with the `with` block, or else when it is collected."""

    def __init__(self, **environment: str) -> None:
        self._log = tempfile.NamedTemporaryFile("a+", errors="replace", suffix=".log")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", _MAIN],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        )
        self._stop = weakref.finalize(self, _stop, self._process, self._log)
        # What the last call logged.
        self.log = ""

    def __exit__(self, *_: Any) -> None:
        self._stop()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        start = os.path.getsize(self._log.name)
        try:
            pickle.dump((function, args), self._process.stdin)
            self._process.stdin.flush()
            failure, result = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            failure, result = f"TF-TRT's process died with status {self._process.wait()}.", None
        self._log.seek(start)
        self.log = self._log.read()
        if failure is None:
            return result
        if isinstance(failure, QATError):
            raise failure
        ending = "\n".join(self.log.splitlines()[-10:])
        raise QATError(f'{failure} format="tensorrt" builds an engine without TF-TRT. The log ends:\n{ending}')


def _stop(process: subprocess.Popen[bytes], log: Any) -> None:
    with contextlib.suppress(BrokenPipeError), log, process:
        process.kill()


def serve(descriptor: int) -> None:
    with open(descriptor, "wb") as replies:
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            function, args = pickle.load(sys.stdin.buffer)
            reply: tuple[Any, Any]
            try:
                reply = None, function(*args)
            except QATError as error:
                reply = error, None
            except Exception as error:
                traceback.print_exc()
                # TensorFlow puts whole stacks and graphs between the start of a message and its end.
                text = text if len(text := str(error)) < 600 else f"{text[:300]} ... {text[-300:]}"
                reply = f"TF-TRT failed with {type(error).__name__}: {text}", None
            sys.stderr.flush()
            pickle.dump(reply, replies)
            replies.flush()
