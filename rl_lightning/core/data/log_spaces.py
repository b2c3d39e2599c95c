"""The spaces that a log implies, and a log in the order and numbering of spaces that are known."""

import copy
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from rl_lightning.batch import map_leaves, named_leaves, only_leaf
from rl_lightning.core.collect import EnvFacts
from rl_lightning.errors import SettingError, printable, warn
from rl_lightning.memory import Demonstrations
from rl_lightning.memory.logs.columns import lists_columns
from rl_lightning.memory.logs.kinds import (
    ACTION_COLUMNS,
    ACTION_NAMES,
    OBSERVATION_COLUMNS,
    TRUTH,
    ActionType,
    Reading,
    folded,
)
from rl_lightning.networks import nesting

_MOST_CHOICES = 10_000


def infer_facts(log: Demonstrations, reading: Reading) -> EnvFacts:
    """A Box of actions reaches from the lowest to the highest that were logged."""
    seen = map_leaves(_observation_space, log.observation)
    observations = spaces.Dict(seen) if isinstance(seen, dict) else seen
    if log.spaces is not None:
        whole = all(isinstance(leaf, nesting.LeafSpace) for _, leaf in nesting.walk(log.spaces[0]))
        return EnvFacts(log.spaces[0] if whole else observations, log.spaces[1])
    layout = log.layout | ({ACTION_NAMES: list(map(str, reading.action_names))} if reading.action_names else {})
    if names := layout.get(ACTION_NAMES):
        actions: spaces.Space = spaces.Discrete(len(names))
    else:
        taken = map_leaves(lambda action: _action_space(action, reading, log.origin), log.action)
        actions = spaces.Dict(taken) if isinstance(taken, dict) else taken
    return EnvFacts(observations, actions, layout=layout or None, inferred=True)


def _observation_space(observation: np.ndarray) -> spaces.Space:
    if observation.dtype == np.uint8 and observation.ndim > 2:
        return spaces.Box(0, 255, observation.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, observation.shape[1:], np.float32)


def _action_space(action: np.ndarray, reading: Reading, origin: str) -> spaces.Space:
    rows = action.reshape(len(action), -1)
    whole = action.dtype.kind != "f" or not (rows % 1).any()
    low, high = (bound.astype(np.float64) for bound in (rows.min(0), rows.max(0)))
    if reading.action_type == "continuous" or (reading.action_type is None and not whole):
        shape = action.shape[1:] or (1,)
        return spaces.Box(low.reshape(shape).astype(np.float32), high.reshape(shape).astype(np.float32))
    sizes, shown = high - low + 1, action[0].tolist()
    if reading.action_type is None:
        dense = sizes.max() <= _MOST_CHOICES and 2 * len(np.unique(rows)) >= sizes.max()
        doubts = {
            "whole numbers that are written as fractions": action.dtype.kind == "f",
            "several whole numbers": rows.shape[1] > 1,
            "whole numbers": low[0] < 0 or not dense,
        }
        if doubt := next(filter(doubts.get, doubts), None):
            raise SettingError(
                f"{origin}: the action {shown!r:.60} is ambiguous. All actions are {doubt}, from {low.min():g} to "
                f'{high.max():g}. Give action_type="discrete" for choices, or "continuous" for amounts.',
                "action_type",
            )
    if not whole or sizes.max() > _MOST_CHOICES:
        raise SettingError(
            f"{origin}: discrete actions such as {shown!r:.60} must be whole numbers that lie within {_MOST_CHOICES:,} "
            "of each other. Number them from 0, or give them as a table.",
            "action_type",
        )
    if rows.shape[1] == 1:
        return spaces.Discrete(int(sizes[0]), start=int(low[0]))
    return spaces.MultiDiscrete(sizes.reshape(action.shape[1:]), start=low.reshape(action.shape[1:]))


def for_spaces(reading: Reading, facts: EnvFacts) -> Reading:
    """How to read a table for an agent whose spaces are known."""
    names = (facts.layout or {}).get(ACTION_NAMES) if facts.inferred else None
    kind: ActionType | None = "continuous" if isinstance(facts.action_space, spaces.Box) else None
    return reading._replace(action_type=kind, action_names=names or reading.action_names)


