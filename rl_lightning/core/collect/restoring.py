"""Restores an environment without pickle, by playing its running episode again."""

import copy
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from rl_lightning.core.collect import streams
from rl_lightning.core.collect.commands import Command
from rl_lightning.core.collect.reading import INDEX, copied
from rl_lightning.networks.actions import actions_of
from rl_lightning.networks.nesting import flatten, map_nested
from rl_lightning.state import State


class EpisodeRestorer(gym.Wrapper):
    """Remembers how the running episode began, and its actions, edits and commands since.

    After `resume_from` is set to a `snapshot()`, the next `reset` plays that episode again and returns its last
    observation. If the outcome differs, it starts a new episode. `resumed` says which it was. Either way, all of
    `resume_commands` have been carried out.
    """

    def __init__(self, env: gym.Env, edits: tuple[str, ...] = (), own_process: bool = False) -> None:
        """
        Args:
            env: Inside its `Boundary`.
            edits: The methods that `call` takes. A snapshot comes from a file, and so cannot add to them.
            own_process: The global random streams are this environment's alone, to be seeded and restored with it.
        """
        super().__init__(env)
        self.resume_from: State | None = None
        self.resume_commands: list[Command] = []
        self.resumed = False
        self.arguments: list[int | float] | None = None  # of the next `call_with_arguments`
        self._edits, self._own_process = edits, own_process
        self._calls: list[tuple[int, str, list[int | float]]] = []  # after how many actions, what, and with what
        self._commands: dict[int, int] = {}  # for each one's number, after how many actions
        self._start: State = {}
        self._actions: list[Any] = []
        self._observation: Any = None
        self._return = 0.0

    def reset(self, *, seed: int | None = None, options: State | None = None) -> tuple[Any, State]:
        if self._own_process and seed is not None:
            streams.seed_streams(seed)
        if self.resume_from is not None:
            snapshot, self.resume_from = self.resume_from, None
            self.env.reset(seed=seed)
            info, seed = self._replay(snapshot), None
            self.resumed = info is not None
            while self.resume_commands:
                self.carry_out(self.resume_commands.pop(0))
            if info is not None:
                return self._observation, info
        self._start = {"seed": seed, "random": self._random_state()}
        if self._own_process:
            state = streams.random_state()
            self._start["streams"] = state | {"torch": state["torch"].numpy()}  # a pipe would share a tensor's memory
        self._observation, info = self.env.reset(seed=seed, options=options)
        self._start["continues"] = bool(info.get("continues"))  # then the game began before this episode did
        self._actions, self._calls, self._commands, self._return = [], [], {}, 0.0
        return self._observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, State]:
        self._actions.append(action if type(action) is INDEX else copied(action))
        result = self.env.step(action)
        self._observation = result[0]
        self._return += result[1]  # type: ignore[operator]
        return result

    def call(self, name: str, *args: int | float) -> None:
        """Edit the running episode with a method of the environment, which returns the new observation."""
        self._calls.append((len(self._actions), name, list(args)))
        self._observation = self.env.get_wrapper_attr(name)(*args)

    def call_with_arguments(self, name: str) -> Any:
        """The observation after `call`, unless `arguments` is `None`. A vector's own `call` cannot vary them."""
        if self.arguments is not None:
            self.call(name, *self.arguments)
        return self._observation

    def carry_out(self, command: Command) -> Any:
        result = self.get_wrapper_attr("apply_beneath")(command)
        if command.kind != "get":
            self._commands[command.number] = len(self._actions)
        return result

    def snapshot(self) -> State:
        """What `resume_from` needs, in plain values and arrays."""
        actions = map_nested(lambda *column: np.array(column), *self._actions) if self._actions else np.zeros(0)
        events = {"actions": actions, "calls": list(self._calls), "deleted": [], "commands": dict(self._commands)}
        return {**self._start, **events, "outcome": self._outcome()}

    def _random_state(self) -> State | None:
        generator: Any = self.unwrapped.np_random
        if isinstance(generator, np.random.RandomState):  # as dm_control has it
            return generator.get_state(legacy=False)
        return dict(generator.bit_generator.state) if isinstance(generator, np.random.Generator) else None

    def _set_random_state(self, state: State) -> None:
        generator: Any = self.unwrapped.np_random
        if isinstance(generator, np.random.RandomState):
            generator.set_state(state)
        else:
            generator.bit_generator.state = copy.deepcopy(state)

    def _outcome(self) -> State:
        flat = np.asarray(gym.spaces.flatten(self.observation_space, self._observation))
        return {"observation": flat, "return": self._return, "random": self._random_state()}

    def _catch_up(self, times: dict[int, int], time: int) -> bool:
        """Carry out the commands that came before this many actions. Those of earlier episodes have no time."""
        waiting, count = self.resume_commands, len(self.resume_commands)
        while waiting and times.get(waiting[0].number, -1) <= time:
            self.carry_out(waiting.pop(0))
        return len(waiting) < count

    def _allows(self, action: Any, mask: Any) -> bool:
        if mask is None:
            return True
        actions = actions_of(self.action_space)
        return bool(actions.is_legal(actions.from_env([action], "A saved action"), actions.convert_mask(mask, 1))[0])

    def _replay(self, snapshot: State) -> State | None:
        # Format 1 always has "deleted". Its first files list their edits there, and have no "calls".
        calls = snapshot.get("calls") or [(time, "delete", [cell]) for time, cell in snapshot["deleted"]]
        if snapshot.get("continues") or any(name not in self._edits for _, name, _ in calls):
            return None
        times = snapshot.get("commands", {})
        self._catch_up(times, -1)
        if snapshot["random"] is not None and self._random_state() is not None:
            self._set_random_state(snapshot["random"])
        if self._own_process and "streams" in snapshot:
            streams.set_random_state(snapshot["streams"])
        _, info = self.reset(seed=snapshot["seed"])
        actions = copied(snapshot["actions"])
        steps = len(next(iter(flatten(actions).values())))
        for time in range(steps + 1):
            if self._catch_up(times, time) and (mask := self.get_wrapper_attr("renewed_mask")()) is not None:
                info = {**info, "action_mask": mask}
            for _, name, args in (call for call in calls if call[0] == time):
                self.call(name, *args)
            if time == steps:
                break
            action = map_nested(lambda column, time=time: column[time], actions)
            if not self._allows(action, info.get("action_mask")):
                return None  # the episode went another way, and a strict environment would raise
            _, _, terminated, truncated, info = self.step(action)
            if terminated or truncated:
                return None
        found, wanted = self._outcome(), snapshot["outcome"]
        same = np.array_equal(found["observation"], wanted["observation"]) and found["return"] == wanted["return"]
        return info if same and repr(wanted["random"]) in (repr(found["random"]), "None") else None


Recorder = EpisodeRestorer
