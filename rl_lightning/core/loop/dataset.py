"""The environment-backed dataset, whose items are rounds."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from rl_lightning.batch import Batch
from rl_lightning.errors import SettingError

Item = TypeVar("Item")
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
        self.latest: Batch | None = None  # of those that were handed out

    def __iter__(self) -> Iterator[Batch]:
        if self._first is not None:
            self.latest, self._first = self._first, None
            yield self.latest
        for batch in self._batches:
            self.latest = batch
            yield batch


@dataclass(eq=False)
class ExperienceDataset(IterableDataset[Round]):
    """The rounds that are left of an epoch.

    It has a length because the Trainer otherwise fetches one item ahead, which would collect with outdated weights.
    """

    cycles: Callable[[int], Iterator[Batch]]  # the batches up to an environment step
    starts: range  # the environment step at which each round begins
    at_precision: Callable[[], AbstractContextManager[None]]

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[Round]:
        if get_worker_info() is not None:
            raise SettingError(NO_WORKERS)
        for start in self.starts:
            with self.at_precision():  # the first batch is made as the later ones are, inside training_step
                item = Round(self.cycles(min(start + self.starts.step, self.starts.stop)))
            yield item

    def loader(self) -> DataLoader[Round]:
        """Hands rounds over untouched. Its own generator keeps it from drawing on the global one."""
        return DataLoader(self, batch_size=None, collate_fn=_untouched, generator=torch.Generator())


def _untouched(item: Item) -> Item:
    return item
