"""Bayesian metalevel policy search (Callaway et al., 2018): a Gaussian process proposes the weights of a policy."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from lightning.pytorch import Trainer

from rl_lightning.batch import Batch
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.collect import Collector, EnvSource, Episode
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.envs.deliberation.arms import Bandit, Stopping
from rl_lightning.envs.deliberation.decision import Decision
from rl_lightning.envs.deliberation.env import BeliefEnv, belief_env
from rl_lightning.envs.deliberation.problem import Problem
from rl_lightning.envs.deliberation.tree import Tree
from rl_lightning.errors import CheckpointError, SettingError
from rl_lightning.metareasoning import simulation
from rl_lightning.metareasoning.policies import INFORMATION, PATH, THETA, TWO_STEPS, LinearPolicy
from rl_lightning.settings import Count, EnvChoice, Fraction, Unsaved, Whole
from rl_lightning.state import State

_FIRST_INSTANCE_SEED = 2**32  # above those of evaluations
_PROBLEMS: dict[str, type[Problem]] = {kind.__name__: kind for kind in (Tree, Bandit, Stopping, Decision)}
_CANDIDATES_PER_EPOCH = 10
_MEAN_PARENT_RANK = 8
_EXACT_BELIEFS = 1_000_000
_TWO_STEP_COMPUTATIONS = 12  # the feature's time grows with their square


def _record(problem: Problem) -> State:
    """One of the library's problems as plain data."""
    kind, own = type(problem).__name__, type(problem) in _PROBLEMS.values()
    fields = {name: _plain(value) for name, value in dataclasses.asdict(problem).items()} if own else {}  # type: ignore[call-overload]
    return {"kind": kind if own else f"{type(problem).__module__}.{kind}", "fields": fields}


def _plain(value: Any) -> Any:
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


