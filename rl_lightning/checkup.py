"""`check_env`: plays a few random episodes as training would, and reports what it found."""

import copy
import functools
import itertools
import textwrap
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_lightning import checks, exploration, imitation, parts
from rl_lightning.agents import a2c, crossq, ddpg, dqn, mappo, ppo, pqn, qmix, qrdqn, reinforce, sac, td3, tqc
from rl_lightning.batch import Batch, Mask, Observation, Rng, batch_size, named_leaves
from rl_lightning.core.collect import Collector, EnvFacts, EnvSource, Episode, evaluation
from rl_lightning.core.collect.environments import Wrapper
from rl_lightning.core.collect.simulators import steps_a_batch
from rl_lightning.core.collect.streams import isolated_randomness, random_state, set_random_state
from rl_lightning.core.collect.teams import Team, TeamRules
from rl_lightning.core.collect.tensor_vector import TensorVectorEnv
from rl_lightning.envs.teams import AgentsEnv
from rl_lightning.envs.wrappers import name_of
from rl_lightning.errors import Error, SettingError
from rl_lightning.exploration.policy import TablePolicy
from rl_lightning.memory import ReplayMemory
from rl_lightning.memory.hindsight import ACHIEVED, DESIRED
from rl_lightning.networks import Policy, nesting
from rl_lightning.networks.preprocessing import is_image
from rl_lightning.networks.roster import Roster
from rl_lightning.settings import EnvChoice, Settings

_AGENTS: list[type] = [ppo.PPO, a2c.A2C, reinforce.REINFORCE, dqn.DQN, qrdqn.QRDQN, pqn.PQN]
_AGENTS += [sac.SAC, tqc.TQC, crossq.CrossQ, td3.TD3, ddpg.DDPG]
_AGENTS += [imitation.BC, imitation.DAgger, exploration.QLearning, exploration.CMAE]
_TEAMS: list[type] = [mappo.MAPPO, qmix.QMIX]
_FEWEST_STEPS, _MOST_STEPS = 500, 20_000
_STEPS_TO_RESTORE, _STEPS_TO_COMPARE, _EVAL_EPISODES = 5, 100, 10
_MOST_TABLE_BITS = 40  # a table takes more states, and would then meet none twice
_BATCH = 7  # copies of a tensor environment, a number that no other dimension is likely to have
_LARGE = 100  # the size of an observation or a reward from which networks learn badly


@dataclass
class EnvReport:
    """What `check_env` found. `problems` would stop a run; `notes` would make it learn less, or mislead."""

    name: str
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    exact_resume: bool | None = None  # `None` if it could not be tried
    steps_per_second: float | None = None
    agents: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        lines = [f"{self.name}: {'ready to train' if self.ok else 'would not train'}", *self.facts]
        if self.steps_per_second is not None:
            lines.append(f"Speed: {self.steps_per_second:,.0f} steps per second, with random actions")
        if self.exact_resume is not None:
            lines.append(f"Resume: {'exact' if self.exact_resume else 'not exact; running episodes would start anew'}")
        lines += [f"Agents that fit: {', '.join(self.agents)}"] if self.agents else []
        return "\n".join([*lines, *(f"Note: {each}" for each in self.notes), *(f"Problem: {p}" for p in self.problems)])


class _Random(Policy):
    def choose(self, observation: Observation, action_mask: Mask, rng: Rng) -> np.ndarray:
        assert rng is not None
        return self.actions.random(batch_size(observation), rng, action_mask)


class _SpacesOnly(gym.Env):
    """Lets an agent say whether it fits, without opening a simulator."""

    def __init__(self, facts: EnvFacts) -> None:
        self.observation_space, self.action_space = facts.observation_space, facts.action_space


def _fits(cls: type, facts: EnvFacts) -> bool:
    needs: Settings = {"expert": print} if cls is imitation.DAgger else {}  # which is not called
    with suppress(SettingError), warnings.catch_warnings(action="ignore"):
        policy = cls(lambda: _SpacesOnly(facts), **needs).policy
        return not isinstance(policy, TablePolicy) or np.log2(policy.ranges).sum() <= _MOST_TABLE_BITS
    return False


