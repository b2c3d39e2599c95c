"""Stored steps as sequences, for networks that carry a state.

Steps are cut into chunks of one length. A chunk is drawn in proportion to its usable steps, and those take turns to
fill its rows. So every step is equally likely, and no row is padding that a loss would have to leave out.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from rl_lightning.batch import Batch, map_leaves, named_leaves, to_tensor
from rl_lightning.memory.observations import placed
from rl_lightning.memory.ring import Memory
from rl_lightning.networks.sequences import BURN_IN, CARRIED, EPISODE_STEP, ROWS, START, STATE, frames_of

DEFAULT_LENGTH = 16
_SHARE_OF_LARGEST = 0.9  # error, in a sequence's priority (Kapturowski et al., 2019)


def _taking_turns(counts: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    """[chunks, length]: the numbers below each chunk's count, over and over, from a random one."""
    first = (rng.random(len(counts)) * counts).astype(np.int64) * (counts < length)
    return (first[:, None] + np.arange(length)) % counts[:, None]


def as_single_steps(steps: Batch) -> Batch:
    """A rollout of tensors in which each step is a sequence of its own, from the state that it was stored with."""
    state, before, after = steps[CARRIED], steps["observation"], steps["next_observation"]

    def sequences(*observations: Any) -> dict[str, torch.Tensor]:
        frames = map_leaves(lambda *each: torch.stack(each, 1), *observations)
        start = state.new_zeros((len(state), len(observations)), dtype=torch.bool)
        rows = state.new_full((len(state), 1), len(observations) - 1, dtype=torch.int64)
        return {**named_leaves(frames), STATE: state, START: start, ROWS: rows}

    others = {name: field for name, field in steps.items() if name != CARRIED}
    return Batch(others, observation=sequences(before), next_observation=sequences(before, after))


def as_chunks(rollout: Batch, usable: np.ndarray, length: int, wanted: int, rng: np.random.Generator) -> Batch:
    """Single steps as `wanted` sequences. `usable` is [time, n_envs], and a sequence may hold several episodes."""
    (times, n_envs), single = usable.shape, rollout["observation"]
    padded = np.pad(usable, ((0, -times % length), (0, 0))).reshape(-1, length, n_envs).swapaxes(1, 2)
    by_chunk = padded.reshape(-1, length)
    counts = by_chunk.sum(1)
    points = (rng.integers(counts.sum()) + np.arange(wanted) * counts.sum()) // wanted  # evenly spaced among the steps
    chosen = np.searchsorted(counts.cumsum(), points, "right")
    usable_first = np.argsort(~by_chunk[chosen], 1, kind="stable")
    rows = np.take_along_axis(usable_first, _taking_turns(counts[chosen], length, rng), 1)
    first, env = np.divmod(chosen[:, None], n_envs)
    frames = np.minimum(first * length + np.arange(length), times - 1) * n_envs + env
    index = Batch(frames=frames, rows=rows, steps=np.take_along_axis(frames, rows, 1).ravel()).to(single[STATE].device)
    observation = named_leaves(map_leaves(lambda each: each[:, 0][index.frames], frames_of(single)))
    observation[STATE], observation[ROWS] = single[STATE][index.frames[:, 0]], index.rows
    observation[START] = rollout[EPISODE_STEP][index.frames] == 0
    others = Batch({name: field for name, field in rollout.items() if name not in ("observation", EPISODE_STEP)})
    return Batch(others.take(index.steps), observation=observation)


def shuffled_chunks(rollout: Batch, batch_size: int, rng: np.random.Generator) -> list[Batch]:
    """What `as_chunks` gave, in random order, as batches of whole sequences."""
    rows = rollout["observation"][ROWS]
    (n, length), order = rows.shape, to_tensor(rng.permutation(len(rows)), rows.device)
    parts = order.split(-(-batch_size // length))
    return [rollout.map(lambda x, part=part: x.unflatten(0, (n, -1))[part].flatten(0, 1)) for part in parts]  # type: ignore[misc]


class Unrolling(NamedTuple):
    """Sequences from replay, after Kapturowski et al. (2019). Each lies within one episode, and is cut from its start.

    A sequence begins `burn_in` steps early, from the stored state. At an episode's start, and at the memory's oldest
    step, it begins from zero.
    """

    length: int
    burn_in: int

    def locate(self, memory: Memory, slots: np.ndarray, ahead: int, rng: np.random.Generator) -> "Stretches":
        """The sequences that hold the slots. Their returns reach up to `ahead` steps further."""
        row, env = np.divmod(slots[:, None], memory.n_envs)
        newest, oldest = memory.count - 1, max(memory.count - memory.rows, 0)
        time, age = newest - (newest - row) % memory.rows, memory.field(EPISODE_STEP)[slots][:, None]
        aligned = time - age % self.length
        later = time + np.arange(self.length + ahead)
        at = later % memory.rows * memory.n_envs + env
        stops = memory.field("terminated")[at] | memory.field("truncated")[at] | (later == newest)
        stops[:, -1] = True
        first, end = np.maximum(aligned, oldest), time + stops.argmax(1)[:, None]
        counts = np.minimum(end + 1, aligned + self.length) - first
        rows = _taking_turns(counts[:, 0], self.length, rng)
        return Stretches(memory, self, ahead, env, np.maximum(time - age, oldest), first, end, rows)

    def priorities(self, errors: np.ndarray) -> np.ndarray:
        """Each row's error, replaced by that of its sequence."""
        errors = np.abs(errors).reshape(-1, self.length)
        return (_SHARE_OF_LARGEST * errors.max(1) + (1 - _SHARE_OF_LARGEST) * errors.mean(1)).repeat(self.length)


class Stretches(NamedTuple):
    """Where sequences lie in a memory. The arrays are [sequences, 1] and hold times, but for `env` and `rows`."""

    memory: Memory
    unrolling: Unrolling
    ahead: int
    env: np.ndarray
    began: np.ndarray
    first: np.ndarray
    end: np.ndarray
    rows: np.ndarray

    def _slots_at(self, times: np.ndarray) -> np.ndarray:
        return (times % self.memory.rows * self.memory.n_envs + self.env).ravel()

    @property
    def slots(self) -> np.ndarray:
        """Those of the rows."""
        return self._slots_at(self.first + self.rows)

    def observations(self, steps: np.ndarray) -> Batch:
        """`observation` and `next_observation` as sequences. The latter comes that many `steps` after each row."""
        length, burn_in = self.unrolling
        times = self.first + np.arange(-burn_in, length + self.ahead)
        stored = self.memory.read(self._slots_at(times.clip(self.began, self.end)))
        index = np.arange(times.size).reshape(times.shape) + (times > self.end) * times.size

        def sequences(frames: int, rows: np.ndarray) -> dict[str, Any]:
            def pick(before: Any, after: Any) -> Any:
                if isinstance(before, np.ndarray):
                    return np.concatenate([before, after])[index[:, : burn_in + frames]]
                return torch.cat([before, after])[placed(index[:, : burn_in + frames].copy(), before.device)]

            picked = named_leaves(map_leaves(pick, stored["observation"], stored["next_observation"]))
            start, state = times == self.began, stored[CARRIED][:: times.shape[1]].copy()
            earlier = {BURN_IN: start[:, :burn_in].copy()} if burn_in else {}
            return {**picked, STATE: state, **earlier, START: start[:, burn_in : burn_in + frames].copy(), ROWS: rows}

        following = sequences(length + self.ahead, self.rows + steps.reshape(self.rows.shape))
        return Batch(observation=sequences(length, self.rows), next_observation=following)
