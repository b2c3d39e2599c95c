"""Exploring by whole episodes of random actions, each of which is kept up for a while."""

import numpy as np

from rl_lightning.batch import Mask, Observation
from rl_lightning.core.bases.exploration import Exploration
from rl_lightning.core.bases.extensions import Remember, SelectAction
from rl_lightning.core.collect import Collector
from rl_lightning.functional import scheduled
from rl_lightning.networks import NetworkPolicy
from rl_lightning.settings import Fraction
from rl_lightning.state import State


class RandomWalk(Exploration):
    """The team spends some episodes on a walk that repeats its actions, and so gets further than epsilon does."""

    def __init__(self, *, repeat_probability: Fraction = 0.8, mixing_fraction: Fraction = 0.8) -> None:
        """
        Args:
            repeat_probability: How often a wandering agent repeats its last action.
            mixing_fraction: The share of the budget over which the share of exploring episodes falls from 1 to 0.
        """
        self.repeat_probability, self.mixing_fraction = repeat_probability, mixing_fraction
        self._exploring, self._previous = np.zeros(0, bool), np.zeros((0, 0), np.int64)

    @property
    def mixing(self) -> float:
        """The share of new episodes that the policy plays itself."""
        return scheduled((0.0, 1.0), self.agent.progress, self.mixing_fraction)

    def around(
        self, select_action: SelectAction, remember: Remember, collector: Collector, policy: NetworkPolicy
    ) -> tuple[SelectAction, Remember]:
        if len(self._exploring) != collector.n_envs:
            self._start_over(collector.n_envs)

        def select(observation: Observation, action_mask: Mask) -> np.ndarray:
            if len(starts := (collector.lengths == 0).nonzero()[0]):
                self._begin_episodes(starts)
            if not self._exploring.any():
                return select_action(observation, action_mask)
            own = self._explore(observation, action_mask)
            self._previous, action = own, own.reshape(len(own), *policy.actions.maskable.sizes.shape)
            if self._exploring.all():
                return action.astype(self._action_dtype)
            usual = select_action(observation, action_mask)
            usual[self._exploring] = action[self._exploring]
            return usual

        return select, remember

    def _start_over(self, n_envs: int) -> None:
        self._exploring, self._previous = np.zeros(n_envs, bool), np.full((n_envs, len(self.team.roster)), -1)

    @property
    def _action_dtype(self) -> type:
        actions = self.agent.policy.actions
        return np.int64 if actions is actions.choices else np.float32

    def _begin_episodes(self, envs: np.ndarray) -> None:
        mixing = self.mixing
        self._exploring[envs], self._previous[envs] = self.agent.rng.random(len(envs)) >= mixing, -1
        self.agent.record("train/mixing", mixing)

    def _explore(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        """Each agent's action in each environment, [environments, agents]."""
        choices, rng, previous = self.agent.policy.actions.maskable, self.agent.rng, self._previous
        fresh = choices.random(len(previous), rng, action_mask).reshape(previous.shape)
        repeats = (previous >= 0) & (rng.random(previous.shape) < self.repeat_probability)
        if action_mask is not None:
            repeats &= np.take_along_axis(action_mask.reshape(*previous.shape, -1), previous[..., None], -1)[..., 0]
        return np.where(repeats, previous, fresh)

    def state_dict(self) -> State:
        return {"exploring": self._exploring.copy(), "previous": self._previous.copy()}

    def load_state_dict(self, state: State) -> None:
        self._exploring, self._previous = np.array(state["exploring"]), np.array(state["previous"])
