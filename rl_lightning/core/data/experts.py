"""An expert, whether a function, an import path, a checkpoint or an agent, as a policy that labels observations."""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from rl_lightning import parts, trust
from rl_lightning.batch import Mask, Observation, Rng, batch_size, map_leaves
from rl_lightning.core.collect import EnvFacts
from rl_lightning.core.collect.evaluation import Recalling, require_same_spaces
from rl_lightning.core.store.loading import load
from rl_lightning.errors import SettingError
from rl_lightning.networks import Policy
from rl_lightning.networks.heads import epsilon_random
from rl_lightning.networks.observations import advance_window, start_window
from rl_lightning.settings import Unsaved
from rl_lightning.state import State


class FunctionPolicy(Policy):
    """Asks a function for the action at each raw observation. It gets `action_mask` too if it names that argument."""

    def __init__(
        self, function: Callable[..., ArrayLike], observation_space: spaces.Space, action_space: spaces.Space
    ) -> None:
        super().__init__(observation_space, action_space)
        self._function = functools.partial(function)  # so that a module does not become a child
        try:
            self._takes_mask = "action_mask" in inspect.signature(function).parameters
        except ValueError:
            self._takes_mask = False

    def choose(self, observation: Observation, action_mask: Mask, rng: Rng) -> np.ndarray:
        answers, actions = [], []
        for i in range(batch_size(observation)):
            raw = self.observations.restore(map_leaves(lambda array, i=i: array[i], observation))
            mask = None if action_mask is None else action_mask[i][self.actions.maskable.exists]
            answers.append(self._function(raw, action_mask=mask) if self._takes_mask else self._function(raw))
            actions.append(self.actions.from_env(answers[-1:], "The expert's action"))
        action = np.concatenate(actions)
        if action_mask is not None and not (legal := self.actions.is_legal(action, action_mask)).all():
            raise SettingError(f"The expert's action {answers[legal.argmin()]} is masked out.")
        return action


class _PartlyRandom(Policy):
    def __init__(self, policy: Policy, epsilon: float, seed: int) -> None:
        super().__init__(policy.observations.space, policy.actions.space, policy.history)
        self.inner, self.layout, self.inferred = policy, policy.layout, policy.inferred
        self._epsilon, self._draws = epsilon, np.random.default_rng([seed, 1])

    def begin(self, episode_start: np.ndarray) -> None:
        with Recalling(self.inner, self):
            self.inner.begin(episode_start)

    def choose(self, observation: Observation, action_mask: Mask, rng: Rng) -> np.ndarray:
        with Recalling(self.inner, self):
            action = np.array(self.inner.choose(observation, action_mask, rng))
        return epsilon_random(action, self._epsilon, self.actions, self._draws, action_mask)


def with_random_actions(policy: Policy, epsilon: float, seed: int) -> Policy:
    """The policy, except that a share `epsilon` of its actions is random."""
    return _PartlyRandom(policy, epsilon, seed) if epsilon else policy


def loaded(choice: Any, trusted: bool = False) -> Any:
    """The agent of a checkpoint's path. Anything else stays as it is."""
    is_path = isinstance(choice, os.PathLike) or (isinstance(choice, str) and _is_checkpoint(choice))
    return load(choice, "cpu", trusted, {}) if is_path else choice


def expert_policy(choice: Any, facts: EnvFacts, trusted: bool = False) -> Policy:
    """The policy that the setting `expert` names, for an environment with these spaces."""
    if isinstance(choice, Unsaved):
        choice()
    choice = loaded(choice, trusted)
    policy = getattr(choice, "policy", choice)
    if isinstance(policy, Policy):
        require_same_spaces(policy, facts, "the environment", "The expert")
        return policy
    function = parts.factory("expert", choice)
    if inspect.isclass(getattr(function, "func", function)):
        function = function()
    if isinstance(getattr(function, "policy", None), Policy):
        return expert_policy(function, facts)
    if not callable(function):
        raise SettingError(f"An expert is called with an observation, and {type(function).__name__} has no __call__.")
    return FunctionPolicy(function, facts.observation_space, facts.action_space)


def _is_checkpoint(text: str) -> bool:
    return text.endswith(".ckpt") or os.sep in text or os.path.isfile(text)


class Expert:
    """Labels the observations of a training run. It is opened only for training, so a loaded agent acts without it."""

    def __init__(self, choice: Any) -> None:
        if isinstance(choice, str) and not _is_checkpoint(choice):
            trust.require(choice)
        self._choice = choice
        self._policy: Policy | None = None
        self._window: Observation | None = None  # of a recurrent expert
        self.recall = None  # of a hierarchical one

    def open(self, facts: EnvFacts, trusted: bool) -> Policy:
        if self._policy is None:
            self._policy = expert_policy(self._choice, facts, trusted)
        return self._policy

    def label(self, observation: Observation, action_mask: Mask, episode_start: np.ndarray) -> np.ndarray:
        """Its deterministic actions for the newest observation of each environment."""
        policy = self._policy
        assert policy is not None
        if policy.history is not None:
            if self._window is None or batch_size(self._window) != len(episode_start):
                self._window = start_window(observation, policy.history)
            observation = self._window = advance_window(self._window, observation, episode_start)
        with Recalling(policy, self):
            policy.begin(episode_start)
            return policy.choose(observation, action_mask, None)

    def state_dict(self) -> State:
        return {"window": self._window, "recall": copy.deepcopy(self.recall)}

    def load_state_dict(self, state: State) -> None:
        self._window, self.recall = state["window"], copy.deepcopy(state["recall"])
