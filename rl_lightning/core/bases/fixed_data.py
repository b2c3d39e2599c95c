"""The cycle of learners from fixed data."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from rl_lightning.batch import Batch
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.collect import Collector
from rl_lightning.core.data.demonstrations import Transitions
from rl_lightning.core.data.sources import DemonstrationSource
from rl_lightning.core.loop.dataset import Round
from rl_lightning.errors import SettingError
from rl_lightning.memory import Demonstrations
from rl_lightning.settings import Count, EnvChoice
from rl_lightning.state import State

_EPOCHS = 100  # unless the Trainer says otherwise


class FixedDataAgent(GradientAgent):
    """Learns from shuffled demonstrations, one batch a cycle. The environment only gives the spaces, and evaluates.

    A batch has `observation`, `action` and any `action_mask`; a whole episode is padded, and has `weight`.
    An epoch is one pass over the demonstrations, and `num_timesteps` counts the steps that were learned from.
    """

    learns_from_rewards = steps_environments = False

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        demonstrations: Any = None,
        expert: Any = None,
        expert_episodes: Count = 200,
        batch_size: Count | Literal["episode"] = 128,
        total_timesteps: Count | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            demonstrations: A file, "minari:ID", or "env" for the environment's own.
            expert: Without demonstrations, they are first recorded from this: a function of the observation, its
                import path, or a checkpoint.
            expert_episodes: How many episodes are recorded.
            batch_size: Shuffled steps in each rank's update, or "episode" for one whole episode.
            total_timesteps: The budget, in demonstrated steps learned from. Default: the Trainer's max_epochs, or
                else 100 epochs.
        """
        super().__init__(env, total_timesteps=total_timesteps or 1, **kwargs)
        self.demonstrations, self.batch_size = DemonstrationSource(demonstrations, expert, expert_episodes), batch_size
        self._epochs = _EPOCHS if total_timesteps is None else None
        self._epoch_is_a_pass = kwargs.get("epoch_timesteps") is None
        self._transitions: Transitions | None = None
        self._order: tuple[tuple[int, int], np.ndarray] | None = None

    def after_build(self) -> None:
        super().after_build()
        if self.carried_states is not None:
            raise SettingError(
                f"{type(self).__name__} learns from single steps, so its network cannot carry a state. "
                "Use the window of rl_lightning.networks.Recurrent."
            )

    def check_fit(self, trainer: Trainer) -> None:
        super().check_fit(trainer)
        if self._epochs is not None:
            self._epochs = trainer.max_epochs if (trainer.max_epochs or -1) > 0 else _EPOCHS
        self.demonstrations.check(self.data_context, self.policy, type(self).__name__, self.num_timesteps > 0)

    @property
    def finished(self) -> bool:
        return super().finished if self._epochs is None else self.run.epochs >= self._epochs

    @property
    def budget_setting(self) -> str:
        return super().budget_setting if self._epochs is None else "trainer.max_epochs"

    def for_training(self, demonstrations: Demonstrations) -> Demonstrations:
        """The episodes to learn from."""
        return demonstrations

    @property
    def transitions(self) -> Transitions:
        """The demonstrations, which are read or recorded on first use."""
        if self._transitions is None:
            self._transitions = Transitions(self.for_training(self.demonstrations.open(self.data_context)), self.policy)
        return self._transitions

    def train_dataloader(self) -> DataLoader[Round]:
        self.run.open()  # the length of an epoch follows from the demonstrations
        return super().train_dataloader()

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        self.demonstrations.agree(self.data_context, self.run.ranks)
        if self._epoch_is_a_pass:
            self.epoch_timesteps = self._batches_per_pass * self.timesteps_per_cycle
        if self._epochs is not None:
            done = self.num_timesteps // self.epoch_timesteps
            self.total_timesteps = (done + self._epochs - self.run.epochs) * self.epoch_timesteps
        if self.normalize_observations and not self.num_timesteps:
            for observations in self.transitions.in_chunks():
                self.policy.preprocess.update(observations, lambda sums: sums)  # every rank sees them all

    @property
    def _batches_per_pass(self) -> int:
        if self.batch_size == "episode":
            return -(-len(self.transitions.length) // self.run.ranks.size)
        return -(-len(self.transitions) // (self.batch_size * self.run.ranks.size))

    @property
    def timesteps_per_cycle(self) -> int:
        each = round(self.transitions.length.mean()) if self.batch_size == "episode" else self.batch_size
        return each * self.run.ranks.size

    def _draw(self, items: int, each: int) -> np.ndarray:
        """This rank's part of the present batch. A pass's order follows from its number, and so needs no saving."""
        ranks = self.run.ranks
        number, batch = divmod(self.num_timesteps // self.timesteps_per_cycle, self._batches_per_pass)
        if self._order is None or self._order[0] != (self.run.seed, number):
            rng = np.random.default_rng([self.run.seed, number, 1, 1])
            self._order = (self.run.seed, number), rng.permutation(items)
        first = (batch * ranks.size + ranks.rank) * each
        return self._order[1].take(np.arange(first, first + each), mode="wrap")  # a last batch fills up from the start

    def complete(self, batch: Batch) -> Batch:
        """Add to a batch of arrays what the loss needs."""
        return batch

    def experience(self) -> Iterator[Batch]:
        transitions = self.transitions
        if self.batch_size == "episode":
            # Padded to the longest, so that all batches have one shape.
            (episode,), time = self._draw(len(transitions.length), 1), np.arange(transitions.length.max())
            length = transitions.length[episode]
            batch = transitions.read(transitions.first_step[episode] + time % length, outcomes=False)
            batch["weight"] = ((time < length) * len(time) / length).astype(np.float32)
        else:
            batch = transitions.read(self._draw(len(transitions), self.batch_size), outcomes=False)
        self.num_timesteps += self.timesteps_per_cycle
        yield self.complete(batch).to(self.device)

    def shared_state(self) -> State:
        return super().shared_state() | (self.demonstrations.state_dict() if self.save_memory else {})

    def load_shared_state(self, state: State) -> None:
        super().load_shared_state(state)
        self.demonstrations.load_state_dict(state)
        self._transitions = None
