"""Who is in a team, which agents share a network, and where each one's part of the joint action lies."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_lightning.errors import SettingError
from rl_lightning.networks import nesting
from rl_lightning.networks.actions import Actions, ContinuousActions, DictActions, actions_of
from rl_lightning.networks.observations import Observations

# The entries of a team's observation. Without `VIEWS`, each agent sees `STATE`.
VIEWS, STATE, ALIVE = "agents", "state", "alive"


def agents_of(actions: spaces.Space, observations: spaces.Space) -> dict[Any, spaces.Space]:
    """Each agent's action space, by its name or its position."""
    if isinstance(actions, spaces.MultiDiscrete) and len(actions.shape) == 1:
        return {
            i: spaces.Discrete(n, start=start)
            for i, (n, start) in enumerate(zip(actions.nvec, actions.start, strict=True))
        }
    if entries := nesting.children(actions):
        return entries
    if len(views := nesting.children(observations)) > 1 and (actions.shape or ())[:1] == (len(views),):
        raise SettingError(f"A team's action space has an entry for each agent. Make it a Tuple, not {actions}.")
    return {0: actions}


@dataclass(frozen=True)
class Group:
    """Agents that share a network."""

    members: np.ndarray  # their positions in the team
    observations: Observations
    actions: Actions
    sources: dict[str, list[str]]  # for each entry of the observation, each member's key in the team's
    columns: np.ndarray  # [members, width]: of the joint action
    choices: np.ndarray  # [members, choices]: rows of the joint mask


class Roster:
    """A team's agents, from the spaces of its environment."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, shared: bool = True) -> None:
        """`observation_space` is the team's. With `shared`, agents with equal spaces form a group."""
        assert isinstance(observation_space, spaces.Dict)
        self.space, self.actions = observation_space, actions_of(action_space)
        self.own_views = VIEWS in observation_space.spaces
        self.observation_space = observation_space[VIEWS if self.own_views else STATE]  # as the environment has it
        by_key = agents_of(action_space, self.observation_space)
        self.keys = list(by_key)
        self.names = [f"agent_{key}" if isinstance(key, int) else str(key) for key in self.keys]
        views = nesting.children(self.observation_space) if self.own_views else {}
        kinds = [(views.get(key, self.observation_space), by_key[key]) for key in self.keys]
        leaders = [kinds.index(kind) if shared else i for i, kind in enumerate(kinds)]
        self._choices, self._columns = self._lay_out([actions_of(space) for space in by_key.values()])
        self.groups = [self._group(np.flatnonzero(np.equal(leaders, i)), *kinds[i]) for i in dict.fromkeys(leaders)]

    @staticmethod
    def _lay_out(agents: list[Actions]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The joint action holds every agent's choices, and then every agent's Box entries."""
        boxes = [each.box if isinstance(each, DictActions) else each for each in agents]
        sizes = [0 if each.choices is None else each.choices.sizes.size for each in agents]
        sizes += [each.size if isinstance(each, ContinuousActions) else 0 for each in boxes]
        spans, n = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), len(agents)
        return spans[:n], [np.concatenate(pair) for pair in zip(spans[:n], spans[n:], strict=True)]

    def _group(self, members: np.ndarray, view: spaces.Space, action_space: spaces.Space) -> Group:
        observations = Observations(view)
        homes = [(VIEWS, self.keys[i]) if self.own_views else (STATE,) for i in members]
        sources = {leaf: [key_within(home, leaf) for home in homes] for leaf in observations.leaves}
        columns, choices = (np.stack([each[i] for i in members]) for each in (self._columns, self._choices))
        return Group(members, observations, actions_of(action_space), sources, columns, choices)

    def __len__(self) -> int:
        return len(self.keys)

    def position(self, agent: Any) -> int:
        """That of an agent, given by its name or its key."""
        for known in (self.names, list(map(str, self.keys))):
            if str(agent) in known:
                return known.index(str(agent))
        raise SettingError(f"The team has no agent {agent!r}. Its agents are {self.names}.")

    def place(self, position: int) -> tuple[int, int]:
        """An agent's group, and its place in that."""
        g = next(g for g, group in enumerate(self.groups) if position in group.members)
        return g, self.groups[g].members.tolist().index(position)


def key_within(home: nesting.Path, leaf: str) -> str:
    """The key, in a team's observation, of an entry of the observation that lies at `home`."""
    return nesting.key_of((*home, leaf) if leaf else home)
