"""Between a `fit` command that has been checked and its Trainer: the folder, the loggers and the checkpoint."""

import os

from lightning.pytorch import Callback, LightningModule, Trainer

from rl_lightning.cli import trackers
from rl_lightning.cli.arguments import Request
from rl_lightning.cli.folders import Folder, stamp_of
from rl_lightning.cli.run_folder import RunFolder
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.loop import lifecycle
from rl_lightning.core.loop.lightning_internals import starts_workers
from rl_lightning.core.loop.run import run_of
from rl_lightning.core.loop.slurm import JobNote
from rl_lightning.errors import Error
from rl_lightning.files import address_of, entries


class StartAgain(Exception):
    """The run is further than the command knew. The arguments are options to add."""


def launched_processes() -> int:
    """How many copies of this command torchrun or srun started."""
    return int(os.environ.get("WORLD_SIZE" if "TORCHELASTIC_RUN_ID" in os.environ else "SLURM_STEP_NUM_TASKS", 1))


class Agreement(Callback):
    """A launcher's ranks each read the checkpoint, and rank 0 takes the folder. They stop or start again as one."""

    has_retried = False

    def __init__(self) -> None:
        self.objection: Exception | None = None  # rank 0's

    def setup(self, trainer: Trainer, agent: LightningModule, stage: str) -> None:
        own = run_of(agent).num_timesteps
        objection, steps = trainer.strategy.broadcast((self.objection, own))
        if objection is not None:
            raise objection
        if trainer.strategy.reduce_boolean_decision(own != steps, all=False) and not Agreement.has_retried:
            Agreement.has_retried = True  # if they still differ, the run refuses them
            raise StartAgain


class Start:
    def __init__(self, request: Request, root: str, run_folder: str | None, ckpt_path: str | None) -> None:
        """Without a `run_folder`, a job that SLURM starts again has only its note to find its run by."""
        self._request, self._root, self._steps = request, address_of(root), 0
        self.agreement = Agreement()
        self._note = None if run_folder else JobNote(root, request.given)
        last = self._note and self._note.read()
        if last and last != address_of(ckpt_path or ".") and stamp_of(last) is not None:
            raise StartAgain(f"--ckpt_path={last}")

    def open_folder(self, folder: RunFolder, ckpt_path: str | None, chosen: str | None, steps: int) -> bool:
        """Returns whether it could. If not, the `agreement` raises the reason on every rank, or else this does."""
        try:
            self._open_folder(folder, ckpt_path, chosen, steps)
        except (Error, StartAgain) as error:
            if launched_processes() == 1:
                raise
            self.agreement.objection = error
        return self.agreement.objection is None

    def _open_folder(self, folder: RunFolder, ckpt_path: str | None, chosen: str | None, steps: int) -> None:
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
            purge = self._steps + 1 if leads and entries(folder.place.path, "events.*") else None
            trainer.loggers = [trackers.board_in(folder.place.address, purge), *trainer.loggers]

    def hand_over(self, trainer: Trainer, agent: Agent, ckpt_path: str | None) -> None:
        """Leave the checkpoint to the Trainer, which then need not read it again, and keep none of it mapped."""
        if launched_processes() > 1:
            vars(trainer)["callbacks"].insert(0, self.agreement)
        if ckpt_path and self._request.checkpoint is not None:
            if (plugin := lifecycle.save_atomically(trainer)) and not starts_workers(trainer):
                plugin.opened[ckpt_path] = self._request.checkpoint
            self._request.checkpoint = None
            agent.run.drop_saved()
