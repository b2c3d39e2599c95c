"""Reads records from JSON Lines or CSV, as experimenters save them."""

import csv
import io
import json
import re
from collections.abc import Iterator

from rl_lightning.errors import SettingError
from rl_lightning.files import FilePath, locate, read_text

Cell = str | float | list["Cell"] | dict[str, "Cell"] | None  # text, or whatever JSON holds
Record = tuple[int, dict[str, Cell]]  # with its line


def _name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def read_records(path: FilePath, required: tuple[str, ...]) -> list[Record]:
    """Each record, with its fields' names in lower case. Empty rows and what stands above the header are left out."""
    return parse_records(read_text(locate(path)), path, required)


def parse_records(text: str, path: FilePath, required: tuple[str, ...]) -> list[Record]:
    """`read_records` for the text of the file `path`."""
    text = io.StringIO(text, newline=None).read()
    is_json = re.search(r'^\s*\[?\s*\{\s*"', text, re.MULTILINE)
    records = list(_from_json(text, is_json.start(), path) if is_json else _from_csv(text, path, required))
    for line, record in records:
        if missing := [name for name in required if name not in record]:
            raise SettingError(f"{path}, line {line}: there is no {missing[0]}. The record has {', '.join(record)}.")
    if not records:
        raise SettingError(f"{path} holds no record.")
    return records


def _from_json(text: str, at: int, path: FilePath) -> Iterator[Record]:
    """Objects one after another, whether each has a line or they stand in an array."""
    decoder, between, line = json.JSONDecoder(), re.compile(r"[\s,\[\]\ufeff]*"), text.count("\n", 0, at) + 1
    while (start := between.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            record, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise SettingError(f"{path}, line {line}: this record is not valid JSON ({error.msg}).") from None
        if not isinstance(record, dict):
            raise SettingError(f"{path}, line {line}: a record must be an object, not {record!r:.60}.")
        yield line, {_name(name): value for name, value in record.items()}
        line += text.count("\n", start, at)


def _from_csv(text: str, path: FilePath, required: tuple[str, ...]) -> Iterator[Record]:
    lines = io.StringIO(text).readlines()
    for first, line in enumerate(lines):
        for separator in ",;\t|":
            header = [_name(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
            if set(required) <= set(header):
                yield from _rows(lines, first, header, separator, path)
                return
    raise SettingError(f"{path} is neither JSON Lines, nor a table whose header names {' and '.join(required)}.")


def _rows(lines: list[str], first: int, header: list[str], separator: str, path: FilePath) -> Iterator[Record]:
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise SettingError(f"{path}, line {first + 1}: the header names {twice[0]} twice.")
    reader = csv.reader(lines[first + 1 :], delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            line, cells = first + 1 + reader.line_num, [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                found = f"{len(cells)} cells for {len(header)} columns"
                raise SettingError(f"{path}, line {line}: {found}. Put lists in quotes.")
            if any(cells) and [_name(cell.lstrip("\ufeff")) for cell in cells] != header:  # as in joined files
                yield line, dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise SettingError(f"{path}, line {first + 1 + reader.line_num}: {error}.") from None
