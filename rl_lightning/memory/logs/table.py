"""A CSV file, a Parquet file or a DataFrame, read a piece at a time, and its cells as numbers."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import fsspec.compression
import fsspec.utils
import numpy as np
import pandas as pd

from rl_lightning.errors import SettingError, require_extra
from rl_lightning.files import encoding_of, explaining, locate
from rl_lightning.memory.logs.columns import Columns, recognised, role_of
from rl_lightning.memory.logs.kinds import PARQUET, TRUTH

_HEAD_BYTES = 2**20  # of a CSV file, which show how it is written
_TITLE_ROWS = 100
_CELLS_AT_ONCE = 2**20
_SEPARATORS = ",;\t| "
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(\{0}\d{{3}})+"  # a whole number with a mark between its thousands


class Table:
    """`pieces` are DataFrames whose columns are numbered as `columns.header` is, and whose index numbers the rows.

    A CSV file's rows count from its first line, as in a spreadsheet. A DataFrame's and Parquet's count from 0.
    """

    def __init__(self, source: Any, mapping: Mapping[str, Any] | None, only: tuple[str, ...] = ()) -> None:
        """With `only`, the mapping's other roles do not count."""
        mapping = {key: value for key, value in (mapping or {}).items() if not only or _roles(key, value) & set(only)}
        self._source, self.separator, self.decimal = source, ",", ""  # the decimal mark, if the file shows one
        self.empty_rows = self.repeated_headers = 0
        self._head: list[list[str]] = []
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
            self.columns = Columns(self._find_header(mapping), mapping, self.name)
            self._find_decimal_mark()
        self.columns.require("observation", "obs_* or observation_*", "[NAME, NAME]")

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

    def _find_header(self, mapping: Mapping[str, Any]) -> list[str]:
        """It is the row, and the separator, that give the most known names."""
        with self._open() as file:
            head = file.read(_HEAD_BYTES)
        self._encoding = encoding_of(head[: head.rfind(b"\n") + 2 & ~1] if len(head) == _HEAD_BYTES else head)
        lines = io.StringIO(head.decode(self._encoding, "ignore"), newline=None).readlines()
        lines = lines[: -1 if len(head) == _HEAD_BYTES else None]

        def rows(separator: str) -> Iterator[list[str]]:
            try:
                yield from csv.reader(lines, delimiter=separator, skipinitialspace=True)
            except csv.Error:
                return

        found = [
            (recognised(cells, mapping), separator != " ", sum(map(bool, cells)), -row, separator, cells)
            for separator in _SEPARATORS
            for row, cells in enumerate(itertools.islice(rows(separator), _TITLE_ROWS))
        ]
        if not found:
            raise SettingError(f"{self.name} is empty, or is no table.")
        *_, row, self.separator, header = max(found, key=lambda each: each[:4])
        self._first_row, self._head = 2 - row, list(rows(self.separator))[1 - row :]
        return [name.strip("\ufeff\xa0 ") for name in header]

    def _first_cells(self, *roles: str) -> list[str]:
        places = [place for role in roles for place in self.columns.places[role].values()]
        return [row[place].strip() for row in self._head for place in places if place < len(row)]

    def _find_decimal_mark(self) -> None:
        cells = self._first_cells("observation", "next_observation", "action", "reward", "action_probability")
        for mark in ",.":
            fraction, grouped = re.compile(rf"[-+−]?[\d\s.,]*\{mark}\d+([eE].\d*)?"), re.compile(_GROUPED.format(mark))
            if any(fraction.fullmatch(cell) and not grouped.fullmatch(cell) for cell in cells):
                self.decimal = mark
                return

    def writes_fractions(self, role: str, piece: pd.DataFrame) -> bool:
        """Whether a role's numbers are given as floats, as 1.0 is."""
        if self._head:  # pandas also makes floats of whole numbers that have an empty row among them
            return any(re.search(r"\d[.,]\d", cell) for cell in self._first_cells(role))
        return any(np.asarray(piece[place].iloc[0]).dtype.kind == "f" for place in self.columns.places[role].values())

    def pieces(self, as_text: bool = False) -> Iterator[pd.DataFrame]:
        """Without empty rows. With `as_text`, a CSV file's cells stay as they are written."""
        header, any_rows = self.columns.header, False
        first = next(iter(self.columns.places["observation"].values()))
        for piece in self._read(max(_CELLS_AT_ONCE // len(header), 1), as_text):
            if not pd.api.types.is_numeric_dtype(piece[first]) or piece[first].hasnans:
                text = piece[first].astype(str).str.strip("\ufeff\xa0 \t").fillna("")
                blank, repeated = piece[text == ""], text == header[first]
                empty = blank.index[blank.astype(object).map(lambda cell: _text(cell) == "").all(axis=1)]
                self.empty_rows, self.repeated_headers = (
                    self.empty_rows + len(empty),
                    self.repeated_headers + repeated.sum(),
                )
                piece = piece[~repeated].drop(empty)
            if len(piece):
                any_rows = True
                yield piece
        if not any_rows:
            raise SettingError(f"{self.name} has no rows.")

    def _read(self, rows: int, as_text: bool) -> Iterator[pd.DataFrame]:
        def numbered(piece: pd.DataFrame, start: int) -> pd.DataFrame:
            return piece.set_axis(range(piece.shape[1]), axis=1).set_axis(range(start, start + len(piece)))

        if isinstance(self._source, pd.DataFrame):
            yield from (numbered(self._source.iloc[i : i + rows], i) for i in range(0, len(self._source), rows))
        elif self.name.lower().endswith(PARQUET):
            with self._parquet() as file:
                start = 0
                for batch in file.iter_batches(rows):
                    yield numbered(batch.to_pandas(ignore_metadata=True), start)
                    start += len(batch)
        else:
            yield from self._read_csv(rows, as_text)

    def _read_csv(self, rows: int, as_text: bool) -> Iterator[pd.DataFrame]:
        width, too_long = (
            len(self.columns.header),
            "more cells than the header has. Put a cell with a separator in quotes",
        )
        texts = range(width) if as_text else self.columns.places["episode"].values()
        options: dict[str, Any] = {
            "sep": r"\s+" if self.separator == " " else self.separator,
            "decimal": self.decimal or ".",
        }
        options |= {"names": range(width + 1), "index_col": False, "dtype": dict.fromkeys(texts, object)}
        options |= {"skip_blank_lines": False, "skipinitialspace": True, "keep_default_na": False, "na_values": [""]}
        try:
            with self._open() as file, warnings.catch_warnings(action="ignore", category=pd.errors.ParserWarning):
                text = io.TextIOWrapper(file, self._encoding, newline=None)
                for piece in pd.read_csv(
                    text, skiprows=self._first_row - 1, chunksize=rows, low_memory=False, **options
                ):
                    piece.index += self._first_row
                    if len(beyond := piece.pop(width).dropna()) and (beyond := beyond.map(_text) != "").any():
                        raise SettingError(f"{self.name}, row {beyond.idxmax()}: there are {too_long}.")
                    yield piece
        except UnicodeDecodeError:
            raise SettingError(
                f"{self.name} begins as {self._encoding}, and goes on otherwise. Save it as UTF-8."
            ) from None
        except (pd.errors.ParserError, EOFError) as error:
            if found := re.search(r"fields in line (\d+)", str(error)):
                raise SettingError(f"{self.name}, row {found[1]}: there are {too_long}.") from None
            raise SettingError(f"{self.name} is no whole table: {str(error).strip()}") from None

    def parse(self, cells: pd.Series) -> np.ndarray:
        """Numbers, with NaN for what is none. TRUE and yes are 1."""
        if pd.api.types.is_numeric_dtype(cells):
            return cells.to_numpy(np.float64, na_value=np.nan)
        codes, distinct = pd.factorize(cells)
        text = pd.Series(distinct, dtype=object).map(_text).str.lower().str.replace("−", "-")
        text = text.str.replace(r"(?<=\d)\s(?=\d{3}\b)", "", regex=True)
        if self.decimal:
            other = "." if self.decimal == "," else ","
            grouped = text.str.fullmatch(_GROUPED.format(other) + rf"(\{self.decimal}\d*)?")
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
        return f"one finite number. Write it with {mark}. For a category, make a column of 0 and 1 for each word"

    def _stacked(self, cells: pd.Series) -> np.ndarray:
        """Of cells that hold lists, as Parquet's may. One of another length becomes NaN."""
        rows = [pd.to_numeric(np.ravel(cell), errors="coerce") for cell in cells]
        return np.stack([row if len(row) == len(rows[0]) else np.full(len(rows[0]), np.nan) for row in rows])

    def require(self, piece: pd.DataFrame, place: int, sound: np.ndarray, wanted: str) -> None:
        """Refuse the first cell of a column that is not sound."""
        if not sound.all():
            row, name = piece.index[sound.argmin()], self.columns.header[place]
            cell = _text(piece[place].loc[row])
            if cell.lower() in ("", "nan", "na", "n/a", "null", "-"):
                raise SettingError(
                    f"{self.name}, row {row}: {name!r} has a gap. Fill it in, or end the episode before it."
                )
            raise SettingError(f"{self.name}, row {row}: {name!r} has {cell!r:.60}, and needs {wanted}.")


def _text(cell: Any) -> str:
    return "" if pd.api.types.is_scalar(cell) and pd.isna(cell) else str(cell).strip()


def _roles(key: str, value: Any) -> set[str]:
    return {role_of(key)[0], role_of(value)[0] if isinstance(value, str) else ""}
