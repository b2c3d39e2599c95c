"""The memory of off-policy agents."""

from typing import TYPE_CHECKING, Any

import numpy as np

from rl_lightning import checks
from rl_lightning.batch import Batch
from rl_lightning.errors import SettingError
from rl_lightning.functional import Schedule, scheduled
from rl_lightning.memory.ring import Memory

if TYPE_CHECKING:
    from rl_lightning.memory.priorities import SumTree

_LEAST_ERROR = 1e-6


class ReplayMemory(Memory):
    """Experience replay: uniform or prioritised (Schaul et al., 2016), with returns of one step or several."""

    def __init__(
        self,
        *,
        n_steps: int = 1,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: Schedule = (0.4, 1.0),
        on_device: bool = False,
    ) -> None:
        """
        Args:
            n_steps: Rewards summed before bootstrapping; fewer at an episode's end.
            prioritized: Draw transitions in proportion to |TD error| ** alpha.
            alpha: How strongly priorities count; 0 is uniform.
            beta: Exponent of the weights that correct for priorities: a number, or [start, end].
            on_device: Keep the observations on the training device instead of in RAM.
        """
        super().__init__()
        self.n_steps = checks.count("n_steps", n_steps)
        self.prioritized = checks.flag("prioritized", prioritized)
        self.alpha = checks.non_negative("alpha", alpha)
        self.beta = checks.schedule(checks.fraction)("beta", beta)
        self.on_device = checks.flag("on_device", on_device)
        self._tree: SumTree | None = None
        self._highest = 1.0

    def clear(self) -> None:
        super().clear()
        self._tree = None

    def nbytes(self, step: Batch) -> int:
        return super().nbytes(step) + (32 * self.rows * self.n_envs if self.prioritized else 0)

    def _allocate(self, step: Batch) -> None:
        super()._allocate(step)
        if self.prioritized:
            from rl_lightning.memory.priorities import SumTree  # numba is slow to import

            self._tree, self._highest = SumTree(self.rows * self.n_envs), 1.0

    def add(self, step: Batch) -> None:
        super().add(step)
        if self._tree is not None:
            first = (self.count - 1) % self.rows * self.n_envs
            self._give_highest_priority(self._tree, np.arange(first, first + self.n_envs))

    def _give_highest_priority(self, tree: "SumTree", slots: np.ndarray) -> None:
        valid = self._fields.get("valid")
        tree.assign(slots, np.full(len(slots), self._highest) if valid is None else valid[slots] * self._highest)

    def sample(self, batch_size: int, rng: np.random.Generator, gamma: float, progress: float = 0.0) -> Batch:
        """Draw transitions, with replacement.

        `reward` is the discounted sum up to `next_observation`, and the added field `discount` is the factor of that
        observation's value: 0 after a termination. With priorities, `weight` and `slot` are added too.

        Args:
            batch_size: How many.
            rng: The source of randomness.
            gamma: The discount of one step.
            progress: The share of the budget that is spent, for `beta`.
        """
        if not self.count:
            raise SettingError("Cannot sample from an empty memory.")
        slots = self._uniform(batch_size, rng) if self._tree is None else self._tree.sample(batch_size, rng)
        if self.n_steps == 1:
            batch = self.read(slots)
            batch["discount"] = ~batch["terminated"] * np.float32(gamma)
        else:
            batch = self._read_several_steps(slots, gamma)
        batch.pop("valid", None)
        if self._tree is not None:
            # Scaled by the batch's largest weight, not the memory's, which one rare slot would make huge.
            priorities = self._tree.priorities[slots]
            batch["weight"] = ((priorities.min() / priorities) ** scheduled(self.beta, progress)).astype(np.float32)
            batch["slot"] = slots
        return batch

    def _uniform(self, n: int, rng: np.random.Generator) -> np.ndarray:
        slots = (rng.random(n) * self.filled).astype(np.int64)  # a third of the cost of rng.integers
        valid = self._fields.get("valid")
        if valid is not None and len(rejected := (~valid[slots]).nonzero()[0]):
            if len(rejected) == n and not len(self):
                raise SettingError("The memory holds no transition. Make buffer_size at least twice n_envs.")
            slots[rejected] = self._uniform(len(rejected), rng)
        return slots

    def _read_several_steps(self, slots: np.ndarray, gamma: float) -> Batch:
        ahead = np.arange(self.n_steps)
        chain = (slots[:, None] + ahead * self.n_envs) % (self.rows * self.n_envs)
        newest = chain // self.n_envs == (self.count - 1) % self.rows
        stops = self._fields["terminated"][chain] | self._fields["truncated"][chain] | newest
        stops[:, -1] = True
        last = stops.argmax(1)
        batch = self.read(slots, chain[np.arange(len(slots)), last])
        batch["reward"] = (self._fields["reward"][chain] * (ahead <= last[:, None]) @ gamma**ahead).astype(np.float32)
        batch["discount"] = (gamma ** (last + 1) * ~batch["terminated"]).astype(np.float32)
        return batch

    def update_priorities(self, slots: np.ndarray, td_errors: np.ndarray) -> None:
        """Set the priorities of sampled transitions from their new errors. Uniform replay ignores them."""
        if self._tree is not None:
            priorities = (np.abs(td_errors, dtype=np.float64) + _LEAST_ERROR) ** self.alpha
            self._tree.assign(slots, priorities)
            self._highest = max(self._highest, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._tree is not None:
            state.update(priorities=self._tree.priorities[: self.filled], highest=self._highest)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._tree is not None and "priorities" in state:
            self._tree.assign(np.arange(self.filled), np.array(state["priorities"]))
            self._highest = state["highest"]
        elif self._tree is not None:
            self._give_highest_priority(self._tree, np.arange(self.filled))
