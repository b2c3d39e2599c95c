"""The cycle of agents that collect a rollout, learn from it, and drop it."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_lightning.batch import Batch, to_tensor
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.collect import Collector
from rl_lightning.core.collect.evaluation import STEPS_WITHOUT_LIMIT
from rl_lightning.core.compiling.batch_function import BatchFunction
from rl_lightning.core.compiling.kernel import Obstacle
from rl_lightning.errors import SettingError
from rl_lightning.memory import Memory, sequences
from rl_lightning.networks.sequences import are_sequences
from rl_lightning.settings import Count, EnvChoice

ROWS_AT_ONCE = 2048  # in one pass over a rollout, which bounds the memory that activations take
_OUTCOME = ("reward", "terminated", "truncated", "valid", "next_observation", "next_action_mask")


class RolloutAgent(GradientAgent):
    """Collects `n_steps`, and yields them as one batch, with `_rollout_targets` in place of their outcomes.

    The batch has the same number of rows on every rank, so that all make equally many updates.
    """

    memory_lasts = False
    _compiles_assessment = False
    _assessment: BatchFunction | None = None

    def __init__(
        self, env: EnvChoice | None = None, *, n_steps: Count = 128, sequence_length: Count | None = None, **kwargs: Any
    ) -> None:
        """
        Args:
            n_steps: Steps of the vector environment in each rollout.
            sequence_length: Steps that the gradient of a GRU or LSTM passes through. Default: 16, or n_steps if less.
        """
        super().__init__(env, **kwargs)
        if (sequence_length or 0) > n_steps:
            raise SettingError(f"sequence_length, {sequence_length}, must not exceed n_steps, {n_steps}.")
        self.cycle_steps, self.__sequence_length = n_steps, sequence_length
        self.memory = Memory()

    def after_build(self) -> None:
        super().after_build()
        self._require_carried_state(sequence_length=self.__sequence_length)
        # Learning from whole episodes also needs the earlier steps of those that end in this rollout.
        earlier = (self.facts.time_limit or STEPS_WITHOUT_LIMIT) if self.memory_lasts else 0
        self.reserve_memory((self.cycle_steps + earlier) * self.n_envs)

    def minibatches(self, rollout: Batch, batch_size: int) -> Iterator[Batch]:
        """One pass over a rollout, in random order. Sequences stay whole."""
        if are_sequences(rollout.get("observation")):
            yield from sequences.shuffled_chunks(rollout, batch_size, self.rng)
            return
        order = self.rng.permutation(len(rollout["action"]))
        index, starts = to_tensor(order, self.device), range(0, len(order), batch_size)

        def pieces(tensor: Tensor) -> Iterator[Tensor]:
            if tensor.is_cpu and not tensor.requires_grad and tensor.dtype != torch.bfloat16:  # in half the time
                shuffled = tensor.numpy().take(order, 0)
                return iter([torch.from_numpy(shuffled[start : start + batch_size]) for start in starts])
            return iter(tensor.index_select(0, index).split(batch_size))

        fields = rollout.map(pieces)
        for _ in starts:
            yield fields.map(next)

    def experience(self) -> Iterator[Batch]:
        self.collect(self.cycle_steps)
        if self.reward is not None and self.num_timesteps // self.timesteps_per_cycle % self.reward.policy_delay:
            return  # only the reward learns from this rollout
        steps = self.memory.latest(self.memory.rows)
        usable = self.usable(steps)
        if first := usable.argmax() // self.n_envs * self.n_envs:  # earlier steps enter no usable return
            steps, usable = steps.take(slice(first, None)), usable[first:]
        all_usable = "valid" not in steps and type(self).usable is RolloutAgent.usable
        if all_usable or self.run.ranks.any(bool(usable.any())):
            steps = self.for_learning(steps)
            steps = steps if self.carried_states is None else sequences.as_single_steps(steps)
            with torch.no_grad():
                found = self._rollout_targets(steps, len(usable))
            rollout = Batch({name: field for name, field in steps.items() if name not in _OUTCOME}, **found)
            yield self._fill(rollout, usable)

    def usable(self, steps: Batch) -> np.ndarray:
        """Which of the memory's steps, oldest first, to learn from."""
        return steps["valid"] if "valid" in steps else np.ones(len(steps["action"]), bool)

    def _rollout_targets(self, steps: Batch, rows: int) -> Batch:
        """What the loss needs to know of each step's future."""
        raise NotImplementedError

    def _neutral_targets(self, rollout: Batch) -> Batch:
        """Targets from which nothing is learned."""
        raise NotImplementedError

    def _assess_eagerly(self, steps: Batch) -> Batch:
        """The networks' outputs for fresh steps, without side effects."""
        raise NotImplementedError

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        super().start_run(collector, opened)
        # Whole episodes make rollouts of ever new sizes, and a run that began in format 1 keeps its arithmetic.
        self._compiles_assessment = not self.memory_lasts and self.updaters[0].products != "format 1"
        opened.callback(setattr, self, "_assessment", None)

    def _assess(self, steps: Batch) -> Batch:
        """Compiled where the update is."""
        updater = self.updaters[0]
        if self._compiles_assessment and updater.compiles():
            if self._assessment is None:
                self._assessment = BatchFunction(self._assess_eagerly, self, updater.products, "the network")
            try:
                return self._assessment(steps)
            except Obstacle:  # which the update is about to meet too, and to report
                self._compiles_assessment = False
        return self._assess_eagerly(steps)

    def _assess_in_parts(self, steps: Batch, rows: int, size: int = ROWS_AT_ONCE) -> Batch:
        return Batch.join([self._assess(steps.take(slice(i, i + size))) for i in range(0, rows, size)])

    def _fill(self, rollout: Batch, usable: np.ndarray) -> Batch:
        """`n_steps * n_envs` rows, among which each usable one is equally likely and as evenly present as can be."""
        if not usable.any():  # this rank only keeps the others company
            rollout, usable = Batch(rollout, **self._neutral_targets(rollout)), ~usable
        if self.carried_states is not None:
            length = self.__sequence_length or min(sequences.DEFAULT_LENGTH, self.cycle_steps)
            wanted = -(-self.cycle_steps // length) * self.n_envs
            return sequences.as_chunks(rollout, usable.reshape(-1, self.n_envs), length, wanted, self.rng)
        size, (rows,) = self.cycle_steps * self.n_envs, usable.nonzero()
        if len(rows) == size == len(usable):
            return rollout
        return rollout.take(to_tensor(np.resize(self.rng.permutation(rows), size), self.device))
