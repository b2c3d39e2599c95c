"""The base of rewards whose discriminator learns beside the policy, with the policy's own steps as fakes."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.batch import Batch, to_tensor
from rl_lightning.core.bases.extensions import summed_over_steps
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.bases.learned_reward import LearnedReward
from rl_lightning.core.data.sources import DemonstrationSource
from rl_lightning.core.data.transitions import Transitions
from rl_lightning.core.update.objective import Clipping
from rl_lightning.core.update.optimizers import Optimization
from rl_lightning.errors import SettingError, warn
from rl_lightning.memory import ReplayMemory
from rl_lightning.rewards import formulas
from rl_lightning.rewards.formulas import Transform
from rl_lightning.settings import Count, NonNegative, Positive, Rate
from rl_lightning.state import State

GAN_ADAM = functools.partial(torch.optim.Adam, betas=(0.5, 0.999))
# With replay, the new steps for each n_epochs updates. With fewer, the discriminator learns the memory by heart.
_NEW_BATCHES = 5
# A memory makes the discriminator far surer of what the expert never does. The absorbing state must keep up with that.
_ENDS_WITH_REPLAY = 2**-10


def warn_of_one_sign(reward: LearnedReward, transform: str, remedy: str) -> None:
    """Say so if the length of an episode, and nothing else, decides whether it is rewarded or charged."""
    if transform != "logit" and not (reward.env_weight or reward.center_window):
        bias = "negative, which rewards ending" if transform == "log_d" else "positive, which rewards prolonging"
        warn(f"The reward {transform} is always {bias} an episode, whatever the demonstrations show. {remedy}")


class OnlineReward(LearnedReward):
    """Scores each rollout, and then learns from it. A subclass writes `build_networks`, `inputs` and `logits`.

    With replay, the fakes come from the agent's memory, and each batch is scored anew when it is drawn.

    A terminated episode stays for ever in an absorbing state (Kostrikov et al., 2019), so that the sign of the
    reward does not decide whether ending is worth it. That state has no features, so its best discriminator needs no
    network: its odds are how often the demonstrations end, against how often the policy lately did. Its reward is
    subtracted from every step, which shifts all returns alike and leaves no reward after the end.
    """

    keeps_learning = True
    agent: GradientAgent

    def __init__(
        self,
        *,
        demonstrations: Any = None,
        expert: Any = None,
        expert_episodes: Count = 20,
        transform: Transform = "logit",
        env_weight: NonNegative = 0.0,
        absorbing: bool = True,
        learning_rate: Rate = 5e-4,
        batch_size: Count = 64,
        n_epochs: Count = 10,
        buffer_size: Count | None = None,
        policy_delay: Count = 1,
        max_grad_norm: Positive | None = None,
        max_grad_value: Positive | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            demonstrations: A file, "minari:ID", or "env" for the environment's own, which is the default.
            expert: Record the demonstrations from this instead: a function, its import path, or a checkpoint.
            expert_episodes: How many episodes are recorded.
            transform: From the discriminator's probability D to the reward.
            env_weight: Of the environment's reward.
            absorbing: Value a termination as an absorbing state, which the demonstrations enter or avoid.
            learning_rate: Of the discriminator: a number, or [start, end] over the budget.
            batch_size: The policy's steps in each rank's update, beside as many demonstrated ones.
            n_epochs: The discriminator's passes for each rollout, or with replay its updates for every five
                batches of new steps.
            buffer_size: Draw each pass from this many of the policy's latest steps. Default: the newest rollout,
                or the whole replay memory.
            policy_delay: The policy learns from one rollout in this many, and the discriminator from all.
            max_grad_norm: Clips the norm of the discriminator's gradient.
            max_grad_value: Clips each of its entries.
        """
        super().__init__(env_weight=env_weight, **kwargs)
        if demonstrations is not None and expert is not None:
            raise SettingError(f"{type(self).__name__} takes demonstrations or an expert to record, not both.")
        choice = "env" if demonstrations is None and expert is None else demonstrations
        self.demonstrations = DemonstrationSource(choice, expert, expert_episodes)
        self.transform, self.absorbing = transform, absorbing
        if self.absorbing and self.center_window:
            raise SettingError("center_window would cancel the absorbing state's reward. Turn one of them off.")
        self.learning_rate, self.batch_size, self.n_epochs = learning_rate, batch_size, n_epochs
        self.buffer_size, self.policy_delay = buffer_size or 0, policy_delay
        self.clipping = Clipping(max_norm=max_grad_norm, max_value=max_grad_value)
        self._transitions: Transitions | None = None
        self._latest: Batch | None = None
        self._ends_and_steps = np.zeros(2)  # the policy's, fading
        self._absorbing_reward = 0.0

    # What a subclass writes.

    def build_networks(self) -> nn.Module:
        """The networks. Their parameters that require a gradient are trained."""
        raise NotImplementedError

    def inputs(self, steps: Batch) -> Batch:
        """What `logits` needs of transitions. It is computed without gradients."""
        raise NotImplementedError

    def logits(self, inputs: Batch) -> Tensor:
        """The discriminator's logits, [batch] or [batch, levels]."""
        raise NotImplementedError

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """The batch's first half is demonstrated, and the second is the policy's."""
        real, fake = self.logits(batch).chunk(2)
        accuracy = ((real > 0).float().mean() + (fake <= 0).float().mean()) / 2
        loss = formulas.discriminator_loss(real, fake, "cross_entropy")
        return {"loss": loss, "train/discriminator_accuracy": accuracy}

    def probability(self, inputs: Batch) -> Tensor:
        """D [batch]."""
        return formulas.probability(self.logits(inputs))

    def take_step(self, batch: Batch) -> None:
        self.update.step(batch)

    # The cycle.

    def build(self) -> nn.Module:
        agent = self.agent
        self.scores_batches, self._rows = self.replayed, agent.cycle_steps * agent.n_envs
        if self.replayed and self.policy_delay > 1:
            raise SettingError("policy_delay counts rollouts. With replay, raise the reward's n_epochs instead.")
        self._cycles, self._batches = (
            1,
            -(-self._rows // self.batch_size),
        )  # between two calls that learn, and in a pass
        if self.replayed:
            self._cycles = max(_NEW_BATCHES * self.batch_size // self._rows, 1)
            self._batches = max(round(self._rows / (_NEW_BATCHES * self.batch_size)), 1)
        networks = self.build_networks()
        trained = networks, Optimization(GAN_ADAM, self.learning_rate, prefix="reward.")
        every = self._cycles * agent.cycle_updates / (self.n_epochs * self._batches)
        self.update = agent.make_updater("discriminator", self.loss, trained, every=every, clipping=self.clipping)
        return networks

    def check_fit(self) -> None:
        agent = self.agent
        self.demonstrations.check(agent.data_context, agent.policy, type(self).__name__, agent.num_timesteps > 0)
        if not self.absorbing:
            warn_of_one_sign(self, self.transform, "Set absorbing to true.")

    @property
    def transitions(self) -> Transitions:
        """The demonstrations, which are read or recorded on first use."""
        if self._transitions is None:
            self._transitions = Transitions(self.demonstrations.open(self.agent.data_context), self.agent.policy)
        return self._transitions

    def score(self, steps: Batch) -> Tensor:
        return formulas.transformed(self.probability(self.inputs(steps)), self.transform)

    def learned(self, rows: Batch, valid: np.ndarray) -> np.ndarray:
        if not self.replayed:
            joined = Batch.join([*filter(None, [self._latest]), rows.take(valid)])
            self._latest = joined.take(slice(-max(self.buffer_size, self._rows), None))
        if self.absorbing:
            self._count_ends(rows.terminated[valid])
        return super().learned(rows, valid) - self._absorbing_reward

    def _count_ends(self, terminated: np.ndarray) -> None:
        """The policy's rate of ends is taken over about as many steps as the expert's, or as the fakes come from."""
        counts = self.agent.run.ranks.total(np.array([terminated.sum(), len(terminated)], np.float64))
        span, memory = len(self.transitions), self.agent.memory
        if self.replayed:
            span = (self.buffer_size or memory.rows * memory.n_envs) * self.agent.run.ranks.size
        self._ends_and_steps = self._ends_and_steps * math.exp(-counts[1] / span) + counts
        self._value_absorbing_state()
        self.agent.record("train/absorbing_reward", self._absorbing_reward)

    def _value_absorbing_state(self) -> None:
        (ends, steps), shown = self._ends_and_steps, self.transitions
        more = _ENDS_WITH_REPLAY if self.replayed else 1  # so that neither rate is 0
        odds = (shown.demonstrations.terminated.sum() + more) / len(shown) * steps / (ends + more)
        self._absorbing_reward = float(formulas.transformed(torch.tensor(odds / (1 + odds)), self.transform))

    def start_run(self) -> None:
        if self.absorbing and self._ends_and_steps.any():
            self._value_absorbing_state()

    def on_batch(self, batch: Batch) -> Batch:
        if not self.scores_batches:
            return batch
        with torch.no_grad(), torch.autocast(self.agent.device.type, enabled=False):
            return Batch(batch, reward=summed_over_steps(batch, self._present_reward))

    def _present_reward(self, steps: Batch) -> Tensor:
        learned = to_tensor((self.score(steps) - self._absorbing_reward).float(), self.agent.device)
        return self.env_weight * steps.env_reward + self.weight * learned

    def _fakes(self, size: int) -> Batch:
        memory, latest, rng = self.agent.memory, self._latest, self.agent.rng
        if isinstance(memory, ReplayMemory):
            return memory.sample_steps(size, rng, self.buffer_size)
        assert latest is not None
        return latest.take(np.resize(rng.permutation(len(latest.action)), size))

    def learn(self) -> None:
        if self.agent.num_timesteps // self.agent.timesteps_per_cycle % self._cycles:
            return
        rng, device, size = self.agent.rng, self.agent.device, self._batches * self.batch_size
        for _ in range(self.n_epochs):
            # A pass has the same size on every rank, however many of its steps were only resets.
            shown, own = self.transitions.read(rng.integers(len(self.transitions), size=size)), self._fakes(size)
            with torch.no_grad():
                real, fake = self.inputs(shown.to(device)), self.inputs(own.to(device))
            for start in range(0, size, self.batch_size):
                rows = slice(start, start + self.batch_size)
                self.take_step(Batch({name: torch.cat([real[name][rows], fake[name][rows]]) for name in real}))

    def state_dict(self) -> State:
        latest = None if self._latest is None else dict(self._latest)
        return super().state_dict() | {"latest": latest, "ends_and_steps": self._ends_and_steps}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._latest = None if state["latest"] is None else Batch(state["latest"]).map(np.array)
        self._ends_and_steps = np.array(state["ends_and_steps"])

    def shared_state(self) -> State:
        return self.demonstrations.state_dict() if self.agent.save_memory else {}

    def load_shared_state(self, state: State) -> None:
        self.demonstrations.load_state_dict(state)
        self._transitions = None
