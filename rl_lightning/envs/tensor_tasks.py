"""Gymnasium's CartPole-v1 and Pendulum-v1 as tensor environments, in float32 where those compute in float64."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv
from torch import Tensor

from rl_lightning.envs.tensor import TensorEnv


class _Classic(TensorEnv):
    """Takes its spaces and its pictures from the Gymnasium environment of the same task."""

    def __init__(self, original: CartPoleEnv | PendulumEnv) -> None:
        self._original, self.render_mode = original, original.render_mode
        self.observation_space, self.action_space = original.observation_space, original.action_space

    def render(self) -> Any:
        self._original.state = self.state[0].numpy().astype(np.float64)
        return self._original.render()

    def close(self) -> None:
        self._original.close()


class TensorCartPoleEnv(_Classic):
    """Balance a pole on a cart (Barto et al., 1983). The state is the cart's place and speed, and the pole's."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 50}

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(CartPoleEnv(render_mode=render_mode))
        self.gravity, self.cart_mass, self.pole_mass, self.half_length = 9.8, 1.0, 0.1, 0.5
        self.force, self.dt = 10.0, 0.02

    def initial(self, n: int, device: torch.device) -> Tensor:
        return 0.1 * torch.rand(n, 4, device=device) - 0.05

    def transition(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, speed, angle, spin = state.unbind(1)
        sine, cosine, mass = angle.sin(), angle.cos(), self.cart_mass + self.pole_mass
        lever = self.pole_mass * self.half_length / mass
        push = (2 * action - 1) * (self.force / mass) + lever * spin.square() * sine
        turning = (self.gravity * sine - cosine * push) / (4 / 3 * self.half_length - lever * cosine.square())
        state = state + self.dt * torch.stack([speed, push - lever * turning * cosine, spin, turning], 1)
        fallen = (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > math.radians(12))
        return state, torch.ones_like(angle), fallen


class TensorPendulumEnv(_Classic):
    """Swing a pendulum up, and hold it there. The state is its angle from the top, and its angular speed."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}

    def __init__(self, render_mode: str | None = None, g: float = 10.0) -> None:
        super().__init__(original := PendulumEnv(render_mode))
        original.last_u = None  # no torque is drawn
        self.g, self.dt = g, 0.05

    def initial(self, n: int, device: torch.device) -> Tensor:
        angle, spin = (2 * torch.rand(n, 2, device=device) - 1).unbind(1)
        return torch.stack([math.pi * angle, spin], 1)

    def transition(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (angle, spin), torque = state.unbind(1), action[:, 0].clamp(-2, 2)
        from_top = (angle + math.pi) % math.tau - math.pi
        cost = from_top.square() + 0.1 * spin.square() + 0.001 * torque.square()
        spin = (spin + self.dt * (1.5 * self.g * angle.sin() + 3 * torque)).clamp(-8, 8)
        return torch.stack([angle + self.dt * spin, spin], 1), -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observation(self, state: Tensor) -> Tensor:
        angle, spin = state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), spin], 1)
