"""Names an environment that hangs. A thread looks at the stack now and then, so a step costs nothing."""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import ClassVar

from rl_lightning.core.collect import boundary, environments, evaluation, foreign, vector
from rl_lightning.errors import warn
from rl_lightning.parts import is_spec

PATIENCE_SECONDS = 60.0
_LOOKS = 60  # within that time
_LOOKS_WHEN_STOPPING = 3
_CALLERS = {module.__name__ for module in (boundary, environments, foreign, vector)}  # of users' environments


def _stack(thread: int) -> list[FrameType]:
    """Innermost first."""
    top = sys._current_frames().get(thread)
    return [frame for frame, _ in traceback.walk_stack(top)] if top else []


def _call_in(stack: list[FrameType]) -> FrameType | None:
    return next((frame for frame in stack if frame.f_globals.get("__name__") in _CALLERS), None)


def _describe(stack: list[FrameType]) -> str:
    """The environment that a stack waits for, and where that is."""
    role = "evaluation" if any(frame.f_globals is vars(evaluation) for frame in stack) else "training"
    where, pipe = f"at {stack[0].f_code.co_filename}, line {stack[0].f_lineno}", None
    for frame in stack:
        owner, pipe = frame.f_locals.get("self"), pipe or frame.f_locals.get("pipe")
        if isinstance(owner, boundary.Boundary):
            return f"{owner._who} of {owner.task_name()}, {where}"
        if isinstance(owner, vector.PatientAsyncVectorEnv) and pipe in owner.parent_pipes:
            i, task = owner.parent_pipes.index(pipe), getattr(owner, "task", "the vector")
            return f"{role} environment {i} of {task}, in process {owner.processes[i].pid}"
        if isinstance(owner, foreign.ForeignCopies):
            return f"the {role} vector of {owner.name}, {where}"
        if isinstance(owner, environments.EnvSource):
            name = owner.env["class_path"] if is_spec(owner.env) else getattr(owner.env, "__name__", owner.env)
            return f"a new {name}, {where}"
    return f"a {role} environment, {where}"


class Watchdog:
    """Watches the thread that makes it, until `close`. It is less patient once the run is `stopping`."""

    running: ClassVar[list["Watchdog"]] = []  # only the newest speaks

    def __init__(self, stopping: Callable[[], bool] = bool) -> None:
        Watchdog.running.append(self)
        self._watched, self._stopping, self._over = threading.get_ident(), stopping, threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        call, since, looks, said = None, 0.0, 0, set[bool]()
        while not self._over.wait(PATIENCE_SECONDS / _LOOKS):
            found, stopping = _call_in(_stack(self._watched)), self._stopping()
            if found is None or found is not call or self is not Watchdog.running[-1]:
                call, since, looks, said = found, time.monotonic(), 0, set()
            looks += 1
            if looks > (_LOOKS_WHEN_STOPPING if stopping else _LOOKS) and stopping not in said:
                said.add(stopping)
                advice = " Ctrl-C twice, or SIGTERM twice, ends it without saving." if stopping else ""
                waited = time.monotonic() - since
                warn(f"The run has waited {waited:.0f} s for {self.suspect() or 'an environment'}.{advice}")

    def suspect(self) -> str:
        """The environment that the thread is in just now, if any."""
        stack = _stack(self._watched)
        return _describe(stack) if _call_in(stack) else ""

    def close(self) -> None:
        self._over.set()
        self._thread.join()
        Watchdog.running.remove(self)
