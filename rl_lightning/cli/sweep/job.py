"""One trial's runs, each a `rl-lightning fit` in a process of its own."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

from optuna.trial import Trial, TrialState

from rl_lightning.cli.report import logs
from rl_lightning.cli.report.statistics import interquartile_mean
from rl_lightning.cli.sweep.ledger import BEAT_SECONDS, Ledger
from rl_lightning.files import shown

LOG = "output.log"
# A sweep under srun or torchrun is still many lone runs, none of which is a rank of anything.
_OF_LAUNCHERS = re.compile(r"SLURM_|TORCHELASTIC_|(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)$|MASTER_(ADDR|PORT)$")
_SECONDS_BETWEEN_LOOKS = 1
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
        self._pruned = self._told_to_stop = False
        self.outcome: str | None = None
        self._start()

    @property
    def _folder(self) -> Path:
        return self._folders[len(self._scores)]

    def _start(self) -> None:
        options = [*self.plan.options(self.point, self._seeds[len(self._scores)]), f"--run_folder={self._folder}"]
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / LOG).open("ab") as log:
            command = [sys.executable, "-m", "rl_lightning", "fit", *options]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._env)
        self.ledger.beat(self.trial, self.process.pid)
        self._beaten = self._looked = time.monotonic()
        self._reported = 0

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
        new = list(enumerate(curve))[self._reported :]
        for i, (_, value) in new:
            self.trial.report(value, len(self._scores) * _EVALUATIONS_PER_SEED + i)
        self._reported += len(new)
        late = bool(new) and (curve[-1][0] >= _SAFE_SHARE * budget if budget else len(curve) > 2)
        return late and not self.plan.given.no_pruning and self.trial.should_prune()

    def advance(self, stopping: bool) -> None:
        """Look at the process, and act on what it did since."""
        status, now = self.process.poll(), time.monotonic()
        if status is None:
            if now - self._beaten > BEAT_SECONDS:
                self.ledger.beat(self.trial, self.process.pid)
                self._beaten = now
            if self.plan.space and not self._pruned and now - self._looked > _SECONDS_BETWEEN_LOOKS:
                self._looked, self._pruned = now, self._report()
            if (stopping or self._pruned) and not self._told_to_stop:
                self.process.terminate()  # it finishes its round and saves
                self._told_to_stop = True
        elif self._pruned:
            self._close(TrialState.PRUNED, f"pruned at step {self._curve()[1][-1][0]:,}")
        elif status == 0:
            self._after_a_run(stopping)
        elif stopping:
            self._close(TrialState.FAIL, "stopped")
        else:
            lines = (self._folder / LOG).read_text(errors="replace").strip().splitlines() or [""]
            self._fail(f"signal {-status}" if status < 0 else lines[-1].removeprefix("rl-lightning: error: "))

    def _after_a_run(self, stopping: bool) -> None:
        metric, curve, _ = self._curve()
        if not curve:
            self._fail(f"it logged no {metric}")
            return
        if self.plan.space:
            self._report()
        self._scores.append(curve[-1][1])
        if len(self._scores) == len(self._seeds):
            score = float(interquartile_mean(self._scores))
            self._close(TrialState.COMPLETE, f"{metric} {score:.6g}", score)
        elif stopping:
            self._close(TrialState.FAIL, "stopped")
        else:
            self._start()

    def _fail(self, reason: str) -> None:
        self.ledger.close(self.trial, TrialState.FAIL, failure=reason[:500])
        self.outcome = f"failed: {reason:.300} (see {shown(self._folder / LOG)})"

    def _close(self, state: TrialState, outcome: str, value: float | None = None) -> None:
        self.ledger.close(self.trial, state, value)
        self.outcome = outcome
