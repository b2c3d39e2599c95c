"""Choosing which node of a best-first search to expand: by a given priority, or by a learned one."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_lightning.batch import Batch, Mask, Observation, Rng, named_leaves
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.collect import Collector, EnvFacts
from rl_lightning.errors import SettingError
from rl_lightning.metareasoning.policies import TIE, best_action
from rl_lightning.networks import Policy
from rl_lightning.settings import Count, EnvChoice, Number, Positive, Whole, checked
from rl_lightning.state import State

_PRIOR_MEAN = np.array([1.0, 0.0])  # uniform-cost search
_FIRST_TRIES = 3
_NEEDS_MASK = 'A search policy needs action_mask=info["action_mask"] to tell nodes from empty rows.'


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
        return _expand_first(observation, action_mask, self.weights.numpy(force=True)[None], rng)

    def forward(self, observation: dict[str, Tensor], action_mask: Tensor | None = None) -> Tensor:
        """The deterministic `choose` in torch, for export."""
        if action_mask is None:
            raise SettingError(_NEEDS_MASK)
        priorities = (observation["frontier"].double() * self.weights).sum(-1)
        scores = torch.cat([priorities, observation["plan"][:, 1:].double()], 1).masked_fill(~action_mask, -torch.inf)
        tied = scores >= scores.amax(1, keepdim=True) - TIE
        return torch.where(tied[:, -1], scores.shape[1] - 1, tied.float().argmax(1))


def _expand_first(observation: Observation, action_mask: Mask, weights: np.ndarray, rng: Rng) -> np.ndarray:
    """`weights` has a row for each search, or one for all."""
    if action_mask is None:
        raise SettingError(_NEEDS_MASK)
    seen = named_leaves(observation)
    scores = np.hstack([(seen["frontier"] * weights[:, None]).sum(-1), seen["plan"][:, 1:]])
    return best_action(np.where(action_mask, scores, -np.inf), rng)


class Searches:
    """Each running search's expansions, as rows of g, d and reward; and the candidate that it tries."""

    def __init__(self, n: int) -> None:
        self.rows: list[list[list[float]]] = [[] for _ in range(n)]
        self.candidates = [0] * n

    def state_dict(self) -> State:
        return {"rows": [list(some) for some in self.rows], "candidates": list(self.candidates)}

    def load_state_dict(self, state: State) -> None:
        if len(state["rows"]) == len(self.rows):
            self.rows = [list(some) for some in state["rows"]]
            self.candidates = list(state.get("candidates", self.candidates))


