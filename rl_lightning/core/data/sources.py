"""Where a learner's demonstrations come from: a file, the environment, or an expert that is recorded first."""

import functools
import zlib
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.core.collect import EnvFacts, EnvSource
from rl_lightning.core.data import log_spaces
from rl_lightning.core.data.demonstrations import open_demonstrations, record_policy
from rl_lightning.core.data.experts import Expert, with_random_actions
from rl_lightning.core.data.transitions import Transitions
from rl_lightning.errors import SettingError
from rl_lightning.memory import Demonstrations
from rl_lightning.memory.logs.kinds import Reading
from rl_lightning.networks import Policy
from rl_lightning.ranks import Ranks
from rl_lightning.state import Shared, State

_FIRST_RECORDING_SEED = 3 * 2**29  # above those of evaluations


class DataContext(NamedTuple):
    """What reading and recording need of a run. `trusted` says whether an expert's checkpoint may name code."""

    source: EnvSource
    facts: EnvFacts
    seed: int
    trusted: bool


def record_expert(expert: Expert, episodes: int, context: DataContext, epsilon: float = 0.0) -> Demonstrations:
    """Episodes from seeds that follow the run's, and that no evaluation uses."""
    policy, source = expert.open(context.facts, context.trusted), context.source.for_evaluation(None, None)
    return record_policy(
        with_random_actions(policy, epsilon, context.seed),
        source,
        episodes,
        _FIRST_RECORDING_SEED + context.seed // 4,
        True,
        None,
    )


class DemonstrationSource(Shared):
    """The settings `demonstrations`, `expert` and `expert_episodes`. Nothing is read until training needs it."""

    def __init__(
        self,
        demonstrations: Any,
        expert: Any,
        expert_episodes: int,
        reading: Reading | None = None,
        epsilon: float = 0.0,
    ) -> None:
        self._choice, self._expert = demonstrations, None if expert is None else Expert(expert)
        self._episodes, self._epsilon, self.reading = expert_episodes, epsilon, reading or Reading()
        self._opened: Demonstrations | None = None
        self._checksum: int | None = None

    @property
    def given(self) -> bool:
        """Whether they exist already, and need no recording."""
        return self._choice is not None

    def check(self, context: DataContext, policy: Policy, owner: str, resuming: bool, outcomes: bool = True) -> None:
        """Refuse what cannot be read, or does not fit the policy's spaces."""
        if self.given:
            Transitions(self.open(context), policy, outcomes)
        elif self._expert is None:
            raise SettingError(f"{owner} needs demonstrations, or an expert to record them from.")
        elif not resuming:
            self._expert.open(context.facts, context.trusted)

    def open(self, context: DataContext) -> Demonstrations:
        if self._opened is None and self._choice is None and self._expert is not None:
            self._opened = record_expert(self._expert, self._episodes, context, self._epsilon)
        elif self._opened is None:
            self._opened = open_demonstrations(self._choice, context.source, context.facts, self.reading)
        elif self._opened.layout:  # as `infer_facts` has read it
            self._opened = log_spaces.conform(self._opened, context.facts, self.reading)
        return self._opened

    def infer_facts(self, source: EnvSource) -> tuple[EnvFacts, int]:
        """The spaces, and the number of episodes, for an agent that has no environment."""
        self._opened = open_demonstrations(self._choice, source, None, self.reading)
        return log_spaces.infer_facts(self._opened, self.reading), len(self._opened)

    def agree(self, context: DataContext, ranks: Ranks) -> None:
        """Take rank 0's recording on every rank, since an expert or an environment need not repeat itself."""
        if not self.given and ranks.size > 1:
            arrays, *_ = ranks.gather({} if ranks.rank else self.open(context).arrays())
            self._opened = Demonstrations.from_arrays(arrays)

    def checksum(self) -> int | None:
        """Of the given demonstrations, once they are open."""
        if self._checksum is None and self.given and self._opened is not None:
            arrays = (np.ascontiguousarray(array) for array in self._opened.arrays().values())
            self._checksum = functools.reduce(lambda so_far, array: zlib.crc32(array.data, so_far), arrays, 0)
        return self._checksum

    def state_dict(self) -> State:
        """What was recorded, so that a resume needs no expert."""
        return {} if self.given or self._opened is None else {"recorded": self._opened.arrays()}

    def load_state_dict(self, state: State) -> None:
        if not self.given and "recorded" in state:
            self._opened = Demonstrations.from_arrays(state["recorded"])
