"""Ctrl-C and SIGTERM set a flag, which the ranks agree on once a round.

Lightning's own handler saves nothing, and broadcasts while another rank may be in an all-reduce, so that both hang.
"""

import signal
import threading
from collections.abc import Callable
from types import FrameType

import numpy as np

from rl_lightning.ranks import Ranks

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(SystemExit):
    """Ends the process after a signal, once the run is saved."""


class StopRequests:
    """Catches both signals between `listen` and `release`. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received = 0
        self._before: dict[int, Callable[[int, FrameType | None], None] | int | None] = {}

    def listen(self) -> None:
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in _SIGNALS}

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number

    def agreed(self, ranks: Ranks) -> int:
        """The number of a signal that some rank received, or 0."""
        if ranks.size == 1:
            return self.received
        return int(ranks.total(np.where(np.arange(ranks.size) == ranks.rank, self.received, 0)).max())

    def release(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._before = {}