class LearnedSearch(Agent):
    """Learns the priority of a best-first search. Each search tries one candidate, chosen by Thompson sampling.

    The first candidate is fitted to the returns-to-go of its own expansions, by Bayesian linear regression. That
    predicts a search's return, but is often too greedy an order, so the others are fixed weights of the distance.
    """

    action_spaces = (spaces.Discrete,)

    policy: PriorityPolicy

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        n_steps: Count = 128,
        buffer_size: Count = 1000,
        prior_precision: Positive = 1.0,
        n_weights: Whole = 21,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            n_steps: Steps of the vector environment between fits.
            buffer_size: The latest expansions of finished searches that are fitted, over all ranks.
            prior_precision: Of the normal prior around uniform-cost search, relative to that of the returns.
            n_weights: Fixed weights of the distance, from an eighth to four times the first plan's return for each
                unit of distance. With 0, the regression is the only candidate.
        """
        super().__init__(env, **kwargs)
        self.cycle_steps, self.buffer_size, self.prior_precision = n_steps, buffer_size, prior_precision
        self.n_weights = n_weights

    def build(self) -> None:
        self.policy, self.searches = PriorityPolicy(self.facts), Searches(self.n_envs)
        self.data = np.zeros((0, 3))  # rows of g, d and return-to-go
        self.candidates = _PRIOR_MEAN[None].copy()  # rows of the weights of g and d
        self._moments = np.zeros((1, 3))  # of each one's returns: their number, sum, and sum of squares
        self._finished: list[tuple[int, np.ndarray, float]] = []

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        for env in np.flatnonzero(collector.lengths == 0):  # also where a resume had to start a new episode
            self.searches.rows[env] = []

    def _estimates(self) -> tuple[np.ndarray, np.ndarray]:
        """Each candidate's mean return, and its standard error from their pooled variance."""
        n, total, squares = self._moments.T
        means = total / n.clip(1)
        variance = max((squares - total * means).sum(), 0) / max((n - 1).clip(0).sum(), 1)
        return means, np.sqrt(variance / n.clip(1))

    def explore(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        searches, untried = self.searches, self._moments[:, 0] < _FIRST_TRIES
        for env in (env for env, rows in enumerate(searches.rows) if not rows and len(self.candidates) > 1):
            draws = untried + self.rng.random(len(untried)) if untried.any() else self.rng.normal(*self._estimates())
            searches.candidates[env] = int(draws.argmax())
        return _expand_first(observation, action_mask, self.candidates[searches.candidates], self.rng)

    def remember(self, step: Batch) -> None:
        for env in np.flatnonzero(step.get("valid", np.ones(self.n_envs))):
            rows, reward = self.searches.rows[env], float(step.reward[env])
            if not step.terminated[env]:
                rows.append([*step.observation["frontier"][env, step.action[env]].tolist(), reward])
            if rows and (step.terminated[env] or step.truncated[env]):
                plan = reward if step.terminated[env] else np.nan
                self._finished.append((self.searches.candidates[env], np.array(rows), plan))
                self.searches.rows[env] = []

    def experience(self) -> Iterator[Batch]:
        self.collect(self.cycle_steps)
        finished, self._finished = self._finished, []
        yield Batch(searches=[search for some in self.run.ranks.gather(finished) for search in some])

    def _note(self, candidate: int, rows: np.ndarray, plan: float) -> None:
        """One finished search. One that was cut has no return, and counts as worse than the worst candidate's mean."""
        if np.isnan(plan):
            if (tried := self._moments[:, 0] > 0).any():
                worst = np.subtract(*self._estimates())[tried].min() + rows[:, 2].sum()
                self._moments[candidate] += 1, worst, worst**2
            return
        rows[:, 2] = plan + rows[::-1, 2].cumsum()[::-1]
        self._moments[candidate] += 1, rows[0, 2], rows[0, 2] ** 2
        if candidate == 0:
            self.data = np.vstack([self.data, rows])[-self.buffer_size :]
        if len(self.candidates) == 1 and plan and (distance := rows[0, 1]):
            fixed = -abs(plan) / distance * np.geomspace(1 / 8, 4, self.n_weights)
            self.candidates = np.vstack([self.candidates, np.column_stack([np.ones_like(fixed), fixed])])
            self._moments = np.pad(self._moments, ((0, self.n_weights), (0, 0)))

    def learn_from(self, batch: Batch) -> None:
        for search in batch.searches:
            self._note(*search)
        if len(self.data):
            inputs, returns, precision = self.data[:, :2], self.data[:, 2], self.prior_precision
            gram = inputs.T @ inputs + precision * np.eye(2)
            self.candidates[0] = np.linalg.solve(gram, inputs.T @ returns + precision * _PRIOR_MEAN)
            means, errors = self._estimates()
            best = np.where(self._moments[:, 0] >= _FIRST_TRIES, means - errors, -np.inf).argmax()
            self.policy.weights.copy_(torch.from_numpy(self.candidates[best]))
        for name, weight in zip(("return", "distance"), self.policy.weights.tolist(), strict=True):
            self.record(f"train/weights/{name}", weight)

    def shared_state(self) -> State:
        return {"data": self.data, "candidates": self.candidates.copy(), "moments": self._moments.copy()}

    def load_shared_state(self, state: State) -> None:
        self.data = np.array(state["data"])
        self.candidates = np.array(state.get("candidates", self.policy.weights.numpy(force=True)[None]))
        self._moments = np.array(state.get("moments", self._moments))
