"""Put off Ctrl-C and SIGTERM until a step has ended and can be saved."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = number


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self._waits = True

    @contextlib.contextmanager
    def put_off(self) -> Iterator[None]:
        """A second Ctrl-C stops at once. A second SIGTERM does not, as launchers often forward a duplicate."""
        with contextlib.ExitStack() as undo:
            for number in signal.SIGINT, signal.SIGTERM:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    undo.callback(signal.signal, number, signal.signal(number, self._receive))
            yield

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Stop on a signal without delay, while there is nothing to save."""
        self._waits = False
        try:
            if self.received:
                raise Stopped(self.received)
            yield
        finally:
            self._waits = True

    def _receive(self, number: int, frame: Any) -> None:
        if not self._waits or (self.received and number == signal.SIGINT):
            raise Stopped(number)
        self.received = number
