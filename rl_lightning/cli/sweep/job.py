"""One trial's runs, each a `rl-lightning fit` in a process of its own."""

import json
import math
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from optuna.trial import Trial, TrialState

from rl_lightning.cli.report import logs
from rl_lightning.cli.report.statistics import interquartile_mean
from rl_lightning.cli.sweep import runner
from rl_lightning.cli.sweep.ledger import Ledger, TakenOver
from rl_lightning.cli.sweep.owners import BEAT_SECONDS
from rl_lightning.errors import SettingError, warn
from rl_lightning.files import reason, shown

LOG = "output.log"
# A sweep under srun or torchrun is still many lone runs, none of which is a rank of anything.
_OF_LAUNCHERS = re.compile(r"SLURM_|TORCHELASTIC_|(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)$|MASTER_(ADDR|PORT)$")
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_TRIES = 1, 5
_KILLED = (-9, -15, -2, 128 + 15, 128 + 2)  # by SIGKILL, SIGTERM or SIGINT, without or with saving
_STOPPED, _TAKEN_OVER = ("stopped", TrialState.FAIL, None, None), "taken over by another command"
_EVALUATIONS_PER_SEED = 10**6  # more than any run has, so that the pruner compares like with like
_SAFE_SHARE = 1 / 3  # of its budget, in which no run is pruned


def folders_of(sweep: Path, attributes: dict) -> list[Path]:
    folder, seeds = sweep / attributes["key"], attributes["seeds"]
    return [folder / f"seed={seed}" for seed in seeds] if len(seeds) > 1 else [folder]


class Job:
    """Trains a trial's seeds one after another. `outcome` is set when it has closed the trial."""

    def __init__(self, ledger: Ledger, trial: Trial, gpu: str | None) -> None:
        self.ledger, self.trial, self.plan = ledger, trial, ledger.plan
        self.key, self.point, self._seeds = (trial.user_attrs[name] for name in ("key", "point", "seeds"))
        self._folders = folders_of(self.plan.folder, trial.user_attrs)
        self._env = {name: value for name, value in os.environ.items() if not _OF_LAUNCHERS.match(name)}
        self._env |= {"PYTHONUNBUFFERED": "1"} | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})
        self._scores: list[float] = []
        self._pruned = self._told_to_stop = self._was_killed = self._was_held = False
        self._restart_at: float | None = None
        self._end: tuple[str, TrialState, float | None, str | None] | None = None  # yet to be told to the study
        self.outcome: str | None = None
        self._start()

    @property
    def _folder(self) -> Path:
        return self._folders[len(self._scores)]

    def _start(self) -> None:
        sweep, seed = self.plan.folder, self._seeds[len(self._scores)]
        options = [*self.plan.options(self.point, seed, copies=True), f"--run_folder={self._folder}"]
        copies = {k: v for _, each in self.plan.fixed(self.point) for k, v in each.copies_needed(sweep).items()}
        command, env = [sys.executable, "-m", runner.__name__, *options], {runner.COPIES: json.dumps(copies)}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / LOG).open("ab") as log:
                self.process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=self._env | env
                )
        except OSError as error:
            raise SettingError(f"Cannot start a run in {self._folder}: {reason(error)}.") from None
        self._beaten, self._looked, self._restart_at, self._reported = -math.inf, time.monotonic(), None, 0

    def stop(self) -> None:
        """Have the run finish its round, and save."""
        self._told_to_stop = True
        self._close_pipe()

    def _close_pipe(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def _curve(self) -> tuple[str, logs.Curve, float]:
        """The run's monitor, its values so far, and its budget if that is known."""
        config = (self._folder / "config.yaml").is_file() and logs.config_of(self._folder)
        if not config:
            return "", [], 0
        metric = config["monitor"] if config["model"]["init_args"].get("eval_episodes", 1) else "train/return"
        return metric, logs.curve_of(self._folder, metric), config["model"]["init_args"].get("total_timesteps") or 0

    def _report(self) -> bool:
        """Tell the study of new evaluations. Returns whether the run is hopeless."""
        _, curve, budget = self._curve()
        first = len(self._scores) * _EVALUATIONS_PER_SEED
        new = {first + i: value for i, (_, value) in enumerate(curve) if i >= self._reported}
        weak = bool(new) and self.ledger.should_prune(self.trial, new)
        self._reported += len(new)
        late = weak and (curve[-1][0] >= _SAFE_SHARE * budget if budget else len(curve) > 2)
        return late and not self.plan.given.no_pruning

    def advance(self) -> None:
        """Look at the process, and act on what it did since. After `Unreachable`, a later call goes on."""
        status, now = self.process.poll(), time.monotonic()
        try:
            if self._end is None and now - self._beaten > BEAT_SECONDS:
                self.ledger.beat(self.trial, self.process.pid)
                self._beaten = now
            if self._end is None and status is not None:
                self._after_a_process(status)
            elif self._end is None and self.plan.space and now - self._looked > _SECONDS_BETWEEN_LOOKS:
                self._looked, self._pruned = now, self._pruned or self._report()
                if self._pruned:
                    self.stop()
        except TakenOver:
            self.stop()
            self._end = _TAKEN_OVER, TrialState.FAIL, None, None
        if self._end is not None and status is not None:
            outcome, state, value, failure = self._end
            self.outcome = outcome if self.ledger.close(self.trial, state, value, failure) else _TAKEN_OVER

    def _after_a_process(self, status: int) -> None:
        self._close_pipe()
        if self._pruned:
            self._end = f"pruned at step {self._curve()[1][-1][0]:,}", TrialState.PRUNED, None, None
        elif status == 0:
            self._after_a_run()
        elif self._told_to_stop:
            self._end = _STOPPED
        elif self._restart_at is None:
            self._after_a_fault(status)
        elif time.monotonic() > self._restart_at:
            self._start()

    def _after_a_fault(self, status: int) -> None:
        lines = (self._folder / LOG).read_text(errors="replace").strip().splitlines() or [""]
        why = f"signal {-status}" if status < 0 else lines[-1].removeprefix("rl-lightning: error: ")
        if status == 1 and "is in use by" in why:  # such as the run of a lost machine, which is yet to notice
            if not self._was_held:
                warn(f"{self.key} waits: {why}")
            self._was_held, self._restart_at = True, time.monotonic() + _SECONDS_BETWEEN_TRIES
        elif status in _KILLED and not self._was_killed:  # once is no fault of its settings; the sweep may be next
            warn(f"The run of {self.key} was ended from outside, and goes on from its checkpoint.")
            self._was_killed, self._restart_at = True, time.monotonic() + _SECONDS_BETWEEN_LOOKS
        else:
            self._fail(why)

    def _after_a_run(self) -> None:
        metric, curve, _ = self._curve()
        if not curve:
            self._fail(f"it logged no {metric}")
            return
        if self.plan.space:
            self._report()
        self._scores.append(curve[-1][1])
        if len(self._scores) == len(self._seeds):
            score = float(interquartile_mean(self._scores))
            self._end = f"{metric} {score:.6g}", TrialState.COMPLETE, score, None
        elif self._told_to_stop:
            self._end = _STOPPED
        else:
            self._start()

    def _fail(self, why: str) -> None:
        self._end = f"failed: {why:.300} (see {shown(self._folder / LOG)})", TrialState.FAIL, None, why[:500]
