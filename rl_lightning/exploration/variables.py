"""What an environment's metadata says of its state variables."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rl_lightning.errors import SettingError


@dataclass(frozen=True)
class Variables:
    """The variables' names, and the indices of those that belong to each agent."""

    names: list[str]
    of_agents: list[list[int]]

    @classmethod
    def of(cls, metadata: dict[str, Any], n: int) -> "Variables":
        """From the optional entries "variables" and "agent_variables", for a state of `n` variables."""
        names, groups = metadata.get("variables"), metadata.get("agent_variables", ())
        if names is not None and len(names) != n:  # a wrapper has changed the observation
            names, groups = None, ()
        if not all(isinstance(group, list | tuple) and group and set(group) <= set(range(n)) for group in groups):
            raise SettingError(f'metadata["agent_variables"] must be lists of indices below {n}, not {groups!r}.')
        return cls([str(name) for name in names or [f"v{i}" for i in range(n)]], [list(group) for group in groups])

    @property
    def others(self) -> list[int]:
        """The variables that belong to no agent."""
        return [i for i in range(len(self.names)) if not any(i in group for group in self.of_agents)]

    @property
    def cells(self) -> list[list[int]]:
        """The variables to draw maps of: each group of two, or else the state's first ones."""
        return [group for group in [*self.of_agents, self.others] if len(group) == 2] or [[0, 1][: len(self.names)]]

    def label(self, indices: Iterable[int], separator: str = ", ") -> str:
        return separator.join(self.names[i] for i in indices)
