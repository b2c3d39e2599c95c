"""Between a `fit` command that has been checked and its Trainer: the folder, the loggers and the checkpoint."""

import os

from lightning.pytorch import Trainer

from rl_lightning.cli import trackers
from rl_lightning.cli.arguments import Request
from rl_lightning.cli.folders import Folder, stamp_of
from rl_lightning.cli.run_folder import RunFolder
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.loop import lifecycle
from rl_lightning.core.loop.lightning_internals import starts_workers
from rl_lightning.core.loop.slurm import JobNote
from rl_lightning.files import address_of


class StartAgain(Exception):
    """The run is further than the command knew. The arguments are options to add."""


class Start:
    def __init__(self, request: Request, root: str, run_folder: str | None, ckpt_path: str | None) -> None:
        """Without a `run_folder`, a job that SLURM starts again has only its note to find its run by."""
        self._request, self._root, self._steps = request, address_of(root), 0
        self._note = None if run_folder else JobNote(root, request.given)
        last = self._note and self._note.read()
        if last and last != address_of(ckpt_path or ".") and stamp_of(last) is not None:
            raise StartAgain(f"--ckpt_path={last}")

    def open_folder(self, folder: RunFolder, ckpt_path: str | None, chosen: str | None, steps: int) -> None:
        """Take the `chosen` folder, or the checkpoint's own, or a new one. The run is at `steps`."""
        old = Folder.to_continue(ckpt_path, steps) if ckpt_path and not chosen else None
        if old and "trainer.default_root_dir" in self._request.typed:
            old = (
                old
                if os.path.realpath(old.address).startswith(os.path.join(os.path.realpath(self._root), ""))
                else None
            )
        folder.place = place = Folder(chosen) if chosen else old or Folder.claim(self._root)
        place.open(resumes=old is not None)
        last = place.checkpoint("last")
        if (chosen or last == ckpt_path) and stamp_of(last) not in (None, self._request.stamp):
            raise StartAgain  # the folder's last holder saved after this command had looked
        if self._note is not None and last != ckpt_path:
            self._note.write(last, requeued=False)
        folder.note, self._steps = self._note, steps

    def add_loggers(self, trainer: Trainer, folder: RunFolder, leads: bool, board: bool) -> None:
        """Every rank gets TensorBoard's, since some callbacks insist on a logger. Only the one that `leads` writes."""
        if leads and not folder.place.is_new:
            saved = (self._request.checkpoint or {}).get("callbacks", {}).get(folder.state_key, {})
            trackers.continue_runs(trainer.loggers, saved.get("run_ids", {}))
        if board:
            # purge_step hides what a killed run logged after its last checkpoint.
            purge = self._steps + 1 if leads and any(folder.place.path.glob("events.*")) else None
            trainer.loggers = [trackers.board_in(folder.place.address, purge), *trainer.loggers]

    def hand_over(self, trainer: Trainer, agent: Agent, ckpt_path: str | None) -> None:
        """Leave the checkpoint to the Trainer, which then need not read it again, and keep none of it mapped."""
        if ckpt_path and self._request.checkpoint is not None:
            if (plugin := lifecycle.save_atomically(trainer)) and not starts_workers(trainer):
                plugin.opened[ckpt_path] = self._request.checkpoint
            self._request.checkpoint = None
            agent.run.drop_saved()
