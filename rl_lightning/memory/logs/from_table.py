"""From a table's rows to episodes."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from rl_lightning.errors import SettingError
from rl_lightning.memory.logs import steps
from rl_lightning.memory.logs.kinds import (
    ACTION_COLUMNS,
    ACTION_NAMES,
    MISSING,
    OBSERVATION_COLUMNS,
    TRUTH,
    Reading,
    folded,
)
from rl_lightning.memory.logs.table import Table
from rl_lightning.memory.tape import Tape
from rl_lightning.state import State

_MOST_WORDS = 10_000
_NO_WORD = "Fill it in. If that is an action, list all actions in action_names."


def _word(cell: Any) -> str:
    return f"{cell:.12g}" if isinstance(cell, float) else " ".join(str(cell).split())


class _Actions:
    """The action's columns: numbers, or words, which are numbered in the order of the alphabet unless one is given."""

    def __init__(self, table: Table, reading: Reading, first: pd.DataFrame) -> None:
        self._table, self._given, self._choices = (
            table,
            reading.action_names is not None,
            reading.action_type == "discrete",
        )
        self._place, *others = table.columns.places["action"].values()
        self._words = {folded(_word(name)): (i, _word(name)) for i, name in enumerate(reading.action_names or ())}
        if len(self._words) != len(reading.action_names or ()):
            raise SettingError(f"action_names has a name twice: {reading.action_names}.", "action_names")
        cells, self.are_words = first[self._place], False
        self.whole = not table.writes_fractions("action", first)
        if others or reading.action_type == "continuous" or isinstance(cells.iloc[0], list | tuple | np.ndarray):
            return
        numeric = pd.Series(table.parse(cells), cells.index).notna()
        if not pd.api.types.is_numeric_dtype(cells) or pd.api.types.is_bool_dtype(cells):
            numeric &= ~cells.astype(str).str.strip().str.lower().isin(list(TRUTH))
        wordy = ~numeric & cells.notna()
        if wordy.any() and numeric.any() and not (self._given or reading.action_type):
            rarer = (wordy if wordy.sum() <= numeric.sum() else numeric).to_numpy()
            wanted = 'numbers or words, not both. Mend the cell; or, if each is a choice, give action_type="discrete"'
            table.require(first, self._place, ~rarer, wanted)
        self.are_words = bool(wordy.any()) or (
            self._given and not np.isnan(table.parse(pd.Series(list(self._words)))).any()
        )

    def read(self, piece: pd.DataFrame) -> np.ndarray:
        if not self.are_words:
            numbers = self._table.numbers(piece, "action")
            self.whole = self.whole and not (numbers % 1).any()
            return numbers
        codes, distinct = pd.factorize(piece[self._place])
        words = [_word(cell) for cell in distinct]
        for word in () if self._given else (word for word in words if word.lower() not in MISSING):
            self._words.setdefault(folded(word), (len(self._words), word))
        numbers = np.array([*(self._words.get(folded(word), [-1])[0] for word in words), -1])[codes]
        known = ", ".join(name for _, name in self._words.values())
        self._table.require(piece, self._place, numbers >= 0, f"one of the actions {known:.300}", _NO_WORD)
        self._table.require(
            piece, self._place, numbers < _MOST_WORDS, f"one of at most {_MOST_WORDS:,} different words"
        )
        return numbers

    def finish(self, action: np.ndarray) -> tuple[np.ndarray, list[str] | None]:
        """All actions, and their names if they have any."""
        if not self.are_words:
            action = action[:, 0] if action.shape[1] == 1 else action
            seen = np.unique(action) if self._choices and action.ndim == 1 and not self._given else np.zeros(1)
            if len(seen) <= _MOST_WORDS and ((seen % 1).any() or seen[-1] - seen[0] >= len(seen)):  # as 0, 50 and 500
                return np.searchsorted(seen, action), [np.format_float_positional(each, trim="-") for each in seen]
            return action.astype(np.int64) if self.whole else action, self._names(list(self._words)) or None
        order = list(self._words) if self._given else sorted(self._words)
        return np.argsort([self._words[key][0] for key in order])[action], self._names(order)

    def _names(self, keys: list[str]) -> list[str]:
        return [self._words[key][1] for key in keys]


