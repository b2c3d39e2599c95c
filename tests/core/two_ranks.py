"""Run as a program: two ranks save, fail in the middle of the second rank's part, and save through another plugin."""

import errno
from pathlib import Path
from unittest.mock import patch

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

import rl_lightning as rl
from rl_lightning.core.store import archive
from rl_lightning.ranks import Ranks
from tests import toys
from tests.conformance.cases import make
from tests.helpers import fit


class Saves(L.Callback):
    def on_train_end(self, trainer, agent):
        np.save(f"rank{trainer.global_rank}.npy", agent.memory.latest(agent.memory.count).observation)
        sizes, receive, gather = [], Ranks.receive, torch.distributed.gather_object

        def noted(ranks, size, *rest):
            sizes.append(size)
            return receive(ranks, size, *rest)

        def outline_only(value, *rest):
            assert not any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in archive.leaves(value))
            gather(value, *rest)

        with patch.object(Ranks, "receive", noted), patch.object(torch.distributed, "gather_object", outline_only):
            trainer.save_checkpoint("own.ckpt")
        assert max(sizes) == (4096 if trainer.is_global_zero else 1)
        before = Path("own.ckpt").read_bytes()
        if trainer.is_global_zero:
            sizes.clear()

            def between_pieces(ranks, size, *rest):
                found = receive(ranks, size, *rest)
                sizes.append(size)
                if sizes.count(4096) > 3:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return found

            with patch.object(Ranks, "receive", between_pieces), pytest.raises(rl.CheckpointError, match="No space"):
                trainer.save_checkpoint("own.ckpt")
            trainer.strategy.barrier()
        else:
            trainer.save_checkpoint("own.ckpt")
        assert Path("own.ckpt").read_bytes() == before
        trainer.strategy.checkpoint_io = TorchCheckpointIO()
        trainer.save_checkpoint("other.ckpt")
        print("saved by both", flush=True)


if __name__ == "__main__":
    archive._PIECE_BYTES = 4096
    fit(make("DQN", env=toys.Pictures, network=rl.networks.MLP), devices=2, strategy="ddp", callbacks=[Saves()])
