"""An agent's actions for the rows of a table."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_lightning.core.data import log_spaces
from rl_lightning.core.data.experts import loaded
from rl_lightning.core.estimates.choices import ROWS_AT_ONCE, remembers
from rl_lightning.core.estimates.judge import reading_of
from rl_lightning.errors import SettingError, warn
from rl_lightning.memory.logs.columns import lists_columns
from rl_lightning.memory.logs.kinds import ACTION_COLUMNS, ACTION_NAMES, OBSERVATION_COLUMNS, Reading, is_table
from rl_lightning.networks import Policy, nesting
from rl_lightning.networks.moments import Standardizer

if TYPE_CHECKING:
    import pandas as pd

_FAR = 10


class Recommender:
    """Reads a table's observations, a piece at a time. Of its other columns, only `episode` is ever needed."""

    def __init__(self, agent: Any, source: Any, reading: Reading, deterministic: bool) -> None:
        from rl_lightning.memory.logs.table import Table  # pandas is slow to import

        if not is_table(source):
            raise SettingError(
                f"Actions are recommended for a CSV file, a Parquet file or a DataFrame, not {source!r:.80}."
            )
        self._policy: Policy = agent.policy
        reading, layout = reading_of(agent, reading, source), self._policy.layout or {}
        self._in_order = remembers(self._policy) or self._policy.history is not None
        # A table of new cases need not have the other columns that the agent learned from.
        self.table: Table = Table(source, reading.columns, only=("observation", *["episode"] * self._in_order))
        found, by_place = list(self.table.columns.places["observation"]), lists_columns(reading.columns, "observation")
        self._places = log_spaces.places_of(layout.get(OBSERVATION_COLUMNS), found, "observation", by_place)
        self._words, self._entries = layout.get(ACTION_NAMES) or reading.action_names, layout.get(ACTION_COLUMNS)
        self._deterministic, self._episodes, self._running = deterministic, set[int](), -1
        # Until it has given its one warning.
        self._standardizer = next((each for each in self._policy.modules() if isinstance(each, Standardizer)), None)
        if self._in_order:
            self.table.columns.require("episode", "episode", "NAME")

    def pieces(self, as_text: bool) -> Iterator["pd.DataFrame"]:
        """The table's rows, under its own names, with the recommended actions after them."""
        for piece in self.table.pieces(as_text):
            added = self._columns(self._act(piece))
            kept = [place for place, name in enumerate(self.table.columns.header) if name not in added]
            yield piece[kept].rename(columns=dict(enumerate(self.table.columns.header))).assign(**added)

    def _act(self, piece: "pd.DataFrame") -> list[Any]:
        from rl_lightning.memory.logs.from_table import episode_keys

        policy, rows = self._policy, self.table.numbers(piece, "observation")
        rows = log_spaces.shaped(rows if self._places is None else rows[:, self._places], policy.observations.space)
        policy.observations.checked(rows, "The table's observation")
        self._mention_outliers(rows, piece.index)
        if not self._in_order:
            starts = range(0, len(rows), ROWS_AT_ONCE)
            return [policy.act(rows[i : i + ROWS_AT_ONCE], deterministic=self._deterministic) for i in starts]
        actions = []
        for row, observation, key in zip(piece.index, rows, episode_keys(self.table, piece).tolist(), strict=True):
            if (start := key != self._running) and key in self._episodes:
                raise SettingError(f"{self.table.name}, row {row}: this agent remembers, so sort the rows by episode.")
            self._episodes.add(key)
            self._running = key
            actions.append(policy.act(observation[None], episode_start=start, deterministic=self._deterministic))
        return actions

    def _mention_outliers(self, rows: np.ndarray, numbers: "pd.Index") -> None:
        """Such as a column in another unit. A 0 or a 1 may be a rare category, and is let pass."""
        if (standardizer := self._standardizer) is None or standardizer.mean.shape != rows.shape[1:]:
            return
        distance = np.abs(rows - standardizer.mean.tolist()) * standardizer.scale.tolist()
        if (far := ((distance > _FAR) & (rows != 0) & (rows != 1)).reshape(len(rows), -1)).any():
            row, entry = np.argwhere(far)[0]
            self._standardizer = None
            warn(
                f"{self.table.name}, row {numbers[row]}: the value {rows[row].flat[entry]:g} is more than {_FAR} "
                "standard deviations from what the agent learned from, so its action is a guess. Check the units. "
                "Later rows of this kind are not listed."
            )

    def _columns(self, batches: list[Any]) -> dict[str, np.ndarray]:
        flat, columns = [nesting.flatten(batch) for batch in batches], {}
        for key in flat[0]:
            action = np.concatenate([each[key] for each in flat])
            if self._words and action.ndim == 1:
                action = _as_given(self._words)[action - getattr(self._policy.actions.space, "start", 0)]
            action = action.reshape(len(action), -1)
            entries = self._entries if len(self._entries or ()) == action.shape[1] else range(action.shape[1])
            for entry, values in zip(entries or (), action.T, strict=True):
                columns["_".join(filter(None, ["recommended_action", key, str(entry) * (action.shape[1] > 1)]))] = (
                    values
                )
        return columns


def _as_given(names: Sequence[str]) -> np.ndarray:
    """Choices that were numbers are numbers again."""
    numeric = all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", name) for name in names)
    return np.array([json.loads(name) for name in names]) if numeric else np.array(names, object)


def recommend(
    agent: Any, table: Any, *, columns: Mapping[str, Any] | None = None, deterministic: bool = True, trust: bool = False
) -> "pd.DataFrame":
    """A table with the agent's action for each row, in `recommended_action` or `recommended_action_*`.

    Args:
        agent: An agent, or a checkpoint's path.
        table: A DataFrame, or the path of a CSV or Parquet file, with the observation's columns.
        columns: The table's own names. Default: those that the agent learned with.
        deterministic: Take the best action instead of sampling one.
        trust: Allow a checkpoint to name code of its own.
    """
    import pandas as pd

    recommender = Recommender(loaded(agent, trust), table, Reading(columns), deterministic)
    result = pd.concat(recommender.pieces(as_text=False))
    if not isinstance(table, pd.DataFrame):
        return result.reset_index(drop=True)
    added = result[[name for name in result if str(name).startswith("recommended_action")]].reindex(range(len(table)))
    return table.assign(**{name: added[name].to_numpy() for name in added})
