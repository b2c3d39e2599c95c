"""How a CSV file is written, as its first megabyte shows, and its rows as DataFrames."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import IO, Any

import pandas as pd

from rl_lightning.errors import SettingError
from rl_lightning.files import encoding_of
from rl_lightning.memory.logs.columns import recognised

GROUPED = r"[-+]?[1-9]\d{{0,2}}(\{0}\d{{3}})+"  # a whole number with a mark between its thousands
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_HEAD_BYTES = 2**20
_TITLE_ROWS = 100
_SEPARATORS = ",;\t| "


class CsvFile:
    """Its header is the first of the rows, under any separator, that have the most known names."""

    def __init__(
        self, name: str, opened: Callable[[], AbstractContextManager[IO[bytes]]], mapping: Mapping[str, Any]
    ) -> None:
        self._name, self._open = name, opened
        with opened() as file:
            head = file.read(_HEAD_BYTES)
        if len(head) == _HEAD_BYTES:  # up to a line's end, which in UTF-16 has a second byte
            end = max(head.rfind(b"\n"), head.rfind(b"\r")) + 1
            head = head[: end + head.startswith(b"\0", end)]
        self._encoding = encoding_of(head)
        self._lines = io.StringIO(head.decode(self._encoding, "ignore"), newline=None).readlines()
        found = [
            (
                known := recognised(cells, mapping),
                separator != " ",
                -row * bool(known),
                sum(map(bool, cells)),
                -row,
                separator,
            )
            for separator in _SEPARATORS
            for row, cells in enumerate(itertools.islice(self._rows(separator), _TITLE_ROWS))
        ]
        if not found:
            raise SettingError(f"{name} is empty, or is no table.")
        *_, row, self.separator = max(found)
        if len(next(itertools.islice(self._rows(self.separator), -row, None))) == 1:  # one column shows no separator
            self.separator = ";" if any("," in line for line in self._lines[-row:]) else ","
        rows, self._header_row = list(self._rows(self.separator)), 1 - row
        self.header, self._head = [cell.strip("\ufeff\xa0 ") for cell in rows[-row]], rows[1 - row :]
        self._title = rows[:-row] if row else []

    def _rows(self, separator: str) -> Iterator[list[str]]:
        try:
            yield from csv.reader(self._lines, delimiter=separator, skipinitialspace=True)
        except csv.Error:
            return

    def _is_data(self, cells: list[str]) -> bool:
        return (
            len(list(filter(None, cells))) >= len(self.header) - 2 and len(list(filter(_NUMBER.fullmatch, cells))) > 1
        )

    def title_rows(self) -> int:
        """How many rows above the header are not empty. None of them may look like a step."""
        for row, cells in enumerate(self._title, 1):
            if self._is_data(cells):
                raise SettingError(
                    f"{self._name}, row {row}: this looks like a step, and stands above the header in row "
                    f"{self._header_row}. Give the file one header, above all of its steps."
                )
        return sum(map(any, self._title))

    def first_cells(self, places: Collection[int]) -> list[str]:
        return [row[place].strip() for row in self._head for place in places if place < len(row)]

    def decimal_mark(self, places: Collection[int]) -> str:
        """That of the numbers in these columns, or "" if none of them shows it. 1.250 alone does not."""
        cells = self.first_cells(places)
        for mark in ",.":
            fraction, grouped = re.compile(rf"[-+−]?[\d\s.,]*\{mark}\d+([eE].\d*)?"), re.compile(GROUPED.format(mark))
            if any(fraction.fullmatch(cell) and not grouped.fullmatch(cell) for cell in cells):
                return mark
        for row, cells in enumerate(self._head if self.separator != "," else (), self._header_row + 1):
            for cell in (cells[place] for place in places if place < len(cells)):
                if re.fullmatch(GROUPED.format("."), cell.strip()):
                    raise SettingError(
                        f"{self._name}, row {row}: the point in {cell!r} may mark decimals or thousands. Save the file "
                        "without thousands separators; or, if those are decimals, with commas between its cells."
                    )
        return ""

    def pieces(self, rows: int, decimal: str, texts: Collection[int]) -> Iterator[pd.DataFrame]:
        """With each row's number as its index. The columns at `texts` stay as they are written."""
        width, too_long = (
            len(self.header),
            "there are more cells than the header has. Quote a cell that has a separator",
        )
        options: dict[str, Any] = {
            "sep": r"\s+" if self.separator == " " else self.separator,
            "decimal": decimal or ".",
        }
        options |= {"names": range(width + 1), "index_col": False, "dtype": dict.fromkeys(texts, object)}
        options |= {"skip_blank_lines": False, "skipinitialspace": True, "keep_default_na": False, "na_values": [""]}
        options |= {"skiprows": self._header_row, "chunksize": rows, "low_memory": False}
        try:
            with self._open() as file, warnings.catch_warnings(action="ignore", category=pd.errors.ParserWarning):
                for piece in pd.read_csv(io.TextIOWrapper(file, self._encoding, newline=None), **options):
                    piece.index += self._header_row + 1
                    if (beyond := piece.pop(width).dropna().astype(str).str.strip() != "").any():
                        raise SettingError(f"{self._name}, row {beyond.idxmax()}: {too_long}.")
                    self._require_paired_quotes(piece)
                    yield piece
        except UnicodeDecodeError:
            raise SettingError(f"{self._name} is {self._encoding} only at its start. Save it as UTF-8.") from None
        except (pd.errors.ParserError, EOFError) as error:
            if found := re.search(r"fields in line (\d+)", str(error)):
                raise SettingError(f"{self._name}, row {found[1]}: {too_long}.") from None
            raise SettingError(f"{self._name} is no whole table: {str(error).strip()}") from None

    def _require_paired_quotes(self, piece: pd.DataFrame) -> None:
        """A stray quote makes one cell of all the rows up to the next."""
        for cells in (piece[place] for place in piece if piece[place].dtype.kind == "O"):
            for cell in (each for each in cells.unique() if isinstance(each, str) and "\n" in each):
                if self._is_data(cell.replace("\n", self.separator).split(self.separator)):
                    raise SettingError(
                        f"{self._name}, row {(cells == cell).idxmax()}: a quote opens here, and takes in the rows that "
                        "follow. Remove it, or close it in this cell."
                    )
