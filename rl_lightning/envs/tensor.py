"""The base of environments that are written in torch, for a whole batch of episodes at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rl_lightning.batch import to_tensor
from rl_lightning.devices import CPU
from rl_lightning.envs.interface import Info, Options, ResetResult, StepResult
from rl_lightning.networks.nesting import map_nested


@contextmanager
def drawing_from(stream: np.random.Generator, device: torch.device = CPU) -> Iterator[None]:
    """Meanwhile, torch's random numbers follow from the stream. Afterwards, its own stream goes on where it was."""
    seed, before = int(stream.integers(2**63)), torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        if device == CPU:
            yield
        else:
            with torch.random.fork_rng([device], device_type=device.type):
                torch.get_device_module(device).manual_seed(seed)
                yield
    finally:
        torch.set_rng_state(before)


def action_tensor(action: Any, device: torch.device = CPU) -> Any:
    """NumPy's actions as `transition` gets them: float32 or int64."""

    def convert(array: np.ndarray) -> Tensor:
        return to_tensor(np.array(array, np.float32 if array.dtype.kind == "f" else np.int64), device)

    return map_nested(convert, action)


class TensorEnv(gym.Env):
    """An environment whose state is a tensor [n, ...], or a dictionary of them, with one row for each of n episodes.

    A subclass sets `observation_space` and `action_space`, which are those of one episode, and writes `initial` and
    `transition`. Random numbers come from torch's functions, such as `torch.rand`. Attributes that are tensors move
    to the training device. It is also an ordinary Gymnasium environment, with a batch of one in `state`.
    """

    max_episode_steps: int | None = None
    pure = True  # whether its methods only compute their results, so that they can be compiled with the policy
    state: Any = None

    def initial(self, n: int, device: torch.device) -> Any:
        """The first states of `n` episodes."""
        raise NotImplementedError(f"{type(self).__name__} needs a method initial(n, device).")

    def transition(self, state: Any, action: Any) -> tuple[Any, Tensor, Tensor]:
        """The next state, the reward [n], and whether each episode has terminated [n]."""
        raise NotImplementedError(f"{type(self).__name__} needs a method transition(state, action).")

    def observation(self, state: Any) -> Any:
        """What the agent sees, nested as `observation_space` is. By default, the state."""
        return state

    def action_mask(self, state: Any) -> Tensor | None:
        """The legal actions as booleans [n, options], if some are not."""
        return None

    def success(self, state: Any) -> Tensor | None:
        """Whether an episode that ends in this state has succeeded [n], if the task has such a notion."""
        return None

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult[Any]:
        super().reset(seed=seed)
        with drawing_from(self.np_random), torch.no_grad():
            self.state, self._elapsed_steps = self.initial(1, CPU), 0
            return self._seen()

    def step(self, action: Any) -> StepResult[Any]:
        batch: Any = gym.vector.utils.create_empty_array(self.action_space, 1)
        batch = action_tensor(gym.vector.utils.concatenate(self.action_space, [action], batch))
        with drawing_from(self.np_random), torch.no_grad():
            self.state, reward, terminated = self.transition(self.state, batch)
            observation, info = self._seen()
            if (success := self.success(self.state)) is not None:
                info["is_success"] = bool(success)
        self._elapsed_steps += 1
        return observation, float(reward), bool(terminated), self._elapsed_steps == self.max_episode_steps, info

    def _seen(self) -> tuple[Any, Info]:
        observation = map_nested(lambda batch: batch.numpy(force=True).copy()[0], self.observation(self.state))
        mask = self.action_mask(self.state)
        return observation, {} if mask is None else {"action_mask": mask[0].numpy(force=True).astype(np.int8)}
