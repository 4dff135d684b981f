"""A second Python process for a runtime, which may abort the one that it runs in.

The process has no Keras and no TensorFlow unless what it is sent imports them, so it starts in a fraction of a second.
"""

import contextlib
import gc
import importlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import IO, Any, TypeVar

from qat_plugin.errors import QATError
from qat_plugin.exporting.memory import WITHOUT_HOARDING

T = TypeVar("T")
# Replies get the real standard output before any import can print to it. The search path is the caller's, so that no
# file in the working directory stands in for a module. The collector waits until the imports are done.
_MAIN = """
import gc, os, sys
gc.disable()
replies, module, sys.path[:] = os.dup(1), sys.argv[1], sys.argv[2:]
os.dup2(2, 1)
if module != "qat_plugin":
    from _qat_plugin_launcher import import_without_keras
    import_without_keras()
from qat_plugin.exporting.worker import serve
serve(replies, module)
"""
_LOG_LINES = 10
_scope: ContextVar[contextlib.ExitStack | None] = ContextVar("scope", default=None)
_keys = itertools.count()
# The objects that `Hosted` stands for, by key. Filled only in a worker's process.
_hosted: dict[int, Any] = {}


@contextlib.contextmanager
def ending_workers() -> Iterator[None]:
    """End the workers that are made in the block when it is left, even if a traceback still refers to them."""
    with contextlib.ExitStack() as stack:
        stack.callback(_scope.reset, _scope.set(stack))
        yield


class Hosted:
    """As an argument of `Worker.call`, stands for `make(*args)`, which is made in the worker once and stays there."""

    def __init__(self, make: Callable[..., Any], *args: Any) -> None:
        self.key = next(_keys)
        self.make = make
        self.args = args

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.key,)


def _host(key: int, make: Callable[..., Any], *args: Any) -> None:
    _hosted[key] = make(*args)


def _find(key: int) -> Any:
    return _hosted[key]


class Worker(contextlib.AbstractContextManager):
    """Its process ends with the `with` block or `ending_workers`, or else when it is collected.

    A failure or a death becomes a QATError that names `runtime` and gives `remedy`, and the call after a death gets a
    new process. `module` is imported at once, while the caller goes on; "qat_plugin" is the whole package, with Keras.
    """

    def __init__(self, runtime: str, remedy: str, module: str, environment: Mapping[str, str] | None = None) -> None:
        self._runtime = runtime
        self._remedy = remedy
        self._module = module
        self._environment = {**WITHOUT_HOARDING, **os.environ, **(environment or {})}
        # What the last call logged.
        self.log = ""
        self._start()
        if (scope := _scope.get()) is not None:
            scope.push(self)

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", _MAIN, self._module, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._environment,
        )
        self._stop = weakref.finalize(self, _stop, self._process, self._log)
        self._hosted: set[int] = set()
        self._log_start = 0

    def __exit__(self, *_: Any) -> None:
        self.stop()

    def stop(self) -> None:
        self._stop()
        self._hosted.clear()

    @contextlib.contextmanager
    def stopped_on_error(self) -> Iterator["Worker"]:
        """Stops the worker only if the block raises, since the block's result goes on using it."""
        with contextlib.ExitStack() as stack:
            yield stack.enter_context(self)
            stack.pop_all()

    def host(self, hosted: Hosted) -> None:
        if hosted.key not in self._hosted:
            self.call(_host, hosted.key, hosted.make, *hosted.args)
            self._hosted.add(hosted.key)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        if not self._stop.alive:
            self._start()
        for arg in args:
            if isinstance(arg, Hosted):
                self.host(arg)
        failure, result = self._exchange(pickle.dumps((function, args)))
        if failure is None:
            return result
        if isinstance(failure, QATError):
            raise failure
        message = f"{self._runtime}{failure} {self._remedy}"
        if ending := "\n".join(self.log.splitlines()[-_LOG_LINES:]):
            message += f" The log ends:\n{ending}"
        raise QATError(message)

    def _exchange(self, request: bytes) -> tuple[Any, Any]:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            reply = f"'s process died {_cause(self._process.wait())}.", None
        except BaseException:
            # After Ctrl-C, the reply would answer the next call.
            self.stop()
            raise
        self._log.seek(self._log_start)
        self.log = self._log.read().decode(errors="replace")
        self._log_start = self._log.tell()
        if self._process.returncode is not None:
            self.stop()
        return reply


def _cause(status: int) -> str:
    if status >= 0:
        return f"with status {status}"
    hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
    return f"of signal {-status} ({signal.strsignal(-status)}){hint}"


def _stop(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), log, process:
        process.kill()


def serve(descriptor: int, module: str) -> None:
    """The worker's side. It returns when the caller's process is gone."""
    # A terminal sends Ctrl-C to both processes, and the caller decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    importlib.import_module(module)
    gc.freeze()
    gc.enable()
    with open(descriptor, "wb") as replies:
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            request = pickle.load(sys.stdin.buffer)
            reply: tuple[Any, Any]
            try:
                function, args = pickle.loads(request)
                del request
                reply = None, function(*args)
            except QATError as error:
                reply = error, None
            except Exception as error:
                traceback.print_exc()
                text = str(error)
                if len(text) >= 600:
                    # TensorFlow puts whole stacks and graphs between the start of a message and its end.
                    text = f"{text[:300]} ... {text[-300:]}"
                reply = f" failed with {type(error).__name__}: {text}", None
            sys.stdout.flush()
            sys.stderr.flush()
            pickle.dump(reply, replies)
            replies.flush()
