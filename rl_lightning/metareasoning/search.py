"""Choosing which node of a best-first search to expand: by a given priority, or by a learned one."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rl_lightning.batch import Batch, Mask, Observation, Rng, named_leaves
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.collect import Collector, EnvFacts
from rl_lightning.errors import SettingError
from rl_lightning.metareasoning.policies import best_action
from rl_lightning.networks import Policy
from rl_lightning.settings import Count, EnvChoice, Number, Positive, checked
from rl_lightning.state import State

_PRIOR_MEAN = np.array([1.0, 0.0])  # uniform-cost search


class PriorityPolicy(Policy):
    """Expands the oldest node with the highest priority, and stops once the best plan returns at least that."""

    weights: torch.Tensor

    @checked
    def __init__(self, env: gym.Env | EnvFacts, distance_weight: Number = 0.0, return_weight: Number = 1.0) -> None:
        """The priority is `return_weight · g + distance_weight · d`.

        A `distance_weight` of 0 is uniform-cost search, minus the least cost of a step is A*, and lower is greedier.
        """
        space = env.observation_space
        if not isinstance(space, spaces.Dict) or set(space) != {"frontier", "plan"}:
            raise SettingError(f"This needs the environment rl_lightning/Search-v0, not one that observes {space}.")
        super().__init__(space, env.action_space)
        self.register_host_buffer("weights", torch.tensor([return_weight, distance_weight], dtype=torch.float64))

    def choose(self, observation: Observation, action_mask: Mask, rng: Rng) -> np.ndarray:
        if action_mask is None:
            raise SettingError('A search policy needs action_mask=info["action_mask"] to tell nodes from empty rows.')
        seen = named_leaves(observation)
        scores = np.hstack([seen["frontier"] @ self.weights.numpy(force=True), seen["plan"][:, 1:]])
        return best_action(np.where(action_mask, scores, -np.inf), rng)


class Searches:
    """The expansions of each running search: rows of g, d and reward."""

    def __init__(self, n: int) -> None:
        self.rows: list[list[list[float]]] = [[] for _ in range(n)]

    def state_dict(self) -> State:
        return {"rows": [list(some) for some in self.rows]}

    def load_state_dict(self, state: State) -> None:
        if len(state["rows"]) == len(self.rows):
            self.rows = [list(some) for some in state["rows"]]


class LearnedSearch(Agent):
    """Fits the priority to the returns-to-go of its own expansions, by Bayesian linear regression."""

    action_spaces = (spaces.Discrete,)

    policy: PriorityPolicy

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        n_steps: Count = 128,
        buffer_size: Count = 1000,
        prior_precision: Positive = 1.0,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            n_steps: Steps of the vector environment between fits.
            buffer_size: The latest expansions of finished searches that are fitted, over all ranks.
            prior_precision: Of the normal prior around uniform-cost search, relative to that of the returns.
        """
        super().__init__(env, **kwargs)
        self.cycle_steps, self.buffer_size, self.prior_precision = n_steps, buffer_size, prior_precision

    def build(self) -> None:
        self.policy, self.searches = PriorityPolicy(self.facts), Searches(self.n_envs)
        self.data = np.zeros((0, 3))  # rows of g, d and return-to-go
        self._finished: list[np.ndarray] = []

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        for env in np.flatnonzero(collector.lengths == 0):  # also where a resume had to start a new episode
            self.searches.rows[env] = []

    def remember(self, step: Batch) -> None:
        for env in np.flatnonzero(step.get("valid", np.ones(self.n_envs))):
            rows, reward = self.searches.rows[env], float(step.reward[env])
            if not step.terminated[env]:
                rows.append([*step.observation["frontier"][env, step.action[env]].tolist(), reward])
            elif rows:
                self._finished.append(search := np.array(rows))
                search[:, 2] = reward + search[::-1, 2].cumsum()[::-1]
            if step.terminated[env] or step.truncated[env]:  # a search that was cut has no return to learn from
                self.searches.rows[env] = []

    def experience(self) -> Iterator[Batch]:
        self.collect(self.cycle_steps)
        finished, self._finished = self._finished, []
        yield Batch(searches=[search for some in self.run.ranks.gather(finished) for search in some])

    def learn_from(self, batch: Batch) -> None:
        if batch.searches:
            self.data = np.vstack([self.data, *batch.searches])[-self.buffer_size :]
            inputs, returns, precision = self.data[:, :2], self.data[:, 2], self.prior_precision
            gram = inputs.T @ inputs + precision * np.eye(2)
            mean = np.linalg.solve(gram, inputs.T @ returns + precision * _PRIOR_MEAN)
            self.policy.weights.copy_(torch.from_numpy(mean))
        for name, weight in zip(("return", "distance"), self.policy.weights.tolist(), strict=True):
            self.record(f"train/weights/{name}", weight)

    def shared_state(self) -> State:
        return {"data": self.data}

    def load_shared_state(self, state: State) -> None:
        self.data = np.array(state["data"])