def episode_keys(table: Table, piece: pd.DataFrame) -> np.ndarray:
    """A number for each row that is the same within an episode."""
    (place,) = table.columns.places["episode"].values()
    codes, distinct = pd.factorize(cells := piece[place])
    names = np.asarray(distinct.astype(str).str.strip(), object) if cells.dtype.kind == "O" else np.asarray(distinct)
    table.require(piece, place, codes >= 0, "")
    return pd.util.hash_array(names, categorize=False)[codes]


def _step_or_time(table: Table, piece: pd.DataFrame, place: int) -> dict[str, np.ndarray]:
    cells, wanted = piece[place], "a whole number, or a time such as 2024-03-31 14:00. Or sort the rows, oldest first"
    wanted += ", and give columns={step: null}"
    if cells.dtype.kind != "M" and not np.isnan(table.parse(cells[:1])[0]):
        table.require(piece, place, (step := table.parse(cells)) % 1 == 0, wanted)
        return {"step": step}
    times = pd.to_datetime(cells, errors="coerce", utc=True, format="ISO8601")
    table.require(piece, place, times.notna().to_numpy(), wanted)
    return {"time": (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()}


def _fields(table: Table, piece: pd.DataFrame, actions: _Actions) -> dict[str, np.ndarray]:
    places, fields = (
        table.columns.places,
        {"observation": table.numbers(piece, "observation"), "action": actions.read(piece)},
    )
    for role in filter(places.get, ("terminated", "truncated")):
        (place,) = places[role].values()
        flags = table.parse(piece[place])
        table.require(
            piece, place, (flags == 0) | (flags == 1), "true or false, 1 or 0, or yes or no", "Write false or 0 there."
        )
        fields[role] = flags == 1
    if table.columns.single_steps:
        fields["terminated"] = np.ones(len(piece), bool)
    for role in filter(places.get, ("reward", "action_probability")):
        fields[role] = table.numbers(piece, role)[:, 0]
    for place in places["action_probability"].values():
        table.require(piece, place, fields["action_probability"] > 0, "a probability above 0")
    for place in () if table.columns.single_steps else places["step"].values():
        fields.update(_step_or_time(table, piece, place))
    if places["next_observation"]:
        fields["next_observation"] = table.numbers(piece, "next_observation", optional=fields.get("terminated"))
    if places["episode"] and not table.columns.single_steps:
        fields["episode"] = episode_keys(table, piece)
    return fields


def read(source: Any, reading: Reading) -> State:
    """The arguments of `Demonstrations`."""
    table, tapes = Table(source, reading.columns), defaultdict[str, Tape](Tape)
    columns, actions = table.columns, None
    columns.require_log()
    jumps, count = [np.zeros((0, 2), np.int64)], 0  # the steps whose row does not follow the one before, with that row
    for piece in table.pieces():
        actions = actions or _Actions(table, reading, piece)
        for role, array in _fields(table, piece, actions).items():
            tapes[role].append(array)
        rows = piece.index.to_numpy()
        (apart,) = (np.diff(rows, prepend=-2) != 1).nonzero()
        jumps.append(np.stack([count + apart, rows[apart]], 1))
        count += len(rows)
    assert actions is not None
    starts, rows = np.concatenate(jumps).T

    def row_of(step: int) -> int:
        before = np.searchsorted(starts, step, "right") - 1
        return int(rows[before] + step - starts[before])

    fields = {role: tape.drain() for role, tape in tapes.items()}
    if {"step", "time"} <= fields.keys():
        raise SettingError(
            f"{table.name}'s column {columns.names('step')[0]!r} has both numbers and times. Keep to one."
        )
    fields["action"], names = actions.finish(fields["action"])
    layout = {OBSERVATION_COLUMNS: list(columns.places["observation"]), ACTION_COLUMNS: list(columns.places["action"])}
    notes = table.notes()
    notes += [f"These columns are not used: {', '.join(map(repr, columns.unused)):.400}."] * bool(columns.unused)
    joined = steps.as_episodes(fields, table.name, row_of)
    return joined | {"layout": layout | ({ACTION_NAMES: names} if names else {}), "notes": notes + joined["notes"]}
