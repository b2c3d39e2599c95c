"""A CSV file, a Parquet file or a DataFrame, read a piece at a time, and its cells as numbers."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import fsspec.compression
import fsspec.utils
import numpy as np
import pandas as pd

from rl_lightning.errors import SettingError, require_extra
from rl_lightning.files import explaining, locate
from rl_lightning.memory.logs.columns import Columns, plain, role_of
from rl_lightning.memory.logs.csv_file import GROUPED, CsvFile
from rl_lightning.memory.logs.kinds import MISSING, PARQUET, TRUTH

_CELLS_AT_ONCE = 2**20
_NUMBERS = ("observation", "next_observation", "action", "reward", "action_probability")


class Table:
    """`pieces` are DataFrames whose columns are numbered as `columns.header` is, and whose index numbers the rows.

    A CSV file's rows count from its first line, as in a spreadsheet. A DataFrame's and Parquet's count from 0.
    """

    def __init__(self, source: Any, mapping: Mapping[str, Any] | None, only: tuple[str, ...] = ()) -> None:
        """With `only`, the mapping's other roles do not count."""
        mapping = {key: value for key, value in (mapping or {}).items() if not only or _roles(key, value) & set(only)}
        self._source, self.separator, self.decimal = source, ",", ""  # the decimal mark, if the file shows one
        self._empty_rows = self._repeated_headers = self._title_rows = 0
        self._csv: CsvFile | None = None
        self._grouped = ""  # a cell that was read as thousands
        if isinstance(source, pd.DataFrame):
            named = any(name is not None and name not in source.columns for name in source.index.names)
            self.name, self._source = "The table", source.reset_index() if named else source
            self.columns = Columns(list(self._source.columns), mapping, self.name)
        elif str(source).lower().endswith(PARQUET):
            self.name = str(source)
            with self._parquet() as file:
                self.columns = Columns(file.schema_arrow.names, mapping, self.name)
        else:
            self.name = str(source)
            self._csv = file = CsvFile(self.name, self._open, mapping)
            self.columns, self.separator = Columns(file.header, mapping, self.name), file.separator
        self.columns.require("observation", "obs_* or observation_*", "[NAME, NAME]")
        if self._csv is not None:
            self._title_rows, self.decimal = self._csv.title_rows(), self._csv.decimal_mark(self._places(*_NUMBERS))

    def _places(self, *roles: str) -> list[int]:
        return [place for role in roles for place in self.columns.places[role].values()]

    def notes(self) -> list[str]:
        """What was left out or assumed in the pieces so far."""
        found = {
            f"{self._title_rows:,} row(s) above the header were taken for a title.": self._title_rows,
            f"{self._empty_rows:,} empty row(s) were left out.": self._empty_rows,
            f"{self._repeated_headers:,} row(s) that repeat the header were left out.": self._repeated_headers,
            f"The decimal mark is {self.decimal!r}, so {self._grouped} and the like count as thousands.": self._grouped,
        }
        return [note for note in found if found[note]]

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        unpack = fsspec.compression.compr[fsspec.utils.infer_compression(self.name)]
        with explaining(f"read {self.name}"), locate(self._source).open("rb") as file:
            yield unpack(file, mode="rb")

    @contextmanager
    def _parquet(self) -> Iterator[Any]:
        arrow, parquet = (require_extra(name, "parquet", "A Parquet file") for name in ("pyarrow", "pyarrow.parquet"))
        with self._open() as file:
            try:
                yield parquet.ParquetFile(file, pre_buffer=False)
            except arrow.ArrowException as error:
                raise SettingError(f"{self.name} is damaged, or is no Parquet file: {error}") from None

    def writes_fractions(self, role: str, piece: pd.DataFrame) -> bool:
        """Whether a role's numbers are given as floats, as 1.0 is."""
        if self._csv is not None:  # pandas also makes floats of whole numbers that have an empty row among them
            return any(re.search(r"\d[.,]\d", cell) for cell in self._csv.first_cells(self._places(role)))
        return any(np.asarray(piece[place].iloc[0]).dtype.kind == "f" for place in self._places(role))

    def pieces(self, as_text: bool = False) -> Iterator[pd.DataFrame]:
        """Without empty rows. With `as_text`, a CSV file's cells stay as they are written."""
        any_rows, first = False, self._places("observation")[0]
        for piece in self._read(max(_CELLS_AT_ONCE // len(self.columns.header), 1), as_text):
            if not pd.api.types.is_numeric_dtype(piece[first]) or piece[first].hasnans:
                piece = self._without_fillers(piece, first)
            if len(piece):
                any_rows = True
                yield piece
        if not any_rows:
            raise SettingError(f"{self.name} has no rows.")

    def _without_fillers(self, piece: pd.DataFrame, first: int) -> pd.DataFrame:
        """Less empty rows, and the headers of files that were joined."""
        header, text = self.columns.header, piece[first].astype(str).str.strip("\ufeff\xa0 \t")
        text = text.where(piece[first].notna(), "")
        blank, repeated = piece[text == ""].astype(object), piece[text == header[first]]
        for row, *cells in repeated.itertuples():
            if [plain(_text(cell)) for cell in cells] != list(map(plain, header)):
                raise SettingError(
                    f"{self.name}, row {row}: this header differs from the first. Put the columns in one order."
                )
        empty = blank.index[blank.map(lambda cell: _text(cell) == "").all(axis=1)]
        self._empty_rows += len(empty)
        self._repeated_headers += len(repeated)
        return piece.drop(empty).drop(repeated.index)

    def _read(self, rows: int, as_text: bool) -> Iterator[pd.DataFrame]:
        def numbered(piece: pd.DataFrame, start: int) -> pd.DataFrame:
            return piece.set_axis(range(piece.shape[1]), axis=1).set_axis(range(start, start + len(piece)))

        if isinstance(self._source, pd.DataFrame):
            yield from (numbered(self._source.iloc[i : i + rows], i) for i in range(0, len(self._source), rows))
        elif (csv := self._csv) is None:
            with self._parquet() as file:
                start = 0
                for batch in file.iter_batches(rows):
                    yield numbered(batch.to_pandas(ignore_metadata=True), start)
                    start += len(batch)
        else:
            others = set(range(len(csv.header))) - set(self._places(*_NUMBERS, "terminated", "truncated", "step"))
            codes = [place for place in others if any(re.match(r"0\d", cell) for cell in csv.first_cells([place]))]
            yield from csv.pieces(
                rows, self.decimal, range(len(csv.header)) if as_text else [*self._places("episode"), *codes]
            )

    def parse(self, cells: pd.Series) -> np.ndarray:
        """Numbers, with NaN for what is none. TRUE and yes are 1."""
        if pd.api.types.is_numeric_dtype(cells):
            return cells.to_numpy(np.float64, na_value=np.nan)
        codes, distinct = pd.factorize(cells)
        text = pd.Series(distinct, dtype=object).map(_text).str.lower().str.replace("−", "-")
        text = text.str.replace(r"(?<=\d)\s(?=\d{3}\b)", "", regex=True)
        if self.decimal:
            other = "." if self.decimal == "," else ","
            grouped = text.str.fullmatch(GROUPED.format(other) + rf"(\{self.decimal}\d*)?")
            self._grouped = self._grouped or next(iter(text[grouped]), "")
            text = text.where(~grouped, text.str.replace(other, "")).str.replace(other, "?").str.replace(",", ".")
        values = pd.to_numeric(text, errors="coerce").fillna(text.map(TRUTH))
        return np.append(values.to_numpy(np.float64, na_value=np.nan), np.nan)[codes]

    def numbers(self, piece: pd.DataFrame, role: str, optional: np.ndarray | None = None) -> np.ndarray:
        """A role's columns as float32 [rows, entries]. Rows that are `optional` may have gaps, which become 0."""
        blocks = []
        for place in self.columns.places[role].values():
            cells = piece[place]
            with np.errstate(over="ignore"):
                listed = isinstance(cells.iloc[0], list | tuple | np.ndarray)
                values = (self._stacked(cells) if listed else self.parse(cells)[:, None]).astype(np.float32)
            if (wrong := ~np.isfinite(values).all(1)).any():
                values[wrong] = 0
                self.require(
                    piece, place, np.asarray(~wrong if optional is None else ~wrong | optional), self._number_wanted
                )
            blocks.append(values)
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, 1)

    @property
    def _number_wanted(self) -> str:
        mark = {",": "a decimal comma, as elsewhere"}.get(self.decimal, "a decimal point and no thousands separators")
        return f"one finite number. For a category, make a column of 0 and 1 for each word. Write numbers with {mark}"

    def _stacked(self, cells: pd.Series) -> np.ndarray:
        """Of cells that hold lists, as Parquet's may. One of another length becomes NaN."""
        rows = [pd.to_numeric(np.ravel(cell), errors="coerce") for cell in cells]
        return np.stack([row if len(row) == len(rows[0]) else np.full(len(rows[0]), np.nan) for row in rows])

    def require(self, piece: pd.DataFrame, place: int, sound: np.ndarray, wanted: str, filler: str = "") -> None:
        """Refuse the first cell of a column that is not sound. `filler` says what a gap may be filled with."""
        if not sound.all():
            row, name = piece.index[sound.argmin()], self.columns.header[place]
            if (cell := _text(piece[place].loc[row])).lower() in MISSING:
                remedy = filler or "Fill it in, or end the episode before it."
                raise SettingError(f"{self.name}, row {row}: {name!r} has a gap{f', {cell!r}' * bool(cell)}. {remedy}")
            raise SettingError(f"{self.name}, row {row}: {name!r} has {cell!r:.60}, and needs {wanted}.")


def _text(cell: Any) -> str:
    return "" if pd.api.types.is_scalar(cell) and pd.isna(cell) else str(cell).strip()


def _roles(key: str, value: Any) -> set[str]:
    return {role_of(key)[0], role_of(value)[0] if isinstance(value, str) else ""}
