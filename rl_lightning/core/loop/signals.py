"""Ctrl-C and SIGTERM set a flag, which the ranks agree on once a round.

Lightning's own handler saves nothing, and broadcasts while another rank may be in an all-reduce, so that both hang.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 0.5  # launchers pass a signal on to a process that has had it already


class Interrupted(SystemExit):
    """Ends the process after a signal, once the run is saved."""


class StopRequests:
    """Catches both signals between `listen` and `release`. A second Ctrl-C stops at once."""

    listening: "StopRequests | None" = None  # the one that is told of signals through a socket

    def __init__(self) -> None:
        self.received = 0
        self._undo = ExitStack()

    def listen(self, insisted: Callable[[], None] | None = None) -> None:
        """`insisted` is called at a second SIGTERM, in a thread, since the main one may be stuck in native code."""
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                before = signal.signal(number, self.note)
                self._undo.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
            if insisted is not None:
                self._overhear(insisted)

    def note(self, number: int, frame: FrameType | None = None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number if self.received in (0, *_SIGNALS) else self.received  # a call to requeue stands

    def _overhear(self, insisted: Callable[[], None]) -> None:
        def count() -> None:
            first = None
            while number := heard.recv(1)[0]:
                if number == signal.SIGTERM and time.monotonic() - (first := first or time.monotonic()) > _ECHO_SECONDS:
                    insisted()

        heard, told = map(self._undo.enter_context, socket.socketpair())
        told.setblocking(False)
        thread = threading.Thread(target=count, name="signals", daemon=True)
        thread.start()
        self._undo.callback(thread.join)
        self._undo.callback(told.send, b"\0")
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(told.fileno(), warn_on_full_buffer=False))
        self._undo.callback(setattr, StopRequests, "listening", None)
        StopRequests.listening = self

    def release(self) -> None:
        self._undo.close()


def _keep_signals_to_itself() -> None:
    """A forked worker's signals must not count as the trainer's."""
    if StopRequests.listening is not None:
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_signals_to_itself)
