"""What a run has in place of a collector, if its agent has no environment."""

from collections.abc import Sequence

import numpy as np

from rl_lightning.core.collect.collector import Collector
from rl_lightning.core.collect.commands import Command
from rl_lightning.state import State


class IdleCollector(Collector):
    """A collector of no environments."""

    def __init__(self) -> None:
        self.n_envs, self.action_mask, self.resets_next_step = 0, None, False
        self.finished = []

    def begin(self, seed: int, commands: Sequence[Command]) -> None:
        """There is no episode to start."""

    def watch(self, watcher: object) -> None:
        """There is no step to show."""

    def state_dict(self, recorded: bool) -> State:
        return {"episodes": None, "env": None, "action_mask": None, "returns": np.zeros(0)}

    def resume(self, state: State, seed: int, recorded: bool, commands: Sequence[Command] = ()) -> np.ndarray:
        return np.ones(0, bool)
