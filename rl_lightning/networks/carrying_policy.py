"""The policy of a network that carries a state."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.batch import Batch, Observation, Tree, as_arrays, batch_size
from rl_lightning.networks.policy import NetworkPolicy, in_evaluation_mode, require_same_episodes


class CarryingPolicy(NetworkPolicy):
    """Its `recall` is the state of each episode, [episodes, size], which each `choose` replaces by the next."""

    def carried(self) -> dict[str, np.ndarray]:
        return {"state": np.zeros(self.network.features.state_size, np.float32)}

    def begin(self, episode_start: np.ndarray) -> None:
        if self.recall is None or episode_start.all():
            vars(self)["recall"] = self._first_state(len(episode_start))
        require_same_episodes(len(self.recall), len(episode_start))
        if episode_start.any():
            vars(self)["recall"] = np.where(episode_start[:, None], np.float32(0), self.recall)

    def _first_state(self, n: int) -> np.ndarray:
        return np.zeros((n, self.network.features.state_size), np.float32)

    def _step(self, observation: Tree[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        features, state = self.network.features.encoder(self.preprocess(observation), state)
        return self.network.layers(features).float(), state

    def forward(self, observation: Tree[Tensor], action_mask: Tensor | None, state: Tensor) -> Any:  # type: ignore[override]
        """Deterministic actions in the environment's scale, and the next state: the function to export."""
        outputs, state = self._step(observation, state)
        return self.actions.to_env_tensor(self.head(outputs, action_mask)), state

    def _acting_outputs(self, observation: Observation) -> np.ndarray:
        n, device = batch_size(observation), next(self.network.parameters()).device
        state = self._first_state(n) if self.recall is None else self.recall
        require_same_episodes(len(state), n)
        with in_evaluation_mode(self.network), torch.no_grad(), torch.autocast(device.type, enabled=False):
            given = Batch(observation=observation, state=state).to(device)
            outputs, following = self._step(given["observation"], given["state"])
        found = as_arrays(Batch(outputs=outputs, state=following))
        vars(self)["recall"] = found["state"]
        return found["outputs"]

    def _try_acting(self) -> None:
        before, vars(self)["recall"] = self.recall, None
        try:
            super()._try_acting()
        finally:
            vars(self)["recall"] = before
