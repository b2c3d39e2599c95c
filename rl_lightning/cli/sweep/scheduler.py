"""Keeps a sweep's jobs busy, stops them on a signal, and sums up."""

import shlex
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from optuna.trial import TrialState

from rl_lightning.cli.report import comparison, page
from rl_lightning.cli.report.tables import printable
from rl_lightning.cli.sweep.job import Job, folders_of
from rl_lightning.cli.sweep.ledger import Ledger
from rl_lightning.cli.sweep.plan import Plan
from rl_lightning.core.loop.signals import StopRequests
from rl_lightning.errors import SettingError, TrainingError
from rl_lightning.files import shown

_WORDS = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


def _work(ledger: Ledger) -> int:
    """Run trials until none is left. Returns the number of a signal that ended it early, or 0."""
    plan, requests = ledger.plan, StopRequests()
    jobs: dict[int, Job] = {}
    gpus, more = plan.given.gpus or [None], True
    requests.listen()
    try:
        while jobs or (more and not requests.received):
            free = [slot for slot in range(plan.jobs) if slot not in jobs]
            if free and more and not requests.received:
                if more := (trial := ledger.claim()) is not None:
                    jobs[free[0]] = Job(ledger, trial, gpus[free[0] % len(gpus)])
                continue
            time.sleep(0.2)
            for slot, job in list(jobs.items()):
                job.advance(stopping=bool(requests.received))
                if job.outcome is not None:
                    del jobs[slot]
                    done, more = sum(trial.state in _WORDS for trial in ledger.outcomes().values()), True
                    settings = f" ({plan.label(job.point)})" if plan.space else ""
                    print(printable(f"[{done}/{ledger.size}] {job.key}{settings}: {job.outcome}"), flush=True)
    finally:
        requests.release()
        for job in jobs.values():
            job.process.kill()
    return requests.received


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
        best = max(finished, key=lambda trial: trial.values[0])
        options = shlex.join(f"--{name}={value}" for name, value in best.user_attrs["point"].items())
        print(printable(f"Best: {best.user_attrs['key']}, with {best.values[0]:.6g}: {options}"))
        print("A best of many is partly luck. Train it on other seeds before you report it.")
    if counts["failed"] and not (plan.space and finished):
        again = "" if plan.space else " The same command tries them again."
        raise TrainingError(f"{counts['failed']} of {ledger.size} trials failed.{again}")


def sweep(plan: Plan) -> None:
    """Run what is left of a sweep, and report on it."""
    plan.check()
    try:
        plan.folder.mkdir(parents=True, exist_ok=True)
        ledger = Ledger(plan)
    except OSError as error:
        raise SettingError(f"Cannot write to {plan.folder}: {error.strerror}.") from None
    except SettingError:
        with suppress(OSError):
            plan.folder.rmdir()  # only if it is empty
        raise
    folder = shown(plan.folder)
    print(f"Sweep {plan.name}: {ledger.size} trial(s), {plan.jobs} at a time, in {folder}")
    print(f"Curves: tensorboard --logdir {shlex.quote(folder)}", flush=True)
    if number := _work(ledger):
        print("Stopped. The same command resumes from here.")
        sys.exit(128 + number)
    _sum_up(ledger)
