"""Turns steps into demonstrations as they are played, so that memory holds each observation once."""

from collections import Counter, defaultdict

import numpy as np

from rl_lightning.batch import Batch, Observation, named_leaves
from rl_lightning.core.collect import Episode
from rl_lightning.memory import Demonstrations
from rl_lightning.memory.tape import Tape
from rl_lightning.networks import Policy, nesting
from rl_lightning.networks.observations import newest


class _Field:
    """One field of episodes that are played side by side."""

    def __init__(self) -> None:
        self._episodes, self._leaves = Tape(), defaultdict[str, Tape](Tape)

    def append(self, rows: Observation, episodes: np.ndarray) -> None:
        self._episodes.append(episodes)
        for key, array in named_leaves(rows).items():
            self._leaves[key].append(array)

    def drain(self) -> Observation:
        """The rows of one episode after another."""
        places = self._episodes.drain().argsort(kind="stable").argsort()
        leaves = {key: tape.drain(places) for key, tape in self._leaves.items()}
        return leaves.get("", leaves)


class Recording:
    """Give `add` to `evaluation.play`, and what that returns to `finish`."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._fields = policy, defaultdict[str, _Field](_Field)
        self._lengths = Counter[int]()

    def add(self, steps: Batch, episodes: np.ndarray) -> None:
        self._lengths.update(episodes.tolist())
        self._add_seen(steps, "", episodes)
        self._fields["action"].append(steps.action, episodes)
        self._fields["reward"].append(steps.reward, episodes)
        if (last := steps.terminated | steps.truncated).any():
            self._add_seen(steps.take(last), "next_", episodes[last])
            self._fields["terminated"].append(steps.terminated[last], episodes[last])

    def _add_seen(self, steps: Batch, prefix: str, episodes: np.ndarray) -> None:
        self._fields["observation"].append(newest(steps[f"{prefix}observation"], self._policy.history), episodes)
        if (mask := steps.get(f"{prefix}action_mask")) is not None:
            self._fields["action_mask"].append(mask[:, self._policy.actions.maskable.exists], episodes)

    def finish(self, played: list[Episode]) -> Demonstrations:
        fields = Batch({name: field.drain() for name, field in self._fields.items()})
        action = nesting.flatten(self._policy.actions.to_env(fields.pop("action")))
        if any(episode.success is not None for episode in played):
            fields["success"] = [bool(episode.success) for episode in played]
        length = [self._lengths[i] for i in range(len(played))]
        return Demonstrations(**fields, action=action.get("", action), length=length)
