"""The memory of off-policy agents."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from rl_lightning.batch import Batch, Observation, named_leaves
from rl_lightning.errors import SettingError, warn
from rl_lightning.functional import scheduled
from rl_lightning.memory import infos
from rl_lightning.memory.hindsight import ACHIEVED, DESIRED, EpisodeBounds, Goals
from rl_lightning.memory.ring import Memory
from rl_lightning.memory.sequences import Unrolling
from rl_lightning.networks.relay import OBSERVED, RELAYED
from rl_lightning.networks.sequences import CARRIED, EPISODE_STEP
from rl_lightning.settings import Count, FractionSchedule, NonNegative, Whole
from rl_lightning.state import State

if TYPE_CHECKING:
    from rl_lightning.memory.priorities import SumTree

SPANNED = "spanned"  # a batch's field with the single steps of its transitions, [batch × n_steps, ...]
_LEAST_ERROR = 1e-6
_RELAYED_SHARE = 0.5  # of a batch, and of the steps that are explored far from the object


class ReplayMemory(Memory):
    """Experience replay: uniform or prioritised (Schaul et al., 2016), with returns of one step or several, and
    with or without hindsight (Andrychowicz et al., 2017).
    """

    def __init__(
        self,
        *,
        n_steps: Count = 1,
        prioritized: bool = False,
        alpha: NonNegative = 0.6,
        beta: FractionSchedule = (0.4, 1.0),
        hindsight: bool = False,
        goal_selection_strategy: Literal["future", "final", "episode"] = "future",
        n_sampled_goal: Count | Literal["always"] = 4,
        relay: list[Whole] | None = None,
        relay_distance: NonNegative = 0.03,
        on_device: bool = False,
    ) -> None:
        """
        Args:
            n_steps: Rewards summed before bootstrapping; fewer at an episode's end.
            prioritized: Draw transitions in proportion to |TD error| ** alpha.
            alpha: How strongly priorities count; 0 is uniform.
            beta: Exponent of the weights that correct for priorities: a number, or [start, end].
            hindsight: Replace the goals of some drawn transitions by goals that their episode achieved.
            goal_selection_strategy: Of which state: this step's outcome or a later one, the last, or any.
            n_sampled_goal: Transitions with a replaced goal for each one with the real goal.
            relay: The entries of "observation" that hold the gripper's position, such as [0, 1, 2]. With hindsight,
                the agent then also learns to reach the object, and explores by doing so.
            relay_distance: Exploration heads for the object while the gripper is further from it than this.
            on_device: Keep the observations on the training device instead of in RAM.
        """
        super().__init__()
        self.n_steps, self.prioritized, self.alpha, self.beta = n_steps, prioritized, alpha, beta
        self.on_device, self.hindsight, self._strategy = on_device, hindsight, goal_selection_strategy
        self._relabelled_share = 1.0 if n_sampled_goal == "always" else n_sampled_goal / (n_sampled_goal + 1)
        if relay is not None and not (hindsight and relay):
            raise SettingError(
                "relay lists the entries with the gripper's position, and needs hindsight=True.", "relay"
            )
        self.relay, self.relay_distance = relay, relay_distance
        self.unrolling: Unrolling | None = None  # set by an agent that learns from sequences
        self.gives_steps = False  # set by an agent that scores steps when they are drawn
        self._kept_in_ram = (ACHIEVED, DESIRED, *[OBSERVED] * bool(relay)) if hindsight else ()
        self._goals: Goals | None = None
        self._bounds: EpisodeBounds | None = None
        self._infos = np.zeros(0, object)  # with hindsight: each slot's as text, or "" if the step had none
        self._told_of_missing_info = False
        self._tree: SumTree | None = None
        self._highest = 1.0

    def clear(self) -> None:
        super().clear()
        self._tree = self._bounds = None

    def use_goals_of(self, env: Any) -> None:
        """Give hindsight the environment whose `compute_reward` and `compute_terminated` it calls."""
        self._goals = Goals(env)

    def __getstate__(self) -> State:
        return vars(self) | {"_goals": None}  # a copy gets no live environment

    def nbytes(self, step: Batch) -> int:
        return super().nbytes(step) + (32 * self.prioritized + 24 * self.hindsight) * self.rows * self.n_envs

    def _allocate(self, step: Batch, saved_stores: State | None = None) -> None:
        if self.hindsight and not {ACHIEVED, DESIRED} <= named_leaves(step["observation"]).keys():
            raise SettingError(f"Hindsight needs observations that are dictionaries with {ACHIEVED} and {DESIRED}.")
        super()._allocate(step, saved_stores)
        self._bounds = EpisodeBounds(self.rows, self.n_envs) if self.hindsight else None
        self._infos = np.full(self.rows * self.n_envs * self.hindsight, "", object)
        if self.prioritized:
            from rl_lightning.memory.priorities import SumTree  # numba is slow to import

            self._tree, self._highest = SumTree(self.rows * self.n_envs), 1.0

    def add(self, step: Batch) -> None:
        """Store one step of the vector environment. Hindsight also keeps an `info`, a dictionary for each row."""
        given = step.get("info") if self.hindsight else None
        super().add(step if given is None else Batch({name: step[name] for name in step if name != "info"}))
        if self._bounds is not None:
            first = (self.count - 1) % self.rows * self.n_envs
            texts = self._infos[first : first + self.n_envs]
            texts[:] = "" if given is None else [infos.encode(each) for each in given]
            self._bounds.add(self.count - 1, self._ended(self.count - 1))
            if self.count == 1 and self._goals is not None:
                _compare_rewards(step, self._goals, texts)
        if self._tree is not None:
            first = (self.count - 1) % self.rows * self.n_envs
            self._give_highest_priority(self._tree, np.arange(first, first + self.n_envs))

    @property
    def _reads_fields(self) -> bool:
        return self.n_steps > 1 or self.hindsight or super()._reads_fields

    def extend(self, steps: Batch) -> None:
        if self.hindsight:
            raise SettingError("Hindsight takes its steps one by one, with their infos. Use add.")
        first = self.count * self.n_envs
        super().extend(steps)
        if self._tree is not None:
            slots = np.arange(first, self.count * self.n_envs) % (self.rows * self.n_envs)
            self._give_highest_priority(self._tree, slots)

    def _ended(self, time: int) -> np.ndarray:
        row = slice(time % self.rows * self.n_envs, (time % self.rows + 1) * self.n_envs)
        ended = self._fields["terminated"][row] | self._fields["truncated"][row]
        return ended | ~self._fields["valid"][row] if "valid" in self._fields else ended

    def cut(self, environments: np.ndarray) -> None:
        super().cut(environments)
        if self._bounds is not None:
            self._bounds.end(self.count - 1, environments)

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
        n = batch_size if self.unrolling is None else -(-batch_size // self.unrolling.length)
        slots = self._uniform(n, rng) if self._tree is None else self._tree.sample(n, rng)
        if self.unrolling is not None:
            stretches = self.unrolling.locate(self, slots, self.n_steps, rng)
            batch, steps = self._read_chains(slots := stretches.slots, gamma, rng)
            batch.update(stretches.observations(steps))
            del batch[CARRIED], batch[EPISODE_STEP]
        elif self.n_steps == 1 and not self.hindsight:
            batch = self.read(slots)
            batch["discount"] = ~batch["terminated"] * np.float32(gamma)
        else:
            batch, _ = self._read_chains(slots, gamma, rng)
        batch.pop("valid", None)
        if self._tree is not None:
            # Scaled by the batch's largest weight, not the memory's, which one rare slot would make huge.
            priorities = self._tree.priorities[slots]
            if self.unrolling is not None:
                priorities = priorities.reshape(n, -1).mean(1).repeat(self.unrolling.length)
            batch["weight"] = ((priorities.min() / priorities) ** scheduled(self.beta, progress)).astype(np.float32)
            batch["slot"] = slots
        return batch

    def sample_steps(self, n: int, rng: np.random.Generator, newest: int | None = None) -> Batch:
        """Single steps as they were stored, drawn uniformly from all or from about the `newest`."""
        steps = self.read(self._uniform(n, rng, newest and max(newest, 2 * self.n_envs)))
        steps.pop("valid", None)
        return steps

    def _uniform(self, n: int, rng: np.random.Generator, newest: int | None = None) -> np.ndarray:
        span = min(newest, self.filled) if newest else self.filled
        slots = (rng.random(n) * span).astype(np.int64)  # a third of the cost of rng.integers
        if newest:
            slots = (self.count * self.n_envs - 1 - slots) % (self.rows * self.n_envs)
        valid = self._fields.get("valid")
        if valid is not None and len(rejected := (~valid[slots]).nonzero()[0]):
            if len(rejected) == n and not len(self):
                raise SettingError("The memory holds no transition. Make buffer_size at least twice n_envs.")
            slots[rejected] = self._uniform(len(rejected), rng, newest)
        return slots

    def _read_chains(self, slots: np.ndarray, gamma: float, rng: np.random.Generator) -> tuple[Batch, np.ndarray]:
        """The transitions, and the number of steps that each one spans."""
        ahead, each = np.arange(self.n_steps), np.arange(len(slots))
        chain = (slots[:, None] + ahead * self.n_envs) % (self.rows * self.n_envs)
        newest = chain // self.n_envs == (self.count - 1) % self.rows
        reward, terminated = self._fields["reward"][chain], self._fields["terminated"][chain]
        stops = terminated | self._fields["truncated"][chain] | newest
        stops[:, -1] = True
        replaced = relayed = np.zeros(len(slots), bool)
        if self.hindsight:
            replaced = rng.random(len(slots)) < self._relabelled_share
            relayed = rng.random(len(slots)) < _RELAYED_SHARE if self.relay else relayed
        (rows,) = (replaced | relayed).nonzero()
        if len(rows):
            within = np.minimum(ahead, stops[rows].argmax(1)[:, None])  # what lies beyond is another episode's
            relabelled = np.take_along_axis(chain[rows], within, 1)
            outcomes, known = self._relabel(relabelled, replaced[rows], relayed[rows], rng), self._has_info(relabelled)
            rows = rows[known]
            goal, reward[rows], terminated[rows] = (each[known] for each in outcomes)
        last = (stops | terminated).argmax(1)
        batch = self.read(slots, chain[each, last])
        for name in ("observation", "next_observation") if len(rows) else ():
            desired = batch[name][DESIRED]  # a copy, so the memory keeps the real goal
            desired[rows] = np.expand_dims(goal, tuple(range(1, 1 + desired.ndim - goal.ndim)))
        for name in ("observation", "next_observation") if self.relay else ():
            batch[name][RELAYED] = relayed & np.isin(each, rows)
        batch["reward"] = (reward * (ahead <= last[:, None]) @ gamma**ahead).astype(np.float32)
        if self.gives_steps:
            factor = ((ahead <= last[:, None]) * gamma**ahead).astype(np.float32)
            spanned = np.take_along_axis(chain, np.minimum(ahead, last[:, None]), 1)
            batch[SPANNED] = {**self.read(spanned.ravel()), "factor": factor.ravel()}
        batch["terminated"] = terminated[each, last]
        batch["discount"] = (gamma ** (last + 1) * ~batch["terminated"]).astype(np.float32)
        return batch, last + 1

    def _has_info(self, chain: np.ndarray) -> np.ndarray | slice:
        """The chains that can be relabelled: all, unless the goal rules read an info that some steps lack."""
        if self._goals is None or not self._goals.read_info:
            return slice(None)
        known = (self._infos[chain] != "").all(1)
        if not known.all() and not self._told_of_missing_info:
            self._told_of_missing_info = True
            warn("The goal rules read the info. Steps that came without one, as demonstrations do, keep their goal.")
        return known

    def _relabel(
        self, chain: np.ndarray, replaced: np.ndarray, relayed: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A new goal for each chain of slots [batch, steps], and each step's reward and termination under it.

        In a `relayed` chain the gripper is what achieves the goal, which unless it is `replaced` is the object.
        """
        goals, slots = self._goals, chain.ravel()
        if goals is None or self._bounds is None:
            raise SettingError("Call use_goals_of(env) on a memory with hindsight before sampling from it.")

        def read(key: str, where: np.ndarray, after: bool) -> np.ndarray:
            return goals.newest(np.asarray(self._observations[key].read(where, self.count, after)))

        def outcome(where: np.ndarray, of_gripper: np.ndarray) -> np.ndarray:
            achieved = read(ACHIEVED, where, True)
            if self.relay:
                achieved[of_gripper] = read(OBSERVED, where[of_gripper], True)[:, self.relay]
            return achieved

        goal = outcome(self._bounds.goal_slots(chain[:, 0], self.count, self._strategy, rng), relayed)
        if self.relay:
            goal[~replaced] = read(ACHIEVED, chain[~replaced, 0], False)
        achieved = outcome(slots, relayed.repeat(self.n_steps))
        real, desired = read(DESIRED, slots, False), goal.repeat(self.n_steps, 0)
        step = self._fields["truncated"][slots], self._infos[slots]
        of_object = read(ACHIEVED, slots, True) if self.relay else None
        terminated = goals.terminated(achieved, real, desired, self._fields["terminated"][slots], *step, of_object)
        return goal, goals.reward(achieved, desired, *step).reshape(chain.shape), terminated.reshape(chain.shape)

    def towards_object(self, observation: Observation, rng: np.random.Generator) -> Observation:
        """What relay hindsight explores with. Far from the object, half of the rows get it as the gripper's goal."""
        entries = named_leaves(observation)
        far = np.linalg.norm(entries[OBSERVED][:, self.relay] - entries[ACHIEVED], axis=1) > self.relay_distance
        relayed = far & (rng.random(len(far)) < _RELAYED_SHARE)
        return entries | {DESIRED: np.where(relayed[:, None], entries[ACHIEVED], entries[DESIRED]), RELAYED: relayed}

    def update_priorities(self, slots: np.ndarray, td_errors: np.ndarray) -> None:
        """Set the priorities of sampled transitions from their new errors. Uniform replay ignores them."""
        if self._tree is not None:
            td_errors = td_errors if self.unrolling is None else self.unrolling.priorities(td_errors)
            priorities = (np.abs(td_errors, dtype=np.float64) + _LEAST_ERROR) ** self.alpha
            self._tree.assign(slots, priorities)
            self._highest = max(self._highest, float(priorities.max()))

    def state_dict(self) -> State:
        state = super().state_dict()
        if self._bounds is not None:
            state["infos"] = infos.save(self._infos[: self.filled])
        if self._tree is not None:
            state.update(priorities=self._tree.priorities[: self.filled], highest=self._highest)
        return state

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        if self._bounds is not None:
            oldest = max(self.count - self.rows, 0)
            self._bounds = EpisodeBounds(self.rows, self.n_envs, oldest)
            for time in range(oldest, self.count):
                self._bounds.add(time, self._ended(time))
            if "infos" in state:
                self._infos[: self.filled] = infos.load(state["infos"])
        if self._tree is not None and "priorities" in state:
            self._tree.assign(np.arange(self.filled), np.array(state["priorities"]))
            self._highest = state["highest"]
        elif self._tree is not None:
            self._give_highest_priority(self._tree, np.arange(self.filled))


def _compare_rewards(step: Batch, goals: Goals, texts: np.ndarray) -> None:
    achieved, desired = goals.newest(step["next_observation"][ACHIEVED]), goals.newest(step["observation"][DESIRED])
    computed = goals.reward(achieved, desired, step["truncated"], texts)
    if (texts[0] or not goals.read_info) and not np.allclose(computed, step["reward"], atol=1e-4):
        warn(
            f"A step's reward is {step['reward'][0]:g}, where compute_reward gives {computed[0]:g}. Hindsight uses the "
            "latter, so a wrapper that changes rewards needs a compute_reward of its own."
        )