class _Checkup:
    def __init__(self, source: EnvSource, report: EnvReport, episodes: int, seconds: float) -> None:
        self.source, self.report, self._episodes, self._seconds = source, report, episodes, seconds
        self.rng = np.random.default_rng(0)

    def run(self) -> None:
        with self._finding_problems():
            self._find_agents()
            seen, taken = self.facts.observation_space, self.facts.action_space
            self.policy = _Random(seen, taken)
            if self.source.team is not None:
                roster = Roster(seen, taken)
                seen = roster.observation_space
                self.report.facts.append(f"Team: {', '.join(roster.names)}")
            self.report.facts += [f"Observations: {_short(seen)}", f"Actions: {_short(taken)}"]
            with self._training() as collector:
                self._play(collector)
                with self._finding_problems():
                    self._check_evaluation()
            if isinstance(collector.env, TensorVectorEnv):
                self._check_batches()
            self.report.exact_resume = not collector.carried_on and self._resumes()
            self._check_effects()
            if collector.carried_on:
                self.report.notes.append("A wrapper keeps a game going over resets, which a resume cannot repeat.")

    def _find_agents(self) -> None:
        """Set `facts` and the report's agents. An environment whose agents see different things is played as a team."""
        try:
            self.facts = self.source.check()
        except SettingError:
            if not self._become_team():
                raise
        else:
            central, actions = self.facts, self.facts.action_space
            self.report.agents = [cls.__name__ for cls in _AGENTS if _fits(cls, central)]
            if nesting.children(actions) or isinstance(actions, spaces.MultiDiscrete):
                self._become_team()

    def _become_team(self) -> bool:
        if not self.source.recorded:
            return False
        source = replace(self.source, team=TeamRules())
        try:
            with source.sample() as env:
                assert isinstance(env, Team)
                facts, given, parallel = EnvFacts.of(env), EnvFacts.of(env.env), isinstance(env.unwrapped, AgentsEnv)
            roster = Roster(facts.observation_space, facts.action_space)
        except SettingError:
            return False
        fitting = [cls.__name__ for cls in _TEAMS if _fits(cls, given)]
        if not parallel and not (roster.own_views and len(roster) > 1):
            self.report.agents += fitting if isinstance(facts.action_space, spaces.MultiDiscrete) else []
            return False
        self.report.agents = fitting + (self.report.agents if self._steps_as_one() else [])
        self.source, self.facts = source, facts
        return True

    def _steps_as_one(self) -> bool:
        """Whether one policy could act for the whole team. A list of rewards rules that out."""
        with suppress(Exception), self.source.owning(self.source.make_vector(1)) as env:
            facts = EnvFacts.of_vector(env)
            collector = Collector(env, policy := _Random(facts.observation_space, facts.action_space))
            collector.reset(0)
            collector.step(policy.choose(collector.observation, collector.action_mask, self.rng))
            return True
        return False

    @contextmanager
    def _finding_problems(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.report.problems.append(str(error))
        except Exception as error:
            *_, place = traceback.extract_tb(error.__traceback__)
            self.report.problems.append(f"The environment raised {error!r}, in {place.filename}, line {place.lineno}.")

    @contextmanager
    def _training(self) -> Iterator[Collector]:
        with self.source.owning(self.source.make_vector(1, restorable=True)) as env:
            yield Collector(env, self.policy)

    def _step(self, collector: Collector) -> Batch:
        return collector.step(self.policy.choose(collector.observation, collector.action_mask, self.rng))

    def _play(self, collector: Collector) -> None:
        leaves, ranges, spent = self.policy.observations.leaves, dict[str | None, np.ndarray](), 0.0
        memory = ReplayMemory(hindsight=True) if {ACHIEVED, DESIRED} <= leaves.keys() else None
        if memory is not None:
            memory.reserve(_FEWEST_STEPS * collector.n_envs, collector.n_envs)
            collector.keep_info()
        collector.reset(0)
        deadline = time.monotonic() + self._seconds
        for steps in itertools.count(1):
            started = time.perf_counter()
            step = self._step(collector)
            spent += time.perf_counter() - started
            for key, values in [*named_leaves(step.next_observation).items(), (None, step.reward)]:
                rows = values if key not in ranges else np.concatenate([values, ranges[key]])
                ranges[key] = np.stack([rows.min(0), rows.max(0)])
            if memory is not None and steps <= _FEWEST_STEPS:
                memory.add(Batch(step, info=collector.infos))
            enough = len(collector.finished) >= self._episodes and steps >= _FEWEST_STEPS
            if enough or steps == _MOST_STEPS or time.monotonic() > deadline:
                break
        self.report.steps_per_second = steps * collector.n_envs / spent
        self._describe(collector.finished, steps, collector.action_mask is not None)
        self.report.notes += [note for key, found in ranges.items() for note in self._notes_on(key, found)]
        if memory is not None:
            self._check_hindsight(memory)

    def _describe(self, played: list[Episode], steps: int, masked: bool) -> None:
        report = self.report
        report.facts += ["Action masks: given"] if masked else []
        if not played:
            limit = self.facts.time_limit
            cut = "" if limit else " Without a time limit, evaluation is cut at eval_max_steps, 10,000 by default."
            report.notes.append(f"No episode ended in {steps:,} steps.{cut}")
            return
        means = evaluation.summarize(played)
        scores = ", ".join(f"{name} {value:.4g}" for name, value in means.items() if name != "returns")
        report.facts.append(f"Random play, {len(played):,} episode{'s' * (len(played) > 1)}: {scores}")
        if "wrapped_return" in means and not np.isclose(means["wrapped_return"], means["return"]):
            report.notes.append(
                "Wrappers change the rewards. The agent learns from theirs, and return is the task's own."
            )

    def _notes_on(self, key: str | None, found: np.ndarray) -> Iterator[str]:
        """`found` holds the least and the greatest values of an observation's entry, or for `None` of the reward."""
        largest = float(np.abs(found.astype(float)).max(initial=0))
        if key is None:
            if not largest:
                yield "Random play earned no reward, so an agent may need demonstrations, hindsight or a curriculum."
            if largest > _LARGE:
                yield f"Rewards reach {largest:,.0f}. normalize_rewards=True usually helps."
            return
        leaf, what = (
            self.policy.observations.leaves[key],
            f"The observation at key {key!r}" if key else "The observation",
        )
        if key == "action_mask":
            yield 'The observation has an action_mask, which masks nothing. Give it as info["action_mask"] too.'
        if isinstance(leaf, spaces.Box):
            slack = 1e-5 * (1 + np.abs(found.astype(float)))
            if ((found + slack < leaf.low) | (found - slack > leaf.high)).any():
                yield f"{what} leaves the bounds of its Box. It is used as it is."
            if largest > _LARGE and not is_image(leaf):
                yield f"{what} reaches {largest:,.0f}. normalize_observations=True usually helps."
            if len(leaf.shape) == 3 and not is_image(leaf):
                yield f"{what} is a grid, which the default network flattens. The network CNN reads it as one."

    def _check_hindsight(self, memory: ReplayMemory) -> None:
        try:
            with self.source.sample(reset=True) as env:
                memory.use_goals_of(env)
                memory.sample(256, self.rng, 1.0)
            self.report.facts.append("Hindsight: possible")
        except SettingError as error:
            self.report.notes.append(str(error))

    def _check_evaluation(self) -> None:
        source = self.source.for_evaluation(None, None)
        evaluation.require_same_spaces(self.policy, source.inspect(), "the evaluation environment")
        evaluation.require_copies(source, self.policy, evaluation.copies_for(source, _EVAL_EPISODES, 1))

    def _check_batches(self) -> None:
        with self.source.owning(self.source.make_vector(_BATCH)) as env:
            assert isinstance(env, TensorVectorEnv)
            collector, mixed = Collector(env, self.policy), False
            collector.reset(0)
            for _ in range(_BATCH):
                action = self.policy.choose(collector.observation, collector.action_mask, self.rng)
                alike = np.repeat(action[:1], _BATCH, 0)  # legal where all copies are like the first
                mixed |= env.mixes_copies(*map(self.policy.actions.to_env, (action, alike)))
                collector.step(action)
        self.report.facts.append("Tensor environment: its copies step together")
        if mixed and env.task.pure:
            self.report.notes.append(
                "One copy's step depends on the others. Look for a sum, mean or norm without dim, or for random "
                "numbers that are not torch's."
            )

    def _some_steps(self, collector: Collector, seconds: float) -> list[Batch]:
        steps, deadline = list[Batch](), time.monotonic() + seconds
        while len(steps) < _FEWEST_STEPS and time.monotonic() < deadline:
            steps.append(self._step(collector))
        return steps

    def _check_effects(self) -> None:
        """Play twice from the same seed, with other actions."""
        plays = []
        for _ in range(2):
            with self._training() as collector:
                collector.reset(0)
                plays.append(self._some_steps(collector, self._seconds / 8))
        if (length := min(map(len, plays))) < _STEPS_TO_COMPARE:
            return
        first, second = (Batch.join(steps[:length]) for steps in plays)
        within = first.take((~(first.terminated | first.truncated)).nonzero()[0])
        if not _same(first.action, second.action) and _same(first, Batch(second, action=first.action)):
            self.report.notes.append("Other actions gave the same observations and rewards. Does step use its action?")
        elif len(within.reward) and _same(within.observation, within.next_observation):
            self.report.notes.append("The observation never changed within an episode. Does step return the new one?")

    def _resumes(self) -> bool:
        """Whether a new environment comes back to the middle of a later episode, and then goes on alike."""
        with self._training() as first:
            first.reset(1)
            deadline = time.monotonic() + self._seconds / 2
            for _ in range(_MOST_STEPS):
                self._step(first)
                midway = len(first.finished) > 1 and first.lengths[0] >= min(
                    _STEPS_TO_RESTORE, first.finished[-1].length - 1
                )
                if midway or time.monotonic() > deadline:
                    break
            state, streams = copy.deepcopy(first.state_dict(self.source.recorded)), random_state()
            outcomes = self._some_steps(first, self._seconds / 4)
        with self._training() as second:
            exact = bool(second.resume(state, 2, self.source.recorded).all())
            exact &= not (isinstance(second.env, TensorVectorEnv) and second.env.unrestored)
            set_random_state(streams)
            exact = exact and all(_same(second.step(each.action), each) for each in outcomes)
        if not exact:
            self.report.notes.append(
                _WHY_INEXACT[None if isinstance(second.env, TensorVectorEnv) else self.source.recorded]
            )
        return exact


_WHY_INEXACT = {
    None: "For an exact resume, keep all that changes in the state, and draw from torch's global random numbers.",
    True: "For an exact resume, draw all chance from self.np_random, and let reset clear all that an episode changed.",
    False: "A vector environment resumes exactly only if it has state_dict and load_state_dict.",
}


def _same(first: Any, second: Any) -> bool:
    one, other = map(nesting.flatten, (first, second))
    return all(np.array_equal(one[key], other[key]) for key in one)


def _short(space: spaces.Space) -> str:
    return textwrap.shorten(str(space), 200, placeholder=" ...")


def check_env(
    env: EnvChoice | gym.Env,
    *,
    env_kwargs: Settings | None = None,
    wrappers: list[Wrapper] | None = None,
    vectorization_mode: str = "sync",
    eval_n_envs: int | None = None,
    episodes: int = 5,
    seconds: float = 20,
    verbose: bool = True,
) -> EnvReport:
    """Play a few episodes at random, and report what would go wrong in training, and what would work.

    Args:
        env: As an agent takes it, with the next four settings. Here it may also be an Env, of which copies are played.
        env_kwargs: Arguments for making the environment.
        wrappers: Applied to it, innermost first.
        vectorization_mode: "sync", "async" or "vector_entry_point".
        eval_n_envs: Environments that an evaluation has open at once. Default: 10.
        episodes: How many to play, if time allows.
        seconds: The most time for those. Trying a resume takes up to as long again.
        verbose: Print the report.
    """
    mode = checks.one_of("sync", "async", "vector_entry_point")("vectorization_mode", vectorization_mode)
    at_once = None if eval_n_envs is None else checks.count("eval_n_envs", eval_n_envs)
    single = isinstance(env, gym.Env) and not isinstance(env, gym.vector.VectorEnv) and not steps_a_batch(env)
    if single and env_kwargs:
        raise SettingError("env_kwargs cannot apply to an Env that is made already.")
    made = functools.partial(_copy_of, env) if single else env
    listed = checks.list_of(lambda _, wrapper: wrapper)("wrappers", wrappers or [])
    source = EnvSource(made, checks.mapping("env_kwargs", env_kwargs or {}), listed, mode, eval_n_envs=at_once)
    report = EnvReport(_name(env))
    checkup = _Checkup(source, report, checks.count("episodes", episodes), checks.positive("seconds", seconds))
    with isolated_randomness(), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", module="rl_lightning")
        checkup.run()
    own = (str(each.message) for each in caught if "rl_lightning" in Path(each.filename).parts[-4:])
    report.notes += dict.fromkeys(own)
    if verbose:
        print(report)
    return report


def _copy_of(env: Any) -> gym.Env:
    try:
        return copy.deepcopy(env)
    except Exception as error:
        raise SettingError(f"This Env cannot be copied ({error}). Give a function that makes one.") from None


def _name(env: Any) -> str:
    if isinstance(env, gym.Env | gym.vector.VectorEnv):
        return name_of(env)
    return (
        env["class_path"]
        if parts.is_spec(env)
        else getattr(env, "__name__", type(env).__name__ if hasattr(env, "step") else str(env)).strip("<>")
    )
