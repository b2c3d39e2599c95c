"""Keeps a sweep's jobs busy, stops them on a signal, and sums up."""

import shlex
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

from optuna.trial import TrialState

from rl_lightning.cli.report import comparison, page
from rl_lightning.cli.sweep.job import Job, folders_of
from rl_lightning.cli.sweep.ledger import Ledger
from rl_lightning.cli.sweep.owners import SILENCE_SECONDS
from rl_lightning.cli.sweep.plan import Plan
from rl_lightning.cli.sweep.storage import Unreachable
from rl_lightning.core.loop.signals import StopRequests
from rl_lightning.errors import SettingError, TrainingError, printable, say, warn
from rl_lightning.files import shown

_WORDS = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}
_SECONDS_BETWEEN_CLAIMS, _SECONDS_WITHOUT_STORAGE, _SECONDS_TO_GIVE_UP = 2, SILENCE_SECONDS / 2, 3600


class _Work:
    """Runs trials until all have ended, here or elsewhere: a command that is killed leaves its trials to the others."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.plan, self.requests = ledger, ledger.plan, StopRequests()
        self.jobs: dict[int, Job] = {}
        self._claim_at, self._waiting = 0.0, False

    def run(self) -> int:
        """Returns the number of a signal that ended it early, or 0."""
        storage, lost = self.ledger.storage, False
        self.requests.listen()
        try:
            while True:
                # Other commands will soon take this one for dead, so its runs must make way.
                if self.requests.received or storage.lost_seconds > _SECONDS_WITHOUT_STORAGE:
                    for job in self.jobs.values():
                        job.stop()
                try:
                    if self._step():
                        return self.requests.received
                except Unreachable as error:
                    if storage.lost_seconds > _SECONDS_TO_GIVE_UP:
                        raise TrainingError(f"{error} The same command resumes from here.") from None
                    if not lost:
                        warn(f"{error} The runs go on, and the sweep tries again.")
                    if self.requests.received and all(job.process.poll() is not None for job in self.jobs.values()):
                        return self.requests.received
                    time.sleep(_SECONDS_BETWEEN_CLAIMS)
                lost = bool(storage.lost_seconds)
        except KeyboardInterrupt:
            for job in self.jobs.values():
                job.process.kill()
            raise
        finally:
            self.requests.release()
            for job in self.jobs.values():
                job.stop()

    def _step(self) -> bool:
        """Returns whether nothing is left to do."""
        for slot, job in list(self.jobs.items()):
            if job.outcome is None:
                job.advance()
            if job.outcome is not None:
                done = sum(trial.state in _WORDS for trial in self.ledger.outcomes().values())
                settings = f" ({self.plan.label(job.point)})" if self.plan.space else ""
                say(printable(f"[{done}/{self.ledger.size}] {job.key}{settings}: {job.outcome}"))
                del self.jobs[slot]
                self._claim_at = 0
        free, gpus = [slot for slot in range(self.plan.jobs) if slot not in self.jobs], self.plan.given.gpus or [None]
        if free and not self.requests.received and time.monotonic() > self._claim_at:
            if trial := self.ledger.claim():
                self.jobs[free[0]] = Job(self.ledger, trial, gpus[free[0] % len(gpus)])
                return False
            if not self.jobs and not self._waits():
                return True
            self._claim_at = time.monotonic() + _SECONDS_BETWEEN_CLAIMS
        time.sleep(0.2)
        return bool(self.requests.received) and not self.jobs

    def _waits(self) -> bool:
        count = 0 if self.plan.given.no_waiting else self.ledger.unfinished()
        if count and not self._waiting:
            say(f"Waiting for {count} trial(s) of other commands, to take over any that is abandoned.")
            self._waiting = True
        return bool(count)


def _sum_up(ledger: Ledger) -> None:
    plan, trials = ledger.plan, list(ledger.outcomes().values())
    counts = Counter(_WORDS.get(trial.state, "running elsewhere") for trial in trials)
    print(f"\nTrials: {', '.join(f'{count} {word}' for word, count in counts.items())}.\n")
    finished = sorted((trial for trial in trials if trial.state == TrialState.COMPLETE), key=lambda each: each.number)
    folders = [folder for trial in finished for folder in folders_of(plan.folder, trial.user_attrs)]
    if here := [folder for folder in folders if folder.is_dir()]:
        compared = comparison.compare([Path(shown(folder)) for folder in here], None, plan.given.threshold)
        if len(here) < len(folders):
            compared.notes.append(f"{len(folders) - len(here)} finished run(s) are not in this machine's folder.")
        failed = [trial.user_attrs for trial in trials if trial.state == TrialState.FAIL]
        compared.notes += [f"Left out: {each['key']} failed: {each['failure']}" for each in failed]
        page.publish(compared, page.check_outputs(plan.folder / "report.html", overwrite=True))
    if plan.space and finished:
        best = (max if plan.direction == "maximize" else min)(finished, key=lambda trial: trial.values[0])
        options = shlex.join(f"--{name}={value}" for name, value in best.user_attrs["point"].items())
        say(printable(f"Best: {best.user_attrs['key']}, with {best.values[0]:.6g}: {options}"))
        print("A best of many is partly luck. Train it on other seeds before you report it.")
    if counts["failed"] and not (plan.space and finished):
        again = "" if plan.space else " The same command tries them again."
        raise TrainingError(f"{counts['failed']} of {ledger.size} trials failed.{again}")


def sweep(plan: Plan) -> None:
    """Run what is left of a sweep, and report on it."""
    plan.check()
    try:
        ledger = Ledger(plan)
    except SettingError:
        with suppress(OSError):
            plan.folder.rmdir()  # only if it is empty
        raise
    folder = shown(plan.folder)
    say(f"Sweep {plan.name}: {ledger.size} trial(s), {plan.jobs} at a time, in {folder}")
    say(f"Curves: tensorboard --logdir {shlex.quote(folder)}")
    with closing(ledger.storage):
        if number := _Work(ledger).run():
            print("Stopped. The same command resumes from here.")
            sys.exit(128 + number)
        _sum_up(ledger)
