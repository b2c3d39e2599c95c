"""Under `ddp_fork` and `ddp_spawn` the command's own process only waits. It passes signals down, and the outcome up."""

import re
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lightning.pytorch import Trainer
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from rl_lightning import errors
from rl_lightning.core.loop import lightning_internals, slurm


@contextmanager
def waiting_for_workers(trainer: Trainer) -> Iterator[None]:
    received: list[int] = []

    def pass_on(number: int, frame: Any) -> None:
        received.append(number)
        launcher: Any = trainer.strategy.launcher
        if not launcher.procs:  # before they start, or in one that does not train yet
            sys.exit(128 + number)
        launcher.kill(signal.SIGTERM if number == signal.SIGINT else number)  # a terminal's Ctrl-C has reached them

    if not lightning_internals.starts_workers(trainer):
        yield
        return
    with ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM, *([signal.SIGUSR1] if slurm.job_id() else [])):
            with suppress(ValueError):  # outside the main thread
                undo.callback(signal.signal, number, signal.signal(number, pass_on))
        try:
            yield
        except ProcessExitedException as error:
            if received or error.exit_code > 128:
                sys.exit(128 + received[0] if received else error.exit_code)
            raise errors.TrainingError(f"Rank {error.error_index} died with status {error.exit_code}.") from None
        except ProcessRaisedException as error:
            if own := re.findall(r"^rl_lightning\.[\w.]+\.(\w+): (.*)", str(error), re.MULTILINE):
                raise getattr(errors, own[-1][0], errors.Error)(own[-1][1]) from None
            raise
