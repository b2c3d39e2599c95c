"""What the hierarchies ask of a grid world."""

import numpy as np

from rl_lightning.batch import only_leaf
from rl_lightning.core.collect import Collector, EnvSource
from rl_lightning.envs.wrappers import wrapper_attr
from rl_lightning.errors import SettingError, TrainingError


def target_cells(source: EnvSource, sides: list[int]) -> np.ndarray:
    """The environment's `target_cells`, or else all cells."""
    with source.sample() as env:
        cells = wrapper_attr(env, "target_cells")
    cells = np.ones(sides, bool) if cells is None else np.array(cells, bool)
    if list(cells.shape) != sides or not cells.any():
        raise SettingError(f"target_cells must be a mask of shape {sides} with a true cell, not {cells!r:.200}.")
    return cells


def deletable_planes(source: EnvSource, planes: int) -> list[int]:
    """The planes whose objects an edit may aim at. Refuses an environment that cannot be edited."""
    with source.sample() as env:
        chosen, delete = wrapper_attr(env, "deletable_planes"), wrapper_attr(env, "delete")
    if chosen is None or delete is None:
        raise SettingError("Counterfactual needs an environment with `deletable_planes` and a method `delete(cell)`.")
    if source.ready and wrapper_attr(source.env, "delete") is None:
        raise SettingError("A ready VectorEnv needs a `delete(cells)` of its own. Or give env as an id or a function.")
    if not len(chosen) or not set(chosen) <= set(range(1, planes)):
        raise SettingError(f"deletable_planes must list planes from 1 to {planes - 1}, not {chosen!r}.")
    return list(chosen)


def delete(collector: Collector, source: EnvSource, cells: np.ndarray) -> None:
    """Empty a cell of each running game, or none for −1, and let the collector see the boards."""
    if source.recorded:
        boards = collector.edit("delete", [None if cell < 0 else [cell] for cell in cells.tolist()])
    else:
        boards = wrapper_attr(collector.env, "delete")(cells)
    before = only_leaf(collector.observation)
    if np.shape(boards[int(cells.argmax())]) != before.shape[1:]:
        raise TrainingError(f"delete must return the new observation, not {boards[int(cells.argmax())]!r:.200}.")
    collector.observation = np.array(boards, before.dtype)


def require_players(boards: np.ndarray) -> None:
    """Refuse boards whose first plane is not the player's."""
    counts = np.count_nonzero(boards[:, 0], (1, 2))
    if (counts != 1).any():
        found = f"but {counts[counts != 1][0]} are set. The axes are [planes, height, width]"
        raise SettingError(f"The first plane must show the player in one cell, {found}.")
