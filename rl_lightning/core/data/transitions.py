"""Demonstrations as the steps that a policy's collector would have given."""

import copy
from collections.abc import Iterator

import numpy as np

from rl_lightning.batch import Batch, Mask, Observation, batch_size, map_leaves
from rl_lightning.errors import SettingError
from rl_lightning.memory import Demonstrations
from rl_lightning.networks import Policy

_ROWS_AT_ONCE = 2**16


class Transitions:
    """The steps of some `episodes` of demonstrations, numbered one after another, in the library's own form.

    With `outcomes`, a last step whose next observation is unknown is left out.
    """

    def __init__(self, demonstrations: Demonstrations, policy: Policy, outcomes: bool = True) -> None:
        self.demonstrations, self._history = demonstrations, policy.history
        self.observation = policy.observations.checked(demonstrations.observation, "The demonstrations' observation")
        taken, steps = Batch(action=demonstrations.action), int(demonstrations.length.sum())
        pieces = (taken.take(slice(i, i + _ROWS_AT_ONCE)).action for i in range(0, steps, _ROWS_AT_ONCE))
        self._action = np.concatenate([policy.actions.from_env(each, "The demonstrations' action") for each in pieces])
        self._mask, mask, everything = None, demonstrations.action_mask, np.arange(len(demonstrations))
        if mask is not None and (choices := policy.actions.choices) is not None:
            if mask[0].size != choices.options:
                raise SettingError(
                    f"The demonstrations' action_mask has shape {mask.shape[1:]}, "
                    f"and the environment's has {(choices.options,)}."
                )
            self._mask = policy.actions.convert_mask(mask, len(mask))
            before = self._mask[np.arange(steps) + everything.repeat(demonstrations.length)]
            if not (legal := policy.actions.is_legal(self._action, before)).all():
                raise SettingError(f"The demonstrations' action in row {legal.argmin()} is masked out.")
            self._mask[~self._mask.any(-1).reshape(len(mask), -1).all(-1)] = choices.exists  # after an end
        self._keep(everything, outcomes)

    def _keep(self, episodes: np.ndarray, outcomes: bool) -> None:
        whole, observed = self.demonstrations.length, self.demonstrations.last_observed
        length = whole if observed is None or not outcomes else whole - ~observed
        self.episodes = episodes[length[episodes] > 0]
        self.length, self._first_row = length[self.episodes], (whole.cumsum() - whole)[self.episodes]
        self.first_step, self._steps = self.length.cumsum() - self.length, int(self.length.sum())
        if not self._steps:
            raise SettingError(
                "No step of these episodes has a next observation. Give next_obs_*, or mark the steps as terminated."
            )

    def of_episodes(self, episodes: np.ndarray, outcomes: bool) -> "Transitions":
        """Those of other episodes, by their numbers among the demonstrations. The arrays are shared."""
        (other := copy.copy(self))._keep(episodes, outcomes)
        return other

    def __len__(self) -> int:
        return self._steps

    def locate(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each step's place in `episodes`, and its time there."""
        episode = np.searchsorted(self.first_step, steps, "right") - 1
        return episode, steps - self.first_step[episode]

    def rows(self, steps: np.ndarray) -> np.ndarray:
        """Where steps stand in the demonstrations' actions and rewards."""
        episode, time = self.locate(steps)
        return self._first_row[episode] + time

    def in_columns(self, n: int, from_starts: bool) -> np.ndarray:
        """All steps by number, as `n` stretches of one length, [time, n]. The last wraps round to fill up.

        With `from_starts`, each begins where an episode does, so that they overlap.
        """
        first = np.arange(n) * (length := -(-len(self) // n))
        if from_starts:
            first = self.first_step[self.locate(np.arange(n) * len(self) // n)[0]]
            length = np.diff([*first, len(self)]).max()
        return (np.arange(length)[:, None] + first) % len(self)

    def read(self, steps: np.ndarray, outcomes: bool = True) -> Batch:
        """Some steps by number: `observation`, `action`, any `action_mask`, and with `outcomes` all that followed."""
        episode, time = self.locate(steps)
        rows, (observation, mask) = self._first_row[episode] + time, self.seen(episode, time)
        batch = Batch(observation=observation, action=self._action[rows])
        if mask is not None:
            batch["action_mask"] = mask
        if outcomes:
            last = time == self.length[episode] - 1
            reward, ended = self.demonstrations.reward, self.demonstrations.terminated[self.episodes[episode]]
            batch["reward"] = (np.zeros(len(steps)) if reward is None else reward[rows]).astype(np.float32)
            batch.update(terminated=last & ended, truncated=last & ~ended)
            batch["next_observation"], mask = self.seen(episode, time + 1)
            if mask is not None:
                batch["next_action_mask"] = mask
        return batch

    def seen(self, episode: np.ndarray, time: np.ndarray) -> tuple[Observation, Mask]:
        """The observations and masks at these times of these places in `episodes`."""
        first = self._first_row[episode] + self.episodes[episode]  # each episode has one more than it has steps
        at = first + time
        mask = None if self._mask is None else self._mask[at]
        if self._history is not None:  # a window repeats the episode's first observation
            at = np.maximum(at[:, None] + np.arange(1 - self._history, 1), first[:, None])
        return map_leaves(lambda array: array[at], self.observation), mask

    def in_chunks(self, size: int = 1024) -> Iterator[Observation]:
        """All the demonstrations' observations, a few at a time."""
        for start in range(0, batch_size(self.observation), size):
            yield map_leaves(lambda array, start=start: array[start : start + size], self.observation)
