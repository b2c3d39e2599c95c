"""Contenders in processes of their own, which run one at a time, in short turns."""

import os
import subprocess
import time
from collections.abc import Iterable

from benchmarks import contenders
from benchmarks.common import ONE_THREAD, Finished


class Contender:
    """A process that uses a `Stopwatch` with turns. It has a `result` once it has ended well."""

    def __init__(self, command: list[str], env: dict[str, str]) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.started, self.output, self.waits, self.result = time.time(), "", False, None
        self.process = subprocess.Popen(command, env=os.environ | ONE_THREAD | env, **pipes)

    def run_until_it_waits(self) -> "Contender":
        if self.waits and self.process.poll() is None:
            print(file=self.process.stdin, flush=True)
        self.waits = False
        for line in self.process.stdout:
            if line.strip() == contenders.WAITING:
                self.waits = True
                return self
            self.output += line
        if not self.process.wait():
            self.result = Finished(self.output, 0, 0, 0).result
            self.result["start_up_seconds"] = self.result.pop("first_step_at") - self.started
        return self


def take_turns(warm: Iterable[Contender]) -> None:
    """Until all have ended."""
    waiting = list(warm)
    while waiting := [each for each in waiting if each.waits]:
        for each in waiting:
            each.run_until_it_waits()
