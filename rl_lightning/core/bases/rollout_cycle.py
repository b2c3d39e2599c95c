"""The cycle of agents that collect a rollout, learn from it, and drop it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from rl_lightning.batch import Batch, to_tensor
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.collect.evaluation import STEPS_WITHOUT_LIMIT
from rl_lightning.core.compiling.batch_function import BatchFunction
from rl_lightning.core.compiling.kernel import Obstacle
from rl_lightning.errors import SettingError
from rl_lightning.memory import sequences
from rl_lightning.networks.sequences import are_sequences

ROWS_AT_ONCE = 2048  # in one pass over a rollout, which bounds the memory that activations take
_OUTCOME = ("reward", "terminated", "truncated", "valid", "next_observation", "next_action_mask")


def valid_steps(steps: Batch) -> np.ndarray:
    return steps["valid"] if "valid" in steps else np.ones(len(steps["action"]), bool)


class RolloutCycle:
    """An agent's part that collects `n_steps`, and yields them as one batch, with targets in place of their outcomes.

    The batch has the same number of rows on every rank, so that all make equally many updates.
    """

    def __init__(
        self, agent: GradientAgent, n_steps: int, sequence_length: int | None, assess: Callable[[Batch], Batch]
    ) -> None:
        """`assess` gives the networks' outputs for fresh steps, without side effects."""
        if (sequence_length or 0) > n_steps:
            raise SettingError(f"sequence_length, {sequence_length}, must not exceed n_steps, {n_steps}.")
        self.agent, self._sequence_length, self._assess_eagerly = agent, sequence_length, assess
        self.compiled: BatchFunction | None = None
        self._may_compile = False

    def after_build(self) -> None:
        agent = self.agent
        agent._require_carried_state(sequence_length=self._sequence_length)
        # Learning from whole episodes also needs the earlier steps of those that end in this rollout.
        earlier = (agent.facts.time_limit or STEPS_WITHOUT_LIMIT) if agent.memory_lasts else 0
        agent.reserve_memory((agent.cycle_steps + earlier) * agent.n_envs)

    def start_run(self, opened: ExitStack) -> None:
        # Whole episodes make rollouts of ever new sizes, and a run that began in format 1 keeps its arithmetic.
        self._may_compile = not self.agent.memory_lasts and self.agent.updaters[0].products != "format 1"
        opened.callback(setattr, self, "compiled", None)

    def minibatches(self, rollout: Batch, batch_size: int) -> Iterator[Batch]:
        """One pass over a rollout, in random order. Sequences stay whole."""
        if are_sequences(rollout.get("observation")):
            yield from sequences.shuffled_chunks(rollout, batch_size, self.agent.rng)
            return
        order = self.agent.rng.permutation(len(rollout["action"]))
        index, starts = to_tensor(order, self.agent.device), range(0, len(order), batch_size)

        def pieces(tensor: Tensor) -> Iterator[Tensor]:
            if tensor.is_cpu and not tensor.requires_grad and tensor.dtype != torch.bfloat16:  # in half the time
                shuffled = tensor.numpy().take(order, 0)
                return iter([torch.from_numpy(shuffled[start : start + batch_size]) for start in starts])
            return iter(tensor.index_select(0, index).split(batch_size))

        fields = rollout.map(pieces)
        for _ in starts:
            yield fields.map(next)

    def collect(
        self,
        targets: Callable[[Batch, int], Batch],
        neutral: Callable[[Batch], Batch],
        choose: Callable[[Batch], np.ndarray] | None = None,
    ) -> Iterator[Batch]:
        """
        Args:
            targets: What the loss needs to know of each step's future, from the steps and their number.
            neutral: Targets from which nothing is learned.
            choose: Which of the memory's steps, oldest first, to learn from. Default: the valid ones.
        """
        agent = self.agent
        agent.collect(agent.cycle_steps)
        if agent.reward is not None and agent.num_timesteps // agent.timesteps_per_cycle % agent.reward.policy_delay:
            return  # only the reward learns from this rollout
        steps = agent.memory.latest(agent.memory.rows)
        usable = (choose or valid_steps)(steps)
        if first := usable.argmax() // agent.n_envs * agent.n_envs:  # earlier steps enter no usable return
            steps, usable = steps.take(slice(first, None)), usable[first:]
        if ("valid" not in steps and choose is None) or agent.run.ranks.any(bool(usable.any())):
            steps = agent.for_learning(steps)
            steps = steps if agent.carried_states is None else sequences.as_single_steps(steps)
            with torch.no_grad():
                found = targets(steps, len(usable))
            rollout = Batch({name: field for name, field in steps.items() if name not in _OUTCOME}, **found)
            yield self._fill(rollout, usable, neutral)

    @property
    def compiles(self) -> bool:
        return self._may_compile and self.agent.updaters[0].compiles()

    def assess(self, steps: Batch) -> Batch:
        """Compiled where the update is."""
        if self.compiles:
            if self.compiled is None:
                products = self.agent.updaters[0].products
                self.compiled = BatchFunction(self._assess_eagerly, self.agent, products, "the network")
            try:
                return self.compiled(steps)
            except Obstacle:  # which the update is about to meet too, and to report
                self._may_compile = False
        return self._assess_eagerly(steps)

    def assess_in_parts(self, steps: Batch, rows: int, size: int = ROWS_AT_ONCE) -> Batch:
        return Batch.join([self.assess(steps.take(slice(i, i + size))) for i in range(0, rows, size)])

    def _fill(self, rollout: Batch, usable: np.ndarray, neutral: Callable[[Batch], Batch]) -> Batch:
        """`n_steps * n_envs` rows, among which each usable one is equally likely and as evenly present as can be."""
        agent = self.agent
        if not usable.any():  # this rank only keeps the others company
            rollout, usable = Batch(rollout, **neutral(rollout)), ~usable
        if agent.carried_states is not None:
            length = self._sequence_length or min(sequences.DEFAULT_LENGTH, agent.cycle_steps)
            wanted = -(-agent.cycle_steps // length) * agent.n_envs
            return sequences.as_chunks(rollout, usable.reshape(-1, agent.n_envs), length, wanted, agent.rng)
        size, (rows,) = agent.cycle_steps * agent.n_envs, usable.nonzero()
        if len(rows) == size == len(usable):
            return rollout
        return rollout.take(to_tensor(np.resize(agent.rng.permutation(rows), size), agent.device))
