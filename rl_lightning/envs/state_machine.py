"""An environment that is declared as named states and the transitions between them."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_lightning import checks, parts, settings
from rl_lightning.envs.interface import Choice, Info, Options, ResetResult, StepResult
from rl_lightning.envs.text import TextEnv, TextMode
from rl_lightning.errors import SettingError, suggest

Data = dict[str, Any]


@dataclass(frozen=True)
class Transition:
    """One action of a state machine. Its functions get the episode's `data` dictionary.

    Attributes:
        name: Unique among the transitions.
        sources: The states in which it may be taken.
        destination: The state that it leads to.
        guard: `guard(data)` must hold for it to be legal.
        effect: `effect(data, source)` may change the data.
        reward: A number, or `reward(data)`, which is called before the effect.
    """

    name: str
    sources: Sequence[str]
    destination: str
    guard: Callable[[Data], bool] | None = None
    effect: Callable[[Data, str], None] | None = None
    reward: float | Callable[[Data], float] = 0.0


class StateMachineEnv(TextEnv):
    """Action i takes transition i. The observation is the one-hot state, followed by `features(data)`."""

    @settings.checked
    def __init__(
        self,
        states: Sequence[str],
        transitions: Sequence[Transition | dict[str, Any]],
        start: str,
        final: Sequence[str] = (),
        *,
        step_reward: settings.Number = 0.0,
        illegal_reward: settings.Number = 0.0,
        strict: bool = False,
        initial_data: Callable[[np.random.Generator], Data] | None = None,
        features: Callable[[Data], Sequence[float]] | None = None,
        success: Sequence[str] | Callable[[Data], bool] | None = None,
        on_enter: Mapping[str, Callable[[Data], None]] | None = None,
        on_exit: Mapping[str, Callable[[Data], None]] | None = None,
        render_mode: TextMode | None = None,
    ) -> None:
        """
        Args:
            states: Their names.
            transitions: Each a `Transition`, or a dictionary of its fields.
            start: The state in which an episode begins.
            final: The states that end an episode.
            step_reward: Given at every step.
            illegal_reward: Added for an illegal action, which leaves the state as it is.
            strict: Raise on an illegal action instead.
            initial_data: Makes an episode's data from the environment's random generator. Default: empty.
            features: The numbers that are observed of the data.
            success: The states that count as `info["is_success"]`, or a function of the data.
            on_enter: Functions of the data by state, called on entering it, the start state included.
            on_exit: Likewise on leaving it, before the transition's effect.
            render_mode: "ansi" or "human".
        """
        super().__init__(render_mode)
        self.states, self.start, self.final = _names("states", states), start, _names("final", final)
        self.transitions = checks.list_of(_transition)("transitions", transitions)
        self.step_reward, self.illegal_reward, self.strict = step_reward, illegal_reward, strict
        self._initial_data, self._features = _function("initial_data", initial_data), _function("features", features)
        by_function = success is None or callable(success) or parts.is_spec(success)
        self._success = _function("success", success) if by_function else _names("success", success)
        self._on_enter, self._on_exit = (
            {state: _function(name, hook) for state, hook in checks.mapping(name, hooks or {}).items()}
            for name, hooks in (("on_enter", on_enter), ("on_exit", on_exit))
        )
        self._check()
        self._begin(np.random.default_rng(0))  # only to count the features
        width, bound = len(self._observe()), 1 if features is None else np.finfo(np.float32).max
        self.observation_space = spaces.Box(0 if features is None else -bound, bound, (width,))
        self.action_space = spaces.Discrete(len(self.transitions))

    def _check(self) -> None:
        _names("The transitions' names", [transition.name for transition in self.transitions])
        named = {"start": [self.start], "final": self.final, "on_enter": self._on_enter, "on_exit": self._on_exit}
        named |= {f"The transition {t.name}": [*t.sources, t.destination] for t in self.transitions}
        for where, states in (named | {"success": self._success if isinstance(self._success, list) else []}).items():
            for state in states:
                if state not in self.states:
                    hint = suggest(str(state), self.states)
                    raise SettingError(f"{where} names the state {state!r}, which is not among {self.states}.{hint}")
        if self.start in self.final:
            raise SettingError(f"The start state {self.start!r} must not be final.")
        reached = [self.start]
        for state in reached:
            onward = [t.destination for t in self.transitions if state in t.sources and state not in self.final]
            if not onward and state not in self.final:
                raise SettingError(f"No transition leaves the state {state!r}. Add one, or make the state final.")
            reached += [destination for destination in dict.fromkeys(onward) if destination not in reached]
        if unreached := [state for state in self.states if state not in reached]:
            raise SettingError(f"No path leads from {self.start!r} to {', '.join(map(repr, unreached))}.")

    def _begin(self, rng: np.random.Generator) -> None:
        self.data: Data = copy.deepcopy(self._initial_data(rng)) if self._initial_data else {}
        self._enter(self.start)

    def _enter(self, state: str) -> None:
        self.state = state
        if state in self._on_enter:
            self._on_enter[state](self.data)

    def _is_legal(self, transition: Transition) -> bool:
        if self.state in self.final or self.state not in transition.sources:
            return False
        return transition.guard is None or bool(transition.guard(self.data))

    def action_masks(self) -> np.ndarray:
        return np.array([self._is_legal(transition) for transition in self.transitions], np.int8)

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult[np.ndarray]:
        """Start an episode. `options={"data": {...}}` is laid over its initial data."""
        super().reset(seed=seed)
        self._begin(self.np_random)
        self.data.update((options or {}).get("data", {}))
        self.show()
        return self._observe(), self._info()

    def step(self, action: Choice) -> StepResult[np.ndarray]:
        if not 0 <= action < len(self.transitions):
            raise checks.refuse("The action", action, f"a transition from 0 to {len(self.transitions) - 1}")
        transition = self.transitions[action]
        legal = self._is_legal(transition)
        if not legal and self.strict:
            raise SettingError(f"The transition {transition.name} is illegal here: {self.describe()}")
        reward = self.step_reward + (self._take(transition) if legal else self.illegal_reward)
        self.show()
        return self._observe(), reward, self.state in self.final, False, {**self._info(), "illegal_action": not legal}

    def _take(self, transition: Transition) -> float:
        reward = transition.reward(self.data) if callable(transition.reward) else transition.reward
        if self.state in self._on_exit:
            self._on_exit[self.state](self.data)
        if transition.effect is not None:
            transition.effect(self.data, self.state)
        self._enter(transition.destination)
        return float(reward)

    def _observe(self) -> np.ndarray:
        features = self._features(self.data) if self._features else ()
        return np.array([*(state == self.state for state in self.states), *features], np.float32)

    def _info(self) -> Info:
        info: Info = {"action_mask": self.action_masks()}
        if self._success is not None:
            met = self._success(self.data) if callable(self._success) else self.state in self._success
            info["is_success"] = bool(met)
        return info

    def describe(self) -> str:
        data = ", ".join(f"{k} {v:.2f}" if isinstance(v, float) else f"{k} {v}" for k, v in self.data.items())
        legal = ", ".join(transition.name for transition in self.transitions if self._is_legal(transition))
        return f"{self.state}{f' ({data})' if data else ''}; legal: {legal or 'none'}"


def _names(setting: str, names: Any) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise checks.refuse(setting, names, "a list of names (in YAML, quote words such as 'on' and 'no')")
    if twice := [name for name in listed if listed.count(name) > 1]:
        raise SettingError(f"{setting} must differ, but {twice[0]!r} is given twice.")
    return listed


def _function(setting: str, value: Any) -> Any:
    return None if value is None else parts.factory(setting, value)


def _transition(setting: str, given: Transition | Data) -> Transition:
    known = [field.name for field in fields(Transition)]
    entry = vars(given) if isinstance(given, Transition) else checks.mapping(setting, given)
    for key in [*(key for key in entry if key not in known), *(key for key in known[:3] if key not in entry)]:
        problem = f"has no field {key!r}.{suggest(str(key), known)}" if key in entry else f"needs a {key}."
        raise SettingError(f"The transition {entry.get('name', entry)} {problem}")
    reward = entry.get("reward", 0.0)
    return Transition(
        entry["name"],
        _names(f"The sources of {entry['name']}", entry["sources"]),
        entry["destination"],
        _function("guard", entry.get("guard")),
        _function("effect", entry.get("effect")),
        _function("reward", reward) if callable(reward) or parts.is_spec(reward) else checks.number("reward", reward),
    )
