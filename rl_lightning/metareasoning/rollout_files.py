"""Reads rollout data, as it was written or as a spreadsheet has saved it again."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from rl_lightning.errors import SettingError
from rl_lightning.files import FilePath, decode, locate, read_text, reason
from rl_lightning.metareasoning.policies import INFORMATION
from rl_lightning.metareasoning.summaries import is_label, may_be_label
from rl_lightning.metareasoning.tables import Cell, parse_records

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
_NUMBERS = ("format_version", "step", "action", "return_to_go", "is_stop", "stop_value", *INFORMATION, "cost")
_COUNTERS = ("instance", "pair", "repeat")
_GROUPED = r"-?[1-9]\d{0,2},\d{3}"  # 1,234


def read_rollouts(path: FilePath) -> "pd.DataFrame":
    """The rows of `write_rollouts`, checked. `path` may be an fsspec URL."""
    import pandas as pd  # slow to import

    try:
        text = _text(path)
        with suppress(ValueError):  # a file that nobody has edited is read much faster this way
            table = pd.read_csv(io.BytesIO(text.encode()), dtype={"belief": "category"}, low_memory=False)
            plain = isinstance(table.index, pd.RangeIndex) and all(name == name.strip().lower() for name in table)
            if plain and {*_NUMBERS} <= {*table.select_dtypes("number")} and not next(_faults(table), None):
                return table
        table = _edited(text, path)
    except MemoryError:
        raise SettingError(f"Cannot read {path}: not enough memory.") from None
    if fault := next(_faults(table), None):
        raise SettingError(f"The rollouts file {path} {fault}.")
    return table.reset_index(drop=True)


def _text(path: FilePath) -> str:
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    file = locate(path)
    if not (packing := infer_compression(file.name)):
        return read_text(file)
    try:
        with file.open("rb") as packed, compr[packing](packed, mode="r") as unpacked:
            return decode(unpacked.read())
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        raise SettingError(f"Cannot read {path} as rollouts: {reason(error)}.") from None


def _is_summary(record: dict[str, Cell]) -> bool:
    cells = [record["format_version"], record["belief"]] if record.get("belief") else record.values()
    return any(is_label(cell) or may_be_label(cell) for cell in cells)


def _edited(text: str, path: FilePath) -> "pd.DataFrame":
    """The table, with each row's line as its index."""
    import pandas as pd

    rows = {line: record for line, record in parse_records(text, path, ("format_version",)) if not _is_summary(record)}
    table = pd.DataFrame(list(rows.values()), list(rows)).drop(columns="", errors="ignore").fillna("").astype(str)
    names = [name for name in table if name in _NUMBERS + _COUNTERS]
    cells = table[names].replace({"\u2212": "-", r"^\((.+)\)$": r"-\1"}, regex=True)
    if doubt := next(_doubts(cells), None):
        raise SettingError(f"The rollouts file {path} {doubt}. Save it without thousands separators.")
    table[names] = cells.replace(",", ".", regex=True).apply(pd.to_numeric, errors="coerce")
    for name in table.columns.difference([*names, "belief"]):  # the user's own
        with suppress(ValueError):
            table[name] = pd.to_numeric(table[name])
    if "belief" in table:
        table["belief"] = table.belief.where(table.belief != "").astype("category")
    return table


def _doubts(cells: "pd.DataFrame") -> Iterator[str]:
    """Why a comma in a number need not be a decimal one."""
    marked = [(*place, cell) for place, cell in cells.stack().items() if re.fullmatch(r"-?\d*[.,][\d.,eE+-]+", cell)]
    commas, points = ([each for each in marked if mark in each[2]] for mark in ",.")
    if commas and points:
        line, name, cell = min(commas, points, key=len)[0]
        yield f"has both commas and points in its numbers, such as {cell} for {name} in line {line}"
    if commas and all(re.fullmatch(_GROUPED, cell) for *_, cell in commas):
        line, name, cell = commas[0]
        yield f"has {cell} for {name} in line {line}, where the comma may be a decimal one or not"


def _faults(table: "pd.DataFrame") -> Iterator[str]:
    import pandas as pd

    if table.empty:
        yield "has no rows"
    if "format_version" in table and (first := table.format_version.iloc[0]) != FORMAT_VERSION and pd.notna(first):
        yield f"has format {first}, and this release reads format {FORMAT_VERSION}. Upgrade rl_lightning"
    yield from (f"has no column {name}" for name in ("belief", *_NUMBERS) if name not in table)
    for line in table.index[table.belief.isna()]:
        yield f"has no belief in line {line}. If that row is a summary or a note, delete it"
    for name in _NUMBERS:
        for line in table.index[~np.isfinite(pd.to_numeric(table[name], errors="coerce"))]:
            yield f"has no number for {name} in line {line}"
    for line in table.index[table.format_version != FORMAT_VERSION]:
        yield f"has format {table.format_version[line]} in line {line}, and this release reads format {FORMAT_VERSION}"
