"""The sweep's study, through which any number of commands share out its trials.

A trial's `key` names its folder. A trial of a grid is one run, and one of a search is a run for each seed. A trial that
is cut off fails without a `failure`, and a new one with its key takes up its folder.
"""

import random
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import optuna
from optuna.distributions import CategoricalChoiceType, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, Trial, TrialState

from rl_lightning.cli.sweep import owners, studies
from rl_lightning.cli.sweep.plan import Plan, Point
from rl_lightning.cli.sweep.storage import Unreachable

FORMAT_VERSION = studies.FORMAT_VERSION


class TakenOver(Exception):
    """Another command has given up on this one's trial, and closed it."""


class Ledger:
    """Hands out the trials that no command has finished or is running. What raises `Unreachable` can be repeated."""

    def __init__(self, plan: Plan) -> None:
        self.plan, (self.storage, self.study) = plan, studies.open_study(plan)
        self._command, self._watch = uuid.uuid4().hex, owners.Watch()
        self._held: set[int] = set()  # the numbers of the trials that were handed out and not closed
        self._first_seen: dict[int, float] = {}
        with self.storage.reaching():
            points = {} if plan.space else studies.labelled_points(self.study, plan)
            self._earlier_failures = {trial.number for trial in self._trials(TrialState.FAIL)}
        self.runs = {
            ",".join(filter(None, [label, f"seed={seed}"])): {"point": point, "seeds": [seed]}
            for seed in plan.seeds
            for label, point in points.items()
        }
        self._keys = [f"trial_{i}" for i in range(plan.n_trials)] if plan.space else list(self.runs)

    def _trials(self, *states: TrialState) -> list[FrozenTrial]:
        with self.storage.reaching():
            return self.study.get_trials(deepcopy=False, states=states or None)

    def _counts(self, trial: FrozenTrial) -> bool:
        """Cut-off trials do not, nor a grid's failures from before this command."""
        if trial.state != TrialState.FAIL:
            return True
        return "failure" in trial.user_attrs and bool(self.plan.space or trial.number not in self._earlier_failures)

    def outcomes(self) -> dict[str, FrozenTrial]:
        """The trial that counts for each key."""
        trials = sorted(self._trials(), key=lambda each: (each.state != TrialState.FAIL, -each.number))
        found = {trial.user_attrs.get("key"): trial for trial in trials if self._counts(trial)}
        return {key: trial for key, trial in found.items() if key and (self.plan.space or key in self.runs)}

    @property
    def size(self) -> int:
        """How many trials are wanted."""
        return len(self._keys)

    def _is_abandoned(self, trial: FrozenTrial, now: float) -> bool:
        owner = trial.user_attrs.get("owner") or {"host": None, "beat": self._first_seen.setdefault(trial.number, now)}
        if owner.get("command") == self._command:
            return trial.number not in self._held  # the connection broke during its claim
        # While the database was away nobody could be heard, so all get time to speak again.
        silence = now - owner["beat"] if self.storage.steady_seconds > 3 * owners.BEAT_SECONDS else 0
        return self._watch.is_gone(owner, silence, idle=not self._held)

    def _close_abandoned(self) -> None:
        now = self.storage.now()  # first, so that a slow answer makes nobody look silent
        for trial in self._trials(TrialState.RUNNING):
            if self._is_abandoned(trial, now):
                with suppress(TakenOver), self._writing(trial.number):
                    self.study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)

    @contextmanager
    def _writing(self, number: int) -> Iterator[None]:
        try:
            with self.storage.reaching():
                yield
        except (RuntimeError, ValueError) as error:  # Optuna's, for a trial that has ended
            if isinstance(error, Unreachable) or number in [each.number for each in self._trials(TrialState.RUNNING)]:
                raise
            raise TakenOver from None

    def _free_key(self) -> str | None:
        outcomes = self.outcomes()
        return next((key for key in self._keys if key not in outcomes), None)

    def unfinished(self) -> int:
        """How many of the wanted trials are running somewhere, or are yet to."""
        outcomes = self.outcomes()
        return sum(key not in outcomes or not outcomes[key].state.is_finished() for key in self._keys)

    def claim(self) -> Trial | None:
        """A trial for this command, with the attributes `key`, `point` and `seeds`; `None` if none is free."""
        with self.storage.reaching():
            self._close_abandoned()
            while key := self._free_key():
                trial = self.study.ask()
                with suppress(TakenOver), self._writing(trial.number):
                    if self._take(trial, key):
                        self._held.add(trial.number)
                        return trial
                    self.close(trial, TrialState.FAIL)
                time.sleep(random.SystemRandom().uniform(0, 0.3))
        return None

    def _take(self, trial: Trial, key: str) -> bool:
        # Optuna's own queue can give one trial to two commands on SQLite. So each puts the key on a new trial, and
        # then looks for rivals. Of two that do so at once, at least one sees the other, and gives way.
        self.beat(trial, None)
        trial.set_user_attr("key", key)
        same = [each for each in self._trials() if each.number != trial.number and each.user_attrs.get("key") == key]
        if any(self._counts(each) for each in same):
            return False
        cut_off = next((each.params for each in same if "point" in each.user_attrs), {})
        run = self.runs.get(key) or {"seeds": self.plan.seeds, "point": self._suggest(trial, cut_off)}
        for name, value in run.items():
            trial.set_user_attr(name, value)
        return True

    def _suggest(self, trial: Trial, fixed: dict[str, str | float]) -> Point:
        # Seeded by the trial, so that a sweep that resumes, or another machine, draws new points.
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            sampler = optuna.samplers.TPESampler(seed=trial.number)
            self.study.sampler = optuna.samplers.PartialFixedSampler(fixed, sampler)
        point: dict[str, CategoricalChoiceType] = {}
        for name, each in self.plan.space.items():
            if isinstance(each, CategoricalDistribution):
                point[name] = trial.suggest_categorical(name, each.choices)
            elif isinstance(each, IntDistribution):
                point[name] = trial.suggest_int(name, each.low, each.high, log=each.log)
            elif isinstance(each, FloatDistribution):
                point[name] = f"{trial.suggest_float(name, each.low, each.high, log=each.log):.4g}"
        return {name: str(value) for name, value in point.items()}

    def beat(self, trial: Trial, run_pid: int | None) -> None:
        """Show other commands that the trial is still being worked on."""
        with self._writing(trial.number):
            trial.set_user_attr("owner", owners.describe(self._command, run_pid, self.storage.now()))

    def should_prune(self, trial: Trial, values: dict[int, float]) -> bool:
        """Note a trial's new evaluations, and compare it with the finished ones."""
        with self._writing(trial.number), warnings.catch_warnings(action="ignore"):  # of a value that is noted again
            for step, value in values.items():
                trial.report(value, step)
            return trial.should_prune()

    def close(self, trial: Trial, state: TrialState, value: float | None = None, failure: str | None = None) -> bool:
        """End a trial, unless it has ended otherwise. One that fails without a `failure` is taken up again."""
        with suppress(TakenOver), self._writing(trial.number):
            if failure is not None:
                trial.set_user_attr("failure", failure)
            self.study.tell(trial, value, state, skip_if_finished=True)
        ended = next(each for each in self._trials() if each.number == trial.number)
        self._held.discard(trial.number)
        return (ended.state, ended.user_attrs.get("failure")) == (state, failure)
