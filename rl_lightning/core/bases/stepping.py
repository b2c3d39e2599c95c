"""What an agent keeps from one training step to the next: recurrent states, and the noise of gSDE."""

import numpy as np
import torch

from rl_lightning.batch import Batch, Mask, Observation, as_arrays
from rl_lightning.core.bases.extensions import Extension, Remember, SelectAction
from rl_lightning.core.collect import Collector
from rl_lightning.memory import Memory
from rl_lightning.networks import NetworkPolicy, SDEHead
from rl_lightning.networks.models import Features
from rl_lightning.networks.policy import in_evaluation_mode
from rl_lightning.networks.sequences import CARRIED, EPISODE_STEP
from rl_lightning.state import State


class CarriedStates(Extension):
    """The states of all the agent's recurrent networks, side by side. Each step is stored with those before it."""

    def __init__(self) -> None:
        self.networks: list[Features] = []
        self.size = 0
        self._state = np.zeros((0, 0), np.float32)

    def join(self, features: Features) -> None:
        if features not in self.networks:  # as a shared encoder is
            self.networks.append(features)
            features.state_offset, self.size = self.size, self.size + features.state_size

    def around(
        self, select_action: SelectAction, remember: Remember, collector: Collector, policy: NetworkPolicy
    ) -> tuple[SelectAction, Remember]:
        fields = Batch()
        if self._state.shape != (collector.n_envs, self.size):
            self._state = np.zeros((collector.n_envs, self.size), np.float32)

        def select(observation: Observation, action_mask: Mask) -> np.ndarray:
            state = np.where(collector.lengths[:, None] == 0, np.float32(0), self._state)
            fields.update({CARRIED: state, EPISODE_STEP: collector.lengths.copy()})
            states, actor = self._split(state), policy.network.features
            vars(policy)["recall"] = before = states.get(actor)
            action = select_action(observation, action_mask)
            moved = {} if policy.recall is before else {actor: policy.recall}  # a warm-up leaves the policy out
            moved |= _advance({each: own for each, own in states.items() if each not in moved}, policy, observation)
            self._state = np.concatenate([moved[each] for each in self.networks], 1)
            return action

        return select, lambda step: remember(Batch(step, **fields))

    def _split(self, state: np.ndarray) -> dict[Features, np.ndarray]:
        parts = np.split(state, [each.state_offset for each in self.networks[1:]], 1)
        return dict(zip(self.networks, parts, strict=True))

    def renew(self, memory: Memory, policy: NetworkPolicy) -> None:
        """Give the steps of a memory that has overwritten none the states that the present weights lead to."""
        state = np.zeros((memory.n_envs, self.size), np.float32)
        for slots in np.arange(memory.filled).reshape(-1, memory.n_envs):
            step = memory.read(slots)
            memory.field(CARRIED)[slots] = state = state * (step[EPISODE_STEP][:, None] > 0)
            state = np.concatenate(list(_advance(self._split(state), policy, step["observation"]).values()), 1)

    def state_dict(self) -> State:
        return {"state": self._state}

    def load_state_dict(self, state: State) -> None:
        self._state = np.array(state["state"])


def _advance(
    states: dict[Features, np.ndarray], policy: NetworkPolicy, observation: Observation
) -> dict[Features, np.ndarray]:
    """The networks' states after an observation."""
    if not states:
        return {}
    device, following = next(policy.parameters()).device, Batch()
    given = Batch(observation=observation, states={str(i): each for i, each in enumerate(states.values())}).to(device)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        prepared = policy.preprocess(given["observation"])
        for features, (name, state) in zip(states, given["states"].items(), strict=True):
            with in_evaluation_mode(features):
                _, following[name] = features.encoder(prepared, state)
    return dict(zip(states, as_arrays(following).values(), strict=True))


class HeldNoise(Extension):
    """gSDE's matrix for each environment. It is drawn every `sample_freq` steps, or with -1 for each `collect`."""

    def __init__(self, sample_freq: int) -> None:
        self.sample_freq = sample_freq
        self._draws, self._age = np.zeros((0, 0, 0), np.float32), 0

    def around(
        self, select_action: SelectAction, remember: Remember, collector: Collector, policy: NetworkPolicy
    ) -> tuple[SelectAction, Remember]:
        head = policy.head
        assert isinstance(head, SDEHead)
        shape = collector.n_envs, *head.log_std.shape
        if self.sample_freq == -1 or self._draws.shape != shape:
            self._age = 0

        def select(observation: Observation, action_mask: Mask) -> np.ndarray:
            if not self._age or self._age >= self.sample_freq > 0:
                self._draws, self._age = torch.randn(shape).numpy(), 0
            self._age += 1
            vars(head)["draws"] = self._draws
            try:
                return select_action(observation, action_mask)
            finally:
                vars(head)["draws"] = None

        return select, remember

    def state_dict(self) -> State:
        return {"draws": self._draws, "age": self._age}

    def load_state_dict(self, state: State) -> None:
        self._draws, self._age = np.array(state["draws"]), state["age"]
