"""Random network distillation (Burda et al., 2019)."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.batch import Batch, Observation, Tree, batch_size, map_leaves
from rl_lightning.core.bases.bonus import Bonus
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.update.objective import Clipping
from rl_lightning.core.update.optimizers import Optimization
from rl_lightning.networks.encoders import build_encoder
from rl_lightning.networks.models import Features, Network
from rl_lightning.networks.observations import newest
from rl_lightning.networks.preprocessing import Preprocessor
from rl_lightning.settings import Count, Rate, Widths
from rl_lightning.state import State

_CLIP = 5.0  # of standardised observations
_OUTPUTS = 64
_UPDATES_REMEMBERED = 8  # in the size of the return


class Distillation(nn.Module):
    """A frozen random network, one that learns to predict it, and the statistics of their input and their error."""

    scale: Tensor

    def __init__(self, preprocess: Preprocessor, net_arch: list[int]) -> None:
        super().__init__()

        def network(widths: list[int]) -> Network:
            made = Network(
                Features(build_encoder(None, preprocess.space), preprocess.space, None), widths, "relu", _OUTPUTS
            )
            made.init_orthogonal(1.0, encoder=True)
            return made

        self.preprocess = preprocess
        self.register_buffer("scale", torch.zeros(()))  # of the error. There is no bonus until its size is known
        self.target, self.predictor = network(net_arch).requires_grad_(False), network([*net_arch, *net_arch[-1:]])

    def forward(self, observation: Tree[Tensor]) -> Tensor:
        """The mean squared error, [batch]."""
        inputs = self.preprocess(observation)
        return (self.predictor(inputs) - self.target(inputs)).square().mean(-1)


class RND(Bonus):
    """The error in predicting a random network's output for the next observation, over the size of its return.

    Unlike the paper's, the bonus joins the reward and has no critic of its own, so that it suits every agent. And
    that size is a recent one: on a small task, the first errors would dwarf all later ones.
    """

    agent: GradientAgent

    def __init__(
        self,
        *,
        weight: Rate = 1.0,
        net_arch: Widths | None = None,
        learning_rate: Rate = 1e-3,
        batch_size: Count = 64,
        update_timesteps: Count = 256,
    ) -> None:
        """
        Args:
            weight: A number, or [start, end]. It is about the size of the bonus's discounted return.
            net_arch: Hidden layers of the random network. The predictor has one more. Default: [64, 64].
            learning_rate: Of the predictor: a number, or [start, end].
            batch_size: Observations in each of its updates.
            update_timesteps: It is updated once for this many of a rank's steps, on a sample of those.
        """
        super().__init__(weight=weight)
        self.net_arch = [64, 64] if net_arch is None else net_arch
        self.learning_rate, self.batch_size, self.update_timesteps = learning_rate, batch_size, update_timesteps
        self._unseen: list[Observation] = []  # since the statistics were updated
        self._unlearned: list[Observation] = []  # since the predictor was
        self._returns, self._mean_square = np.zeros(1), 0.0

    def attach(self, agent: Any) -> nn.Module:
        super().attach(agent)
        self.model = Distillation(Preprocessor(agent.policy.observations, True, _CLIP), self.net_arch)
        trained = self.model.predictor, Optimization(torch.optim.Adam, self.learning_rate, prefix="curiosity.")
        every = agent.cycle_updates * self.update_timesteps / (agent.cycle_steps * agent.n_envs)
        self.update = agent.make_updater("predictor", self.loss, trained, every=every, clipping=Clipping())
        return self.model

    def loss(self, batch: Batch) -> Tensor:
        return self.model(batch.observation).mean()

    def score(self, steps: Batch) -> Tensor:
        error = self.model(newest(steps.next_observation, self.agent.policy.history))
        return error * self.model.scale

    def start_run(self) -> None:
        # Ranks must update together, also if some have just joined the run.
        if len(set(self.agent.run.ranks.gather((len(self._unseen), len(self._unlearned))))) > 1:
            self._unseen, self._unlearned = [], []

    def on_stored(self, step: Batch) -> None:
        self._unseen.append(newest(step["next_observation"], self.agent.policy.history))

    def end_collect(self) -> None:
        agent, model = self.agent, self.model
        if len(self._unseen) * agent.n_envs < self.update_timesteps:
            return
        seen = map_leaves(lambda *rows: np.concatenate(rows), *self._unseen)
        model.preprocess.update(seen, agent.run.ranks.total)
        pieces = (Batch(seen=seen).take(slice(i, i + 2048)) for i in range(0, batch_size(seen), 2048))
        with torch.no_grad(), torch.autocast(agent.device.type, enabled=False):
            errors = torch.cat([model(piece.to(agent.device).seen) for piece in pieces]).numpy(force=True)
        returns, running = [], np.resize(self._returns, agent.n_envs)
        for row in errors.reshape(-1, agent.n_envs):  # which go on across episodes
            returns.append(running := agent.gamma * running + row)
        mean_square = agent.run.ranks.total(np.mean(np.square(returns), keepdims=True)).item() / agent.run.ranks.size
        kept = math.exp(-len(errors) / (_UPDATES_REMEMBERED * self.update_timesteps)) if self._mean_square else 0.0
        self._mean_square = kept * self._mean_square + (1 - kept) * mean_square
        model.scale.fill_(scale := 1 / math.sqrt(self._mean_square + 1e-20))
        agent.record("train/bonus", float(errors.mean()) * scale)
        self._returns, self._unseen, self._unlearned = running, [], self._unlearned + self._unseen

    def end_cycle(self) -> None:
        if self._unlearned:
            seen = Batch(observation=map_leaves(lambda *rows: np.concatenate(rows), *self._unlearned))
            size, self._unlearned = batch_size(seen.observation), []
            draws = self.agent.rng.integers(size, size=(size // self.update_timesteps, self.batch_size))
            self.update.many(seen.take(rows).to(self.agent.device) for rows in draws)

    def state_dict(self) -> State:
        return {"unseen": list(self._unseen), "unlearned": list(self._unlearned), "returns": self._returns}

    def load_state_dict(self, state: State) -> None:
        self._unseen, self._unlearned = list(state["unseen"]), list(state["unlearned"])
        self._returns = np.array(state["returns"])

    def shared_state(self) -> State:
        return {"mean_square": self._mean_square}

    def load_shared_state(self, state: State) -> None:
        self._mean_square = state.get("mean_square", 0.0)