def places_of(wanted: Sequence[str] | None, found: Sequence[str] | None, what: str, by_place: bool) -> list[int] | None:
    """Where the columns that an agent learned from stand among a table's, unless they stand as they did."""
    if not wanted or not found or list(wanted) == list(found):
        return None
    if set(wanted) <= set(found):
        return [found.index(name) for name in wanted]
    if len(wanted) == len(found) and (by_place or len(found) == 1):
        return None
    raise SettingError(
        f"The agent learned from the {what} entries {list(wanted)}, and the table has {list(found)}. "
        f"List the table's own in that order, as columns={{{what}: [NAME, NAME]}}."
    )


def conform(log: Demonstrations, facts: EnvFacts, reading: Reading) -> Demonstrations:
    """A log as the spaces have it. A table's columns and words are matched by their names."""
    log = _by_names(log, facts, reading) if log.layout else log
    _warn_of_clipping(log, facts.action_space)
    return log


def _by_names(log: Demonstrations, facts: EnvFacts, reading: Reading) -> Demonstrations:
    log, known = copy.copy(log), facts.layout or {}
    for field, part, space in (
        ("observation", OBSERVATION_COLUMNS, facts.observation_space),
        ("action", ACTION_COLUMNS, facts.action_space),
    ):
        array = named_leaves(getattr(log, field)).get("")
        if array is not None:
            places = places_of(known.get(part), log.layout.get(part), field, lists_columns(reading.columns, field))
            setattr(log, field, shaped(array if places is None else array[:, places], space))
    if (words := log.layout.get(ACTION_NAMES)) and isinstance(facts.action_space, spaces.Discrete):
        numbers = _numbers_of(words, known.get(ACTION_NAMES) or reading.action_names, facts.action_space)
        log.action = log.action if numbers == list(range(len(words))) else np.array(numbers)[only_leaf(log.action)]
    log.layout = {}  # it is that of the spaces now
    return log


def _warn_of_clipping(log: Demonstrations, space: spaces.Space) -> None:
    """Logged actions are clipped to a Box. If many lie well outside, they may be in other units."""
    action = named_leaves(log.action).get("")
    if isinstance(space, spaces.Box) and action is not None and action[0].size == space.low.size:
        rows, low, high = action.reshape(len(action), -1), space.low.ravel(), space.high.ravel()
        slack = np.nan_to_num(0.01 * high - 0.01 * low, posinf=0)
        if (outside := ((rows < low - slack) | (rows > high + slack)).any(1).mean()) > 0.01:
            warn(f"{outside:.0%} of the logged actions lie outside {space}, and are clipped to it.")


def shaped(rows: np.ndarray, space: spaces.Space) -> np.ndarray:
    """Flat rows in the shape of a space, if they have its size."""
    fits = space.shape is not None and rows[0].size == np.prod(space.shape)
    return rows.reshape(len(rows), *space.shape or ()) if fits else rows


def _numbers_of(words: list[str], names: Sequence[str] | None, space: spaces.Discrete) -> list[int]:
    numbers = {folded(name): int(space.start) + i for i, name in enumerate(names or ())}
    if not names:
        numbers = {word: int(value) for word, value in TRUTH.items()}
    if unknown := [word for word in words if folded(word) not in numbers]:
        raise SettingError(
            f"The log has the action {unknown[0]!r}, and the agent's actions are {names or space}. "
            "List the words in action_names, in the order of their numbers.",
            "action_names",
        )
    return [numbers[folded(word)] for word in words]


def in_words(facts: EnvFacts) -> str:
    """Both spaces, with their names."""
    layout, actions = facts.layout or {}, facts.action_space

    def named(space: spaces.Space, part: str) -> str:
        entries = layout.get(part, [])
        names = "" if entries == list(map(str, range(len(entries)))) else ", ".join(entries)
        kind = f"Box{space.shape}" if isinstance(space, spaces.Box) else " ".join(str(space).split())
        return f"{kind:.200}{f', with the entries {names:.300}' * bool(names)}"

    line = named(actions, ACTION_COLUMNS)
    if isinstance(actions, spaces.Box):
        low, high = (np.array2string(each, precision=4, threshold=12) for each in (actions.low, actions.high))
        line += f", from {low} to {high}"
    if words := layout.get(ACTION_NAMES):
        line += f", which are {', '.join(f'{i} = {word}' for i, word in enumerate(words)):.300}"
    return f"Observations: {named(facts.observation_space, OBSERVATION_COLUMNS)}\nActions: {printable(line)}"
