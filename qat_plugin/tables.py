"""Results that print as text, and show as HTML in a notebook."""

import html
import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


class Tabular:
    """A table with notes below it. Cells are plain text, whatever markup a layer's name resembles."""

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]], Sequence[str]]:
        """The header, the rows and the notes."""
        raise NotImplementedError

    def __repr__(self) -> str:
        header, rows, notes = self._table()
        return "\n".join([text_table(header, rows), *notes])

    def _repr_html_(self) -> str:
        header, rows, notes = self._table()

        def line(tag: str, cells: Sequence[str]) -> str:
            return "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells)

        body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
        return f"<table><thead><tr>{line('th', header)}</tr></thead><tbody>{body}</tbody></table>{line('p', notes)}"


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    table = Table(*header, box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=1000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
