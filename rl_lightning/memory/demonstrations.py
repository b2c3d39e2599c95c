"""Recorded episodes, and the file that holds them."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from rl_lightning.batch import Batch, Tree, batch_size, map_leaves, named_leaves
from rl_lightning.errors import SettingError, suggest
from rl_lightning.files import FilePath, locate, replacing
from rl_lightning.memory import minari_sets
from rl_lightning.memory.archives import read_arrays
from rl_lightning.memory.logs import steps as flat
from rl_lightning.memory.logs.kinds import ActionType, Reading, is_table
from rl_lightning.networks import nesting

# 2 adds Dict and Tuple actions, and 3 what a log may have. A file says the lowest that holds it, for earlier releases.
FORMAT_VERSION = 3
_NESTED = ("observation", "action")
_NEEDED = ("observation", "action", "length")
_OF_LOGS = ("action_probability", "last_observed")
_OPTIONAL = ("reward", "terminated", "success", "action_mask", *_OF_LOGS)


class Demonstrations:
    """Whole episodes, one after another. An episode of L steps has L + 1 observations."""

    spaces: tuple[gym.Space, gym.Space] | None = None  # of observations and actions, if the source states them

    def __init__(
        self,
        *,
        observation: ArrayLike | Mapping[str, ArrayLike],
        action: ArrayLike | Mapping[str, ArrayLike],
        length: ArrayLike,
        reward: ArrayLike | None = None,
        terminated: ArrayLike | None = None,
        success: ArrayLike | None = None,
        action_mask: ArrayLike | None = None,
        action_probability: ArrayLike | None = None,
        last_observed: ArrayLike | None = None,
        layout: Mapping[str, Sequence[str]] | None = None,
        notes: Sequence[str] = (),
        origin: str = "The first step",
    ) -> None:
        """
        Args:
            observation: [steps + episodes, ...], or a dictionary of those. Nested keys are joined with "/".
            action: [steps, ...], as the environment takes them; or likewise a dictionary of those.
            length: The steps of each episode.
            reward: [steps]. Only learning from rewards needs them.
            terminated: For each episode, whether it ended for good, and was not merely cut. Default: none did.
            success: For each episode.
            action_mask: [steps + episodes, options]: the legal actions at each observation.
            action_probability: [steps]: that with which the logging policy took each action.
            last_observed: For each episode, false if its last observation is unknown, and only fills the place.
            layout: Lists of names: "observation_columns", "action_columns", and for Discrete ones "actions".
            notes: What a user should know about how they were read.
            origin: Where the first step stands in their source, for errors.
        """
        length = _array("length", length)
        if length.ndim != 1 or not len(length) or (length < 1).any() or (length % 1).any():
            raise SettingError(f"The demonstrations' length must list each episode's steps, not {length!r:.80}.")
        self.length = length.astype(np.int64)
        episodes, steps = len(length), int(length.sum())
        seen = steps + episodes
        self.observation, self.action = _arrays("observation", observation, seen), _arrays("action", action, steps)
        self.reward = None if reward is None else _array("reward", reward, (steps,))
        flags = np.zeros(episodes) if terminated is None else terminated
        self.terminated = _array("terminated", flags, (episodes,)).astype(bool)
        self.success = None if success is None else _array("success", success, (episodes,)).astype(bool)
        self.action_mask = None if action_mask is None else _array("action_mask", action_mask, (seen, ...)) != 0
        self.action_probability = self.last_observed = None
        if action_probability is not None:
            self.action_probability = _array("action_probability", action_probability, (steps,))
            if (never := self.action_probability <= 0).any():
                raise SettingError(
                    f"The demonstrations' action_probability must be above 0, unlike in row {never.argmax()}."
                )
        if last_observed is not None:
            self.last_observed = _array("last_observed", last_observed, (episodes,)).astype(bool)
        self.layout = {part: list(map(str, names)) for part, names in (layout or {}).items()}
        self.notes, self.origin = list(notes), origin

    def _fields(self) -> dict[str, Any]:
        return {name: value for name in (*_NEEDED, *_OPTIONAL) if (value := getattr(self, name)) is not None}

    def __len__(self) -> int:
        """The number of episodes."""
        return len(self.length)

    def __repr__(self) -> str:
        return f"Demonstrations({len(self):,} episodes, {self.length.sum():,} steps)"

    def __iter__(self) -> Iterator[Batch]:
        """Each episode, with the fields that the constructor takes, less `length`."""
        for i, (end, length) in enumerate(zip(self.length.cumsum(), self.length, strict=True)):
            steps, seen = slice(end - length, end), slice(end - length + i, end + i + 1)
            where = {
                "observation": seen,
                "action_mask": seen,
                "action": steps,
                "reward": steps,
                "action_probability": steps,
            }
            fields = {name: value for name, value in self._fields().items() if name != "length"}
            yield Batch({name: Batch(field=value).take(where.get(name, i)).field for name, value in fields.items()})

    @classmethod
    def from_episodes(cls, episodes: Sequence[Mapping[str, Any]]) -> "Demonstrations":
        """Join episodes such as iterating gives: `observation` [L + 1, ...], `action` [L, ...] and any others."""
        if not len(episodes):
            raise SettingError("Demonstrations need at least one episode.")
        lengths = [batch_size(episode["action"]) for episode in episodes]
        for i, (episode, length) in enumerate(zip(episodes, lengths, strict=True)):
            if (found := {len(array) for array in named_leaves(episode["observation"]).values()}) != {length + 1}:
                raise SettingError(f"Episode {i} has {length} actions, so it needs {length + 1} observations: {found}.")
        joined = Batch()
        for name in (name for name in episodes[0] if all(each.get(name) is not None for each in episodes)):
            join: Callable[..., np.ndarray] = (
                np.array if name in ("terminated", "success", "last_observed") else np.concatenate
            )
            joined[name] = map_leaves(lambda *pieces, join=join: join(pieces), *(each[name] for each in episodes))
        return cls(**joined, length=lengths)

    def arrays(self) -> dict[str, np.ndarray]:
        """The contents under their names in a file."""
        arrays = nesting.flatten(self._fields())
        if self.layout:
            arrays["layout"] = np.frombuffer(json.dumps(self.layout).encode(), np.uint8)
        version = 3 if arrays.keys() & {"layout", *_OF_LOGS} else 2 if isinstance(self.action, dict) else 1
        return {"format_version": np.array(version), **arrays}

    @classmethod
    def from_steps(cls, **fields: Any) -> "Demonstrations":
        """From arrays with a row for each step, which are named as a table's columns are, or as D4RL's arrays.

        They are `observation` and `action`; `episode`, or `terminated` and `truncated`, or all three; and optionally
        `reward`, `next_observation`, `action_probability` and `step`.
        """
        return cls(**flat.from_arrays(fields))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Demonstrations":
        """From what `arrays` gives, from the arrays of the `imitation` package, or as `from_steps` does."""
        if arrays.keys() >= flat.IMITATION:
            return cls(**flat.from_imitation(arrays))
        if not arrays.keys() & {"length", "format_version"}:
            return cls.from_steps(**arrays)
        prefixes = tuple(f"{field}/" for field in _NESTED)
        fields: dict[str, Any] = {name: arrays[name] for name in arrays if not name.startswith(prefixes)}
        if (version := np.asarray(fields.pop("format_version", 1)).tolist()) not in range(1, FORMAT_VERSION + 1):
            raise SettingError(
                f"The demonstrations have format {version!r}, and this release reads 1 to {FORMAT_VERSION}. "
                "Upgrade rl_lightning."
            )
        for field in _NESTED:
            if entries := {name.partition("/")[2]: arrays[name] for name in arrays if name.startswith(f"{field}/")}:
                fields[field] = entries
        if "layout" in fields:
            fields["layout"] = _layout(fields["layout"])
        for name in fields.keys() - {*_NEEDED, *_OPTIONAL, "layout"}:
            raise SettingError(f"Demonstrations have no field {name!r}.{suggest(name, _NEEDED + _OPTIONAL)}")
        if missing := [name for name in _NEEDED if name not in fields]:
            raise SettingError(f"The demonstrations lack {' and '.join(missing)}.")
        return cls(**fields)

    def save(self, path: FilePath) -> None:
        """Write a NumPy `.npz` archive, to a path or an fsspec URL. A failure leaves any earlier file whole."""
        arrays: dict[str, Any] = {name: _array(name, array) for name, array in self.arrays().items()}  # so no pickle
        with replacing(locate(path)) as file:
            np.savez_compressed(file, **arrays)

    @classmethod
    def load(
        cls,
        source: Any,
        *,
        columns: Mapping[str, Any] | None = None,
        action_type: ActionType | None = None,
        action_names: Sequence[str] | None = None,
    ) -> "Demonstrations":
        """Read episodes. The other arguments are for tables.

        Args:
            source: The path or fsspec URL of an .npz, CSV or Parquet file; "minari:ID" for a local Minari data set;
                a DataFrame; or a dictionary of arrays.
            columns: The table's own names, such as {"episode": "patient", "observation": ["age", "pulse"]}.
            action_type: "discrete" allows numbers among actions that are words.
            action_names: The words, in the order of the actions' numbers. Default: that of the alphabet.
        """
        if is_table(source):
            from rl_lightning.memory.logs import from_table  # pandas is slow to import

            return cls(**from_table.read(source, Reading(columns, action_type, action_names)))
        if columns:
            raise SettingError(
                "columns names those of a CSV file, a Parquet file or a DataFrame. Leave it out.", "columns"
            )
        if isinstance(source, Mapping):
            return cls.from_arrays(source)
        if str(source).startswith(minari_sets.PREFIX):
            episodes, spaces = minari_sets.read(str(source).removeprefix(minari_sets.PREFIX))
            (loaded := cls.from_episodes(episodes)).spaces = spaces
            return loaded
        if str(source).lower().endswith((".xlsx", ".xls", ".ods", ".json", ".jsonl")):
            raise SettingError(f"Save {source} as CSV, or read it with pandas and give the DataFrame.")
        try:
            arrays = read_arrays(locate(source), str(source))
        except FileNotFoundError:
            hint = "`rl-lightning predict` records one."
            raise SettingError(f"There is no demonstrations file at {source}. {hint}") from None
        arrays.pop("allow_pickle", None)  # NumPy before 2.2 stored this argument of earlier releases as an array
        try:
            return cls.from_arrays(arrays)
        except SettingError as error:
            raise SettingError(f"{source}: {error}") from None

    def to_minari(self, dataset_id: str, env: str | gym.Env | gym.vector.VectorEnv) -> None:
        """Write a local Minari data set, with the spaces of `env`, an id or an environment."""
        minari_sets.write(list(self), dataset_id, env)


def _layout(text: np.ndarray) -> dict[str, list[str]]:
    try:
        return {part: list(names) for part, names in json.loads(text.tobytes()).items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise SettingError(
            "The demonstrations' layout must be the bytes of a JSON object with lists of names."
        ) from None


def _arrays(name: str, value: ArrayLike | Mapping[str, ArrayLike], rows: int) -> Tree[np.ndarray]:
    if isinstance(value, Mapping):
        return {str(key): _array(f"{name}/{key}", item, (rows, ...)) for key, item in value.items()}
    return _array(name, value, (rows, ...))


def _array(name: str, value: ArrayLike, shape: tuple[int | EllipsisType, ...] = (...,)) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise SettingError(f"The demonstrations' {name} must hold numbers, not {array.dtype}.")
    if (array.shape[: len(shape) - 1] != shape[:-1]) if shape[-1] is ... else (array.shape != shape):
        wanted = str(shape).replace("Ellipsis", "...")
        raise SettingError(f"The demonstrations' {name} has shape {array.shape}, and their lengths call for {wanted}.")
    if array.dtype.kind == "f" and not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():  # no copy
        row = next(i for i, entries in enumerate(np.atleast_1d(array)) if not np.isfinite(entries).all())
        raise SettingError(f"The demonstrations' {name} is not finite in row {row}.")
    return array
