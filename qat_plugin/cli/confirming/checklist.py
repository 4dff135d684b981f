"""Run checks one after another, whatever becomes of each, and keep a row for each."""

import sys
from collections.abc import Callable, Sequence

from qat_plugin.errors import QATError, held_warnings
from qat_plugin.tables import Tabular

# How many characters are kept from each end of a long message.
_END = 300


class Skipped(Exception):
    """This machine cannot do the check, for the reason given."""


class Checklist(Tabular):
    def __init__(self) -> None:
        self.rows: list[tuple[str, str, str]] = []
        self._warnings: dict[str, None] = {}

    def state(self, name: str, fact: str) -> None:
        self.rows.append((name, "", fact))

    def run(self, name: str, check: Callable[[], str]) -> bool:
        print(f"{name} ...", file=sys.stderr, flush=True)
        with held_warnings() as caught:
            try:
                result = "pass"
                text = check()
            except Skipped as reason:
                result = "skipped"
                text = str(reason)
            except Exception as error:  # A bug report wants the other rows as well.
                result = "FAIL"
                text = str(error) if isinstance(error, QATError) else f"{type(error).__name__}: {error}"
        self._warnings |= {f"Warning: {message}": None for message in caught}
        # TensorFlow gives the cause after a long stack.
        text = " ".join(text.split())
        self.rows.append((name, result, f"{text[:_END]} ... {text[-_END:]}" if len(text) > 2 * _END else text))
        return result == "pass"

    def count(self, result: str) -> int:
        return sum(row[1] == result for row in self.rows)

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]], Sequence[str]]:
        totals = f"{self.count('pass')} passed, {self.count('FAIL')} failed and {self.count('skipped')} were skipped."
        return ["Check", "Result", "Details"], self.rows, ["", *self._warnings, totals]
