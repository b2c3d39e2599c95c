"""How a checkpoint gets into its file: whole or not at all, and without training waiting for the disk."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO

from rl_lightning.core.store import archive, checkpoints
from rl_lightning.errors import CheckpointError
from rl_lightning.files import Draft, FilePath, locate, remove
from rl_lightning.state import State


class AtomicCheckpointIO(TorchCheckpointIO):
    """Streams to a sibling file and renames it. An earlier checkpoint goes only once the disk has the new one.

    Waiting for the disk is most of a save's time, so a thread does that, and all that must come after it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.opened: dict[str, State] = {}  # by their paths, checkpoints that the next load need not read again
        self._may_come_late = False
        self._thread: ThreadPoolExecutor | None = None
        self._pending: list[tuple[str, Future[None]]] = []

    def __reduce__(self) -> Any:
        return type(self), ()

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Within it, a save returns before its file has its name. `wait` ends that."""
        self._may_come_late = True
        try:
            yield
        finally:
            self._may_come_late = False

    def save_checkpoint(self, checkpoint: State, path: FilePath, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("storage_options is not supported. Give a store's options through fsspec's configuration.")
        draft = Draft(target := locate(path), CheckpointError)
        self.wait(str(target))
        with draft.writing() as file:
            archive.write(checkpoint, file)
        if isinstance(target, Path):
            checkpoints.unmap(target)
        if self._may_come_late:
            self._later(str(target), draft.sync, draft.rename)
        elif isinstance(target, Path) and not target.exists() and os.name == "posix":  # where an open file can move
            draft.rename()
            self._later(str(target), draft.sync)
        else:
            draft.sync()
            draft.rename()

    def remove_checkpoint(self, path: FilePath) -> None:
        if isinstance(target := locate(path), Path):
            checkpoints.unmap(target)
        earlier = [future for _, future in self._pending]
        self._later(str(target), *(future.result for future in earlier), lambda: remove(target))
        if not earlier:
            self.wait()

    def load_checkpoint(self, path: FilePath, map_location: Any = None, weights_only: bool | None = None) -> State:
        self.wait()
        return self.opened.pop(str(path), None) or checkpoints.read_any(path, weights_only is not False)

    def _later(self, name: str, *steps: Callable[[], None]) -> None:
        def take_steps() -> None:
            for step in steps:
                step()

        self._thread = self._thread or ThreadPoolExecutor(1, "checkpoints")
        self._pending.append((name, self._thread.submit(take_steps)))

    def wait(self, name: str | None = None) -> None:
        """Wait until one file, or every file, is settled. Raises what has gone wrong in the background."""
        due = [future for each, future in self._pending if name in (None, each) or future.done()]
        self._pending = [entry for entry in self._pending if entry[1] not in due]
        for error in filter(None, [future.exception() for future in due]):
            raise error

    def teardown(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()
        self._thread = None
        self.wait()
