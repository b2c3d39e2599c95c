"""Parts that join an agent's cycle: normalisers, recurrent states, learned rewards, bonuses, and ways to explore."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
from torch import Tensor

from rl_lightning.batch import Batch, Mask, Observation
from rl_lightning.core.collect import Collector
from rl_lightning.memory.replay import SPANNED
from rl_lightning.networks import NetworkPolicy
from rl_lightning.settings import Settings
from rl_lightning.state import State

SelectAction = Callable[[Observation, Mask], np.ndarray]
Remember = Callable[[Batch], None]


def summed_over_steps(batch: Batch, score: Callable[[Batch], Tensor]) -> Tensor:
    """A reward [batch] for drawn transitions, from one for single steps. With n-step replay, each spans several."""
    if SPANNED not in batch:
        return score(batch)
    steps = Batch(batch[SPANNED])
    return (score(steps) * steps.factor).view(len(batch.reward), -1).sum(1)


class Extension:
    """Hooks that a `GradientAgent` calls on each of its extensions, in this order. None does anything by default."""

    follows_tensors: ClassVar[bool] = False  # whether `on_stored` is all that it needs of a tensor environment's steps
    rewrites_steps: ClassVar[bool] = False  # whether steps wait for `on_steps` before they are stored
    scores_batches = False  # whether `on_batch` calls `summed_over_steps`

    def check_fit(self) -> None:
        """Refuse what would fail later, before a step is taken."""

    def start_run(self) -> None:
        """Called on every rank, once the environments are open and any saved state is restored."""

    def around(
        self, select_action: SelectAction, remember: Remember, collector: Collector, policy: NetworkPolicy
    ) -> tuple[SelectAction, Remember]:
        """What takes the place of the two functions, for one call of `collect`."""
        return select_action, remember

    def on_step(self, step: Batch) -> Batch:
        """What is remembered in place of a step of the vector environment. It may have more fields."""
        return step

    def on_steps(self, steps: list[Batch]) -> list[Batch]:
        """With `rewrites_steps`: what is stored in place of the steps of one `collect`."""
        return steps

    def on_stored(self, step: Batch) -> None:
        """Called with each step of the vector environment that the memory has taken."""

    def end_collect(self) -> None:
        """Called on every rank after each `collect`."""

    def on_batch(self, batch: Batch) -> Batch:
        """What is learned from in place of a drawn batch, which holds tensors on the device."""
        return batch

    def end_cycle(self) -> None:
        """Called on every rank after each cycle's last batch."""

    def policy_settings(self) -> Settings:
        """See `Agent.policy_settings`."""
        return {}

    def structure(self) -> State:
        """See `Agent.structure`."""
        return {}

    def shared_state(self) -> State:
        """See `Agent.shared_state`."""
        return {}

    def load_shared_state(self, state: State) -> None:
        """Restore `shared_state`."""
