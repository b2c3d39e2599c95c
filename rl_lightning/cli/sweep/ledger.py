"""The sweep's study, through which any number of commands share out its trials.

A trial's `key` names its folder. A trial of a grid is one run, and one of a search is a run for each seed. A trial that
is cut off fails without a `failure`, and a new one with its key takes up its folder.
"""

import os
import random
import re
import socket
import time
import warnings
from contextlib import suppress

import optuna
import psutil
from optuna.distributions import CategoricalChoiceType, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, Trial, TrialState

from rl_lightning.cli.sweep.plan import Plan, Point
from rl_lightning.errors import SettingError

FORMAT_VERSION = 1
BEAT_SECONDS, _SILENCE_SECONDS = 30, 600


def _identity(pid: int) -> list[float] | None:
    """Numbers of processes are used again, so the start time belongs to it."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return [pid, process.create_time()]
    return None


def _lives(identity: list[float] | None) -> bool:
    found = identity and _identity(int(identity[0]))
    return bool(identity and found and abs(found[1] - identity[1]) < 2)


def _open_study(plan: Plan, attempts: int = 3) -> optuna.Study:
    url = plan.given.storage or f"sqlite:///{(plan.folder / 'sweep.db').as_posix()}"
    try:
        storage = optuna.storages.RDBStorage(url, {"connect_args": {"timeout": 60}} if url[:6] == "sqlite" else {})
        pruner = optuna.pruners.MedianPruner(n_startup_trials=5)
        return optuna.create_study(
            storage=storage, study_name=plan.name, direction="maximize", pruner=pruner, load_if_exists=True
        )
    except Exception as error:
        if attempts > 1:  # commands that start together may both create the tables
            time.sleep(0.5)
            return _open_study(plan, attempts - 1)
        reason = str(error.__cause__ or error).partition("\n")[0]
        if password := re.search(r"://[^:/]*:(.+)@", url):
            url, reason = url.replace(f":{password[1]}@", ":***@"), reason.replace(password[1], "***")
        message = f"Cannot open the storage {url}: {reason:.200}. It is a URL such as sqlite:///sweeps.db."
        raise SettingError(message) from None


class Ledger:
    """Hands out the trials that no command has finished or is running."""

    def __init__(self, plan: Plan) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.plan, self.study = plan, _open_study(plan)
        wanted = {"format_version": FORMAT_VERSION, "fingerprint": plan.fingerprint}
        found = wanted | self.study.user_attrs
        if found["format_version"] != FORMAT_VERSION:
            raise SettingError(f"The sweep {plan.name} has format {found['format_version']}. Upgrade rl_lightning.")
        if found["fingerprint"] != plan.fingerprint:
            raise SettingError(f"The sweep {plan.name} has other settings. Choose another --name, or leave it out.")
        for name in wanted.keys() - self.study.user_attrs.keys():
            self.study.set_user_attr(name, wanted[name])
        self.runs = {
            ",".join(filter(None, [plan.label(point), f"seed={seed}"])): {"point": point, "seeds": [seed]}
            for seed in ([] if plan.space else plan.seeds)
            for point in plan.points()
        }
        self._earlier_failures = {trial.number for trial in self._trials(TrialState.FAIL)}

    def _trials(self, *states: TrialState) -> list[FrozenTrial]:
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
        return self.plan.n_trials if self.plan.space else len(self.runs)

    def _close_abandoned(self) -> None:
        for trial in self._trials(TrialState.RUNNING):
            owner, started = trial.user_attrs.get("owner"), trial.datetime_start
            if owner and owner["host"] == socket.gethostname():
                if gone := not _lives(owner["sweep"]):
                    while _lives(owner["run"]):  # it outlived its sweep, and saves as it stops
                        with suppress(psutil.Error):
                            psutil.Process(owner["run"][0]).terminate()
                        time.sleep(0.5)
            else:
                last_heard = owner["beat"] if owner else started.timestamp() if started else 0
                gone = time.time() - last_heard > _SILENCE_SECONDS
            if gone:
                self.study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)

    def _free_key(self) -> str | None:
        outcomes, keys = self.outcomes(), (f"trial_{i}" for i in range(self.size)) if self.plan.space else self.runs
        return next((key for key in keys if key not in outcomes), None)

    def claim(self) -> Trial | None:
        """A trial for this command, with the attributes `key`, `point` and `seeds`; `None` if none is left."""
        self._close_abandoned()
        while key := self._free_key():
            # Optuna's own queue can give one trial to two commands on SQLite. So each puts the key on a new trial, and
            # then looks for rivals. Of two that do so at once, at least one sees the other, and gives way.
            trial = self.study.ask()
            self.beat(trial, None)
            trial.set_user_attr("key", key)
            others = (each for each in self._trials() if each.number != trial.number)
            same = [each for each in others if each.user_attrs.get("key") == key]
            if any(self._counts(each) for each in same):
                self.close(trial, TrialState.FAIL)
                time.sleep(random.SystemRandom().uniform(0, 0.3))
                continue
            cut_off = next((each.params for each in same if "point" in each.user_attrs), {})
            run = self.runs.get(key) or {"seeds": self.plan.seeds, "point": self._suggest(trial, cut_off)}
            for name, value in run.items():
                trial.set_user_attr(name, value)
            return trial
        return None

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

    @staticmethod
    def beat(trial: Trial, run_pid: int | None) -> None:
        """Show other commands that the trial is still being worked on."""
        processes = {"sweep": _identity(os.getpid()), "run": run_pid and _identity(run_pid)}
        trial.set_user_attr("owner", {"host": socket.gethostname(), "beat": time.time(), **processes})

    def close(self, trial: Trial, state: TrialState, value: float | None = None, failure: str | None = None) -> None:
        """End a trial. One that fails without a `failure` was cut off, and is taken up again."""
        if failure is not None:
            trial.set_user_attr("failure", failure)
        self.study.tell(trial, value, state, skip_if_finished=True)
