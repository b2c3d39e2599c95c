"""The environment-backed dataset, whose items are rounds."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from rl_lightning.batch import Batch
from rl_lightning.errors import SettingError

if TYPE_CHECKING:
    from rl_lightning.core.bases.agent import Agent

NO_WORKERS = (
    "Dataloader workers would each step a private copy of the environment, with weights that never improve. "
    'Keep num_workers=0, and use vector environments: n_envs with vectorization_mode="async".'
)


class Round:
    """One item of the dataset: the batches of one or more cycles of collecting and learning.

    The first batch is ready. Each later one is collected and drawn only when it is asked for, and so after the
    updates before it: how many cycles share a round changes the Trainer's overhead, and never the result.
    """

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches
        self._first = next(batches, None)

    def __iter__(self) -> Iterator[Batch]:
        if self._first is not None:
            first, self._first = self._first, None
            yield first
        yield from self._batches


class ExperienceDataset(IterableDataset[Round]):
    """The rounds that are left of the agent's current epoch.

    It has a length because the Trainer otherwise fetches one item ahead, which would collect with outdated weights.
    """

    def __init__(self, agent: "Agent") -> None:
        self.agent = agent
        self._start, self._span = agent.num_timesteps, agent.timesteps_per_round
        self._end = min((self._start // agent.epoch_timesteps + 1) * agent.epoch_timesteps, agent.total_timesteps)
        if agent.finished:
            self._end = self._start

    def __len__(self) -> int:
        return max(-((self._start - self._end) // self._span), 0)

    def __iter__(self) -> Iterator[Round]:
        if get_worker_info() is not None:
            raise SettingError(NO_WORKERS)
        for start in range(self._start, self._end, self._span):
            with self.agent.at_precision():  # the first batch is made as the later ones are, inside training_step
                item = Round(self.agent.run.cycles(until=min(start + self._span, self._end)))
            yield item


def experience_loader(agent: "Agent") -> DataLoader[Round]:
    """A loader that hands rounds over untouched. Its own generator keeps it from drawing on the global one."""
    return DataLoader(ExperienceDataset(agent), batch_size=None, collate_fn=_untouched, generator=torch.Generator())


def _untouched(item: Any) -> Any:
    return item
