"""Rows as Markdown and as CSV. Whatever a cell holds stays text."""

import csv
import io
import re
from collections.abc import Sequence

from rl_lightning.errors import printable

Cell = str | float | None
Rows = Sequence[Sequence[Cell]]


def markdown(header: Sequence[str], rows: Rows, aligned: bool = False) -> str:
    """A table. With `aligned`, the columns line up in a terminal too."""
    cells = [[printable(cell).replace("|", r"\|") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) * aligned for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * max(width, 3) for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def guarded(cell: Cell) -> Cell:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    is_formula = isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell)
    return f"'{cell}" if is_formula and not re.fullmatch(r"\s*[-+][\d.,]+([eE][-+]?\d+)?\s*", str(cell)) else cell


def as_csv(header: Sequence[str], rows: Rows) -> bytes:
    csv.writer(text := io.StringIO()).writerows([map(guarded, row) for row in (header, *rows)])
    return text.getvalue().encode(errors="backslashreplace")