class BMPS(Agent):
    """Each round scores one candidate on the same instances, which the ranks share out. The policy is the best so far.

    `num_timesteps` counts the episodes that scored candidates, since their lengths are not known beforehand.
    """

    action_spaces = (spaces.Discrete,)
    steps_environments = False

    policy: LinearPolicy
    epsilon: float

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        n_candidates: Count = 60,
        random_candidates: Count = 10,
        local_candidates: Whole = 0,
        n_instances: Count = 3000,
        rescored_candidates: Count = 5,
        rescoring_instances: Count = 20_000,
        objective: Literal["return", "exact_return", "q_error"] = "return",
        epsilon: Fraction = 0.0,
        policy_class: Literal["bmps", "preference"] = "bmps",
        path_features: bool = False,
        two_steps: bool | None = None,
        total_timesteps: Count | None = None,
        eval_episodes: Whole = 10_000,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            n_candidates: The budget.
            random_candidates: This many come first, before the Gaussian process takes over.
            local_candidates: This many come last, each a random step from one of the best. Not in the paper.
            n_instances: Episodes that score each candidate, over all ranks.
            rescored_candidates: At the end, this many of the best are scored again, and the winner is kept.
            rescoring_instances: Fresh episodes for that.
            objective: The highest mean return; the same, but exact for each policy that reaches few beliefs; or
                the least squared error of Q against returns-to-go.
            epsilon: The probability of a random action in those episodes.
            policy_class: The paper's four weights, or a preference policy's.
            path_features: A preference policy also weighs a node's depth, and the best path through it.
            two_steps: Also weigh what a computation gains if one more may follow. Not in the paper. By default it
                does so for a problem of your own with up to 12 tests.
            total_timesteps: The budget in episodes, in place of n_candidates.
            eval_episodes: Episodes in each evaluation; 0 turns evaluation off.
        """
        kwargs["epoch_timesteps"] = kwargs.get("epoch_timesteps") or _CANDIDATES_PER_EPOCH * n_instances
        budget = total_timesteps or n_candidates * n_instances
        super().__init__(env, total_timesteps=budget, eval_episodes=eval_episodes, **kwargs)
        if kwargs.get("wrappers"):
            raise SettingError("BMPS simulates the environment's own rules, so wrappers would have no effect.")
        if (objective, policy_class) == ("q_error", "preference") or (path_features and policy_class == "bmps"):
            raise SettingError('objective="q_error" needs policy_class="bmps", and path_features needs "preference".')
        if objective == "exact_return" and epsilon:
            raise SettingError('objective="exact_return" follows a deterministic policy, so epsilon must be 0.')
        self.random_candidates, self.local_candidates = random_candidates, local_candidates
        self.n_instances, self._counts_candidates = n_instances, not total_timesteps
        self.rescored_candidates, self.rescoring_instances = rescored_candidates, rescoring_instances
        self.objective, self.epsilon = objective, epsilon
        self.policy_class, self.path_features, self.two_steps = policy_class, path_features, two_steps
        self._own_evaluation = kwargs.get("eval_env") is None
        self.candidates: list[tuple[dict[str, float], float]] = []  # each one's point in the search space, and score

    def build(self) -> None:
        saved = self.saved_structure or {}
        unsaved = any(isinstance(each, Unsaved) for each in (self.source.env, self.source.kwargs))
        if saved.get("kind") in _PROBLEMS and (unsaved or saved.get("source") == self._source):
            problem = _PROBLEMS[saved["kind"]](**saved["fields"])  # a problem's file may have moved or changed since
        else:
            problem = self.simulator.problem
        preference, weights = self.policy_class == "preference", {"cost": 1.0, "voi_myopic": 1.0, "stop_value": 1.0}
        self.bounds = dict.fromkeys(INFORMATION, (0.0, 1.0))
        if self.two_steps is None:
            small = problem.stop <= _TWO_STEP_COMPUTATIONS and self.objective != "q_error"
            self.two_steps = saved.get("two_steps", small and not isinstance(problem, Tree | Bandit))
        if self.two_steps:  # beside which the weights of perfect information can be very small
            self.bounds |= {"vpi_action": (0.003, 1.0), "vpi_full": (0.003, 1.0), TWO_STEPS: (0.0, 1.0)}
            weights[TWO_STEPS] = 0.0
        self.policy = LinearPolicy(problem, weights, self.epsilon, temperature=1e-9 * preference)
        if preference:
            self.bounds |= {"stop_bias": (-100.0, 100.0), "stop_scale": (-1.0, 1.0)}
            self.bounds |= dict(zip(PATH, [(-10.0, 10.0), (-1.0, 1.0), (-1.0, 1.0)] * self.path_features, strict=False))
        else:
            self.bounds["cost"] = (1.0, float(problem.horizon))
        if self.path_features and not isinstance(problem, Tree):
            raise SettingError("path_features needs a tree.")

    @functools.cached_property
    def simulator(self) -> BeliefEnv:
        with self.source.sample() as env:
            return belief_env(env)

    def weights_at(self, point: dict[str, float]) -> dict[str, float]:
        """A point's policy, whose weights of information are divided by their sum."""
        names = [name for name in (*INFORMATION, TWO_STEPS) if name in point]
        total = sum(point[name] for name in names)
        shares = {name: point[name] / total if total else 1 / len(names) for name in names}
        return point | shares | ({"stop_value": 1.0} if self.policy_class == "bmps" else {})

    def propose(self) -> dict[str, float]:
        """The next point. The sampler is made anew from the candidates, so that they are all that a resume needs."""
        left = -((self.num_timesteps - self.total_timesteps) // self.n_instances)
        if left <= self.local_candidates and len(self.candidates) >= max(self.random_candidates, 1):
            return self._nearby(np.random.default_rng([self.run.seed, len(self.candidates)]))
        import optuna  # slow to import

        # Good weights of the cost lie near 1. A range that is above 0 is searched on a logarithmic scale.
        space = {n: optuna.distributions.FloatDistribution(a, b, log=a > 0) for n, (a, b) in self.bounds.items()}
        verbosity, seed = optuna.logging.get_verbosity(), (self.run.seed + len(self.candidates)) % 2**32
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            with warnings.catch_warnings(), isolated_randomness(self.device), torch.autocast("cpu", enabled=False):
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=self.random_candidates)
                study = optuna.create_study(direction="maximize", sampler=sampler)
                for point, score in self.candidates:
                    inside = {name: float(np.clip(value, *self.bounds[name])) for name, value in point.items()}
                    study.add_trial(optuna.trial.create_trial(params=inside, distributions=space, value=score))  # type: ignore[arg-type]
                return study.ask(space).params  # type: ignore[arg-type]
        finally:
            optuna.logging.set_verbosity(verbosity)

    def _ranked(self) -> list[dict[str, float]]:
        """A point for each score, best first. Equal scores mean equal choices, and the latest stands for them."""
        distinct = {score: point for point, score in self.candidates}
        return [distinct[score] for score in sorted(distinct, reverse=True)]

    def _nearby(self, rng: np.random.Generator) -> dict[str, float]:
        """A random step from one of the best points.

        Returns jump where a choice changes, so the best weights can lie on a ridge that a smooth model misses.
        """
        ends = {name: np.log(each) if each[0] > 0 else np.array(each) for name, each in self.bounds.items()}
        (low, high), is_log = np.array(list(ends.values())).T, np.array([a > 0 for a, _ in self.bounds.values()])
        ranked = self._ranked()
        point = ranked[(rng.geometric(1 / _MEAN_PARENT_RANK) - 1) % len(ranked)]
        place = np.array([np.log(point[name]) if log else point[name] for name, log in zip(ends, is_log, strict=True)])
        moving = rng.permutation(len(ends)) < rng.integers(1, 4)
        place += moving * (high - low) * 0.4 * 20 ** -rng.random() * rng.standard_normal(len(ends))
        place = place.clip(low, high)
        return dict(zip(ends, np.where(is_log, np.exp(place * is_log), place).tolist(), strict=True))

    def _share(self, episodes: int, skip: int) -> tuple[np.ndarray, np.ndarray]:
        """This rank's part of a set of instances."""
        own = self.run.ranks.share_of(episodes)
        return self.simulator.instances(len(own), _FIRST_INSTANCE_SEED * (1 + self.run.seed) + skip + own.start)

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        self._instances = self._share(self.n_instances, 0)

    def score(self, point: dict[str, float], instances: tuple[np.ndarray, np.ndarray]) -> dict[str, float]:
        """Means over all ranks' episodes. "score" is the one that is maximised."""
        policy, errors = self.policy.on(self.simulator), self.objective == "q_error"
        policy.weights = self.weights_at(point)
        if self.objective == "exact_return":
            with suppress(simulation.TooManyBeliefs):
                starts = self.simulator.start_beliefs
                value = simulation.follow(policy.problem, policy, starts, _EXACT_BELIEFS, self.run.ranks).value
                return {"return": value, "score": value}
        rng = np.random.default_rng([self.run.seed, self.run.ranks.rank]) if self.epsilon else None
        played = simulation.play(policy.problem, policy, *instances, rng, keep_steps=errors)
        own = played.returns, played.lengths, simulation.squared_errors(policy, played)
        returns, lengths, squares = map(np.concatenate, zip(*self.run.ranks.gather(own), strict=True))
        means = {"return": float(returns.mean()), "length": float(lengths.mean())}
        if errors:
            return means | {"q_error": float(squares.sum() / lengths.sum()), "score": -float(squares.mean())}
        doubt = 3 * returns.std() / len(returns) ** 0.5 if self.objective == "exact_return" else 0.0
        return means | {"score": means["return"] - float(doubt)}  # so that luck does not beat an exact score

    def experience(self) -> Iterator[Batch]:
        point = self.run.ranks.gather(self.propose() if self.run.ranks.rank == 0 else {})[0]
        self.num_timesteps += self.n_instances
        self.run.episodes += self.n_instances
        yield Batch(point=point, **self.score(point, self._instances))

    def learn_from(self, batch: Batch) -> None:
        self.candidates.append((batch.pop("point"), batch.pop("score")))
        best = self._ranked()[: self.rescored_candidates]
        if self.finished and len(best) > 1 and self.objective != "exact_return":
            fresh = self._share(self.rescoring_instances, self.n_instances)
            best = [max(best, key=lambda point: self.score(point, fresh)["score"])]
        self.policy.weights = weights = self.weights_at(best[0])
        for name, value in (batch | {f"weights/{name}": weights[name] for name in self.bounds}).items():
            self.record(f"train/{name}", value)

    @property
    def theta(self) -> list[float]:
        """The policy's weights as those of the linear meta-Q function."""
        return [self.policy.weights[name] for name in THETA]

    @property
    def timesteps_per_cycle(self) -> int:
        return self.n_instances

    @property
    def timesteps_per_round(self) -> int:
        return self.n_instances

    @property
    def budget_setting(self) -> str:
        setting = super().budget_setting
        return "n_candidates" if setting == "total_timesteps" and self._counts_candidates else setting

    def play(
        self, episodes: int, seed: int, deterministic: bool, keep_steps: bool = False, source: EnvSource | None = None
    ) -> list[Episode]:
        source = source or self.eval_source()
        if keep_steps or source.shown or self.eval_max_steps or not self._own_evaluation:
            return super().play(episodes, seed, deterministic, keep_steps, source)
        with source.sample() as env:  # the same episodes, all at once
            env, rng = belief_env(env), None if deterministic else np.random.default_rng([seed, 1])
            played = simulation.play(env.problem, simulation.policy_for(env, self), *env.instances(episodes, seed), rng)
        return [Episode(0, *each, None) for each in zip(played.returns.tolist(), played.lengths.tolist(), strict=True)]

    @property
    def _source(self) -> str:
        return repr((self.source.env, self.source.kwargs))

    def structure(self) -> State:
        return _record(self.policy.problem) | {"source": self._source, "two_steps": self.two_steps}

    def _search(self) -> State:
        names = ("n_instances", "objective", "epsilon", "policy_class", "path_features", "two_steps")
        return {"environment": _record(self.simulator.problem), **{name: getattr(self, name) for name in names}}

    def check_fit(self, trainer: Trainer) -> None:
        super().check_fit(trainer)
        for name, saved in self.run.saved_shared_state.get("search", {}).items():
            if saved != self._search()[name]:
                raise CheckpointError(f"The saved candidates were scored with another {name}. Start a new run.")

    def shared_state(self) -> State:
        return {"candidates": list(self.candidates), "search": self._search()}

    def load_shared_state(self, state: State) -> None:
        self.candidates = list(state["candidates"])
