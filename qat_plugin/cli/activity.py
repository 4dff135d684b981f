"""Say what a command is doing, and say it again whenever it has been silent for a few seconds."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TextIO

_PATIENCE = 4.0
_doing = "Starting"
_since = time.monotonic()


def stage(title: str) -> None:
    print(f"\n{title}")
    doing(title)


def doing(text: str, *, goes_on: bool = False) -> None:
    """Set the text that is shown when the command has been silent. With `goes_on`, the elapsed time is not reset."""
    global _doing, _since
    _doing = text
    _since = _since if goes_on else time.monotonic()


class _Watched:
    """A stream that notes in `last` when it wrote, and whether that ended a line."""

    def __init__(self, stream: TextIO, last: dict[str, Any]) -> None:
        self._stream = stream
        self._last = last

    def write(self, text: str) -> int:
        if text:
            self._last.update(time=time.monotonic(), ended=text.endswith("\n"))
        count = self._stream.write(text)
        # A log file would otherwise get its lines in blocks, minutes late.
        self._stream.flush()
        return count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def never_silent(patience: float = _PATIENCE) -> Iterator[None]:
    """Reminders go to the standard error, so that a command's result can be piped."""
    last: dict[str, Any] = {"time": time.monotonic(), "ended": True}
    out: Any = _Watched(sys.stdout, last)
    errors: Any = _Watched(sys.stderr, last)
    over = threading.Event()

    def remind() -> None:
        while not over.wait(patience / 8):
            if (now := time.monotonic()) - last["time"] >= patience:
                line_break = "" if last["ended"] else "\n"
                errors.write(f"{line_break}  {_doing} ({now - _since:.0f} s)\n")

    thread = threading.Thread(target=remind, daemon=True)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
