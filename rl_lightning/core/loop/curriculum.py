"""The changes that a user makes to the training environments, kept so that a resume makes them again."""

from collections.abc import Collection
from typing import Any

import gymnasium as gym

from rl_lightning.core.collect import Collector, EnvSource
from rl_lightning.core.collect.commands import Command
from rl_lightning.core.collect.device_vector import DeviceVectorEnv
from rl_lightning.core.collect.foreign import ForeignCopies
from rl_lightning.core.collect.reading import copied
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.errors import SettingError
from rl_lightning.state import State, is_plain

_THE_COLLECTORS = ("reset", "step", "close")


def _check(command: Command) -> None:
    kind, name, *arguments, _ = command
    if not isinstance(name, str) or not name.isidentifier() or name.startswith("__"):
        raise SettingError(f"{name!r} is not the name of an environment's method or attribute.")
    if kind != "get" and name in _THE_COLLECTORS:
        raise SettingError(f"Only the agent may {name} its training environments.")
    if not is_plain(arguments):
        raise SettingError(
            f"A checkpoint cannot hold the values for {name}, so a resume could not repeat them. Give numbers, text "
            f"and arrays, also in lists and dictionaries, not {arguments!r:.200}."
        )


class Curriculum:
    """Passes commands to the training environments, or holds them until those are open."""

    def __init__(self) -> None:
        self.done: list[Command] = []
        self._waiting: list[Command] = []
        self._followers: list[gym.Env | gym.vector.VectorEnv] = []
        self._reached = 0  # the last command that a ready vector environment has had, since that outlasts a fit

    def __getstate__(self) -> State:
        return vars(self) | {"_followers": []}

    def give(self, command: Command, collector: Collector | None, source: EnvSource) -> list[Any]:
        """Each training environment's result. While they are closed, that of one new environment."""
        _check(command)
        earlier = self.done + self._waiting if collector is None else self.done
        command = Command(*copied(tuple(command)))._replace(number=earlier[-1].number + 1 if earlier else 1)
        if collector is not None:
            results = collector.carry_out(command)
        elif source.ready:
            copies = source.env if isinstance(source.env, DeviceVectorEnv) else ForeignCopies(source.env, "training")
            results = [copies.carry_out(each) for each in [*self.missed(earlier, source), command]][-1]
        else:
            with isolated_randomness(), source.sample(reset=True) as env:
                results = [[each.apply(env) for each in [*earlier, command]][-1]]
        if command.kind != "get":
            (self._waiting if collector is None else self.done).append(command)
            self._reached = command.number
            for env in self._followers:
                command.apply(env)
        return results

    def missed(self, commands: list[Command], source: EnvSource) -> list[Command]:
        """Those that the source's environments have yet to get, and are about to."""
        reached, self._reached = self._reached, max([self._reached, *(each.number for each in commands)])
        return [each for each in commands if each.number > reached] if source.ready else commands

    def take_waiting(self) -> list[Command]:
        """The commands that were given while the environments were closed. From now on they count as done."""
        first = self.done[-1].number + 1 if self.done else 1
        waiting, self._waiting = [each._replace(number=first + i) for i, each in enumerate(self._waiting)], []
        self.done += waiting
        return waiting

    def follow(self, env: gym.Env | gym.vector.VectorEnv) -> None:
        """Keep one more environment like those of training, until they close."""
        for command in self.done:
            command.apply(env)
        self._followers.append(env)

    def close(self) -> None:
        self._followers = []

    def save(self, running: Collection[int]) -> list[tuple[Any, ...]]:
        """The commands, less each setting that a later one replaced. Those of `running` episodes replace none."""
        kept, replaced = [], set[str]()
        for command in reversed(self.done):
            if command.kind == "call":  # which may read any attribute
                replaced.clear()
            if command.name not in replaced:
                kept.append(command)
            if command.kind == "set" and command.number not in running:
                replaced.add(command.name)
        self.done = kept[::-1]
        return [tuple(command) for command in self.done]

    def load(self, saved: list[tuple[Any, ...]], keep_waiting: bool) -> None:
        self.done, self._waiting = [Command(*each) for each in saved], self._waiting if keep_waiting else []
        for command in self.done:
            _check(command)
