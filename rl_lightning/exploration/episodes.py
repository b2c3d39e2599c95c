"""Plays one cycle's episodes on this rank: through the core's collector, or by an environment's compiled rules."""

import functools
from contextlib import closing
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from numba import types
from numba.core.errors import NumbaError
from numba.core.types.function_type import CompileResultWAP

from rl_lightning.core.collect import Collector, EnvSource, Episode
from rl_lightning.core.collect.evaluation import STEPS_WITHOUT_LIMIT
from rl_lightning.envs.compiled import CompiledEnv, Rules
from rl_lightning.errors import SettingError
from rl_lightning.exploration.acting import NO_ACTION, Behaviour, Cycle, advance, play
from rl_lightning.exploration.policy import TablePolicy
from rl_lightning.exploration.steps import Steps
from rl_lightning.kernels import Direct, new_stream

_HARMLESS_WRAPPERS = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
_RULES = types.Tuple((types.float64, types.boolean, types.boolean))(types.int64[::1], types.int64[::1])
_advance, _play = Direct(advance), Direct(play)


@functools.cache
def _as_pointer(rules: Any) -> CompileResultWAP:
    """The rules as a plain function pointer, so that one cached kernel serves every environment."""
    try:
        rules.compile(_RULES.args)
        compiled = rules.overloads[_RULES.args]
    except (AttributeError, KeyError, NumbaError, RuntimeError) as error:
        raise SettingError(f"The rules of a CompiledEnv must be a numba.njit function: {error!s:.300}") from None
    returned = compiled.signature.return_type
    if [*map(types.unliteral, getattr(returned, "types", ()))] != [*_RULES.return_type]:
        raise SettingError(f"The rules must return (float, bool, bool), not {returned}.")
    pointer: Any = CompileResultWAP(compiled)
    pointer._numba_type_ = types.FunctionType(_RULES)  # spares working it out at every call
    return pointer


def _compiled_core(env: gym.Env) -> tuple[CompiledEnv | None, int | None]:
    """The environment inside, if its rules and a time limit are all that happens in a step; and that limit."""
    limits = []
    while isinstance(env, gym.Wrapper) and type(env) in _HARMLESS_WRAPPERS:
        limits += [env._max_episode_steps] if type(env) is gym.wrappers.TimeLimit else []
        env = env.env
    plain = (type(env).step, type(env).reset) == (CompiledEnv.step, CompiledEnv.reset)
    return env if plain and isinstance(env, CompiledEnv) else None, min(limits, default=None)


class Player:
    """Every cycle starts from fresh episodes, and continues until each environment has finished one.

    What is then still running, as happens with several environments and at the budget's end, is cut off. It is
    learned from as a truncated episode.
    """

    def __init__(
        self,
        source: EnvSource,
        policy: TablePolicy,
        n_envs: int,
        time_limit: int | None,
        compile: bool | Literal["auto"],
    ) -> None:
        self.policy, self.n_envs = policy, n_envs
        self.layout = np.stack([policy.lowest, policy.ranges, policy.weights])
        self.longest = (time_limit or STEPS_WITHOUT_LIMIT) + 1  # in next-step mode, one step only resets
        self.rules: Rules | None = None
        self._steps: Steps | None = None
        if source.ready or source.vectorization_mode == "vector_entry_point":
            self.metadata = dict(source.env.metadata) if source.ready else {}
        else:
            with closing(source.make()) as env:
                self.metadata, (core, limit) = dict(env.metadata), _compiled_core(env)
            if core is not None and n_envs == 1 and compile is not False:
                self.rules, self._start, self._limits = core.rules, core.start, (limit or 0, bool(core.has_chance))
                _as_pointer(self.rules)
        if compile is True and self.rules is None:
            needs = "n_envs=1 and a CompiledEnv without wrappers or a step of its own"
            raise SettingError(f'compile=True needs {needs}. Use compile="auto".')

    def most_steps(self, fewest: int) -> int:
        """The longest that a cycle can be, in steps of the vector environment."""
        return fewest - 1 + self.longest

    def play(
        self, collector: Collector, team: Behaviour, fewest: int, most: int, seed: int, changed: bool = False
    ) -> tuple[Steps, int]:
        """From `fewest` to `most` steps of the vector environment. Returns views of them, and their number.

        The compiled rules cannot stand in for environments that a user has `changed`, or whose steps are watched.
        """
        if self._steps is None or len(self._steps.time) < (most + 1) * self.n_envs:
            mask_width = 0 if collector.action_mask is None else self.policy.width
            sizes = len(self.policy.ranges), len(self.policy.action_counts), mask_width
            self._steps = Steps.zeros((most + 1) * self.n_envs, *sizes)
        actions = np.full((self.n_envs, len(self.policy.action_counts)), NO_ACTION)
        cycle = Cycle(team, self._steps, self.layout, actions, new_stream(seed))
        if self.rules is None or changed or collector.watchers:
            return self._collect(cycle, collector, fewest, most, seed)
        states, ended = np.empty((1, len(self._start)), np.int64), np.empty((fewest, 3))
        taken, n = _play(cycle, _as_pointer(self.rules), self._start, (fewest, most, *self._limits), states, ended)
        collector.finished += [Episode(0, total, int(length), bool(won)) for total, length, won in ended[:n].tolist()]
        return self._steps.take(slice(taken)), taken

    def _collect(self, cycle: Cycle, collector: Collector, fewest: int, most: int, seed: int) -> tuple[Steps, int]:
        n, steps, states_of = self.n_envs, cycle.steps, self.policy.states
        starts = np.arange(n) * (most + 1)
        cursors, steps.time[starts] = starts.copy(), 0
        shaped = cycle.actions.reshape(n, *self.policy.actions.sizes.shape)
        everywhere, nowhere, masked = np.ones(n, bool), np.zeros(n, bool), collector.action_mask is not None
        masks = next_masks = np.zeros((n, 0), bool)
        states, finished = states_of(collector.observation), collector.finished
        outcome = (nowhere, np.zeros(n, np.float32), nowhere, nowhere, states, masks)
        waiting, reported, taken = set(range(n)), len(finished), 0
        while True:
            if masked:
                masks = np.reshape(collector.action_mask, (n, -1))  # type: ignore[arg-type]
            _advance(cycle, cursors, outcome, states, masks)
            if len(finished) > reported:
                for episode in finished[reported:]:
                    steps.success[cursors[episode.env] - 1] = bool(episode.success)
                    if taken >= fewest:
                        waiting.discard(episode.env)
                reported = len(finished)
            if not waiting or taken == most:
                break
            step, taken = collector.step(shaped.copy()), taken + 1
            states = next_states = states_of(collector.observation)
            if step["next_observation"] is not collector.observation:
                next_states = states_of(step["next_observation"])
            if masked:
                next_masks = step["next_action_mask"].reshape(n, -1)
            valid = step.get("valid", everywhere)
            outcome = (valid, step["reward"], step["terminated"], step["truncated"], next_states, next_masks)
        if collector.lengths.any():
            collector.reset(seed % 2**30)
        return Steps.join([steps.take(slice(*span)) for span in zip(starts, cursors, strict=True)]), taken
