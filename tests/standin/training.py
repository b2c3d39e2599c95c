"""Trainers on the stand-in: alone, or as rank 0 of two, where the other rank is an echo of this one."""

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment

from tests import helpers
from tests.standin.device import DEVICE, NAME, in_ram, tell


class Accelerator(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        assert device == DEVICE


class Echo(dist.ProcessGroup):
    """Like NCCL, it takes only tensors of the device, and does not make the host wait."""

    def _sent(self, *tensors):
        if any(tensor.device != DEVICE for tensor in tensors):
            raise RuntimeError("No backend type associated with device type cpu")
        tell("collective")
        (done := torch.futures.Future()).set_result(None)
        return torch._C._distributed_c10d._create_work_from_future(done)

    def allreduce(self, tensors, options=None):
        for tensor in tensors if options is None or options.reduceOp == dist.ReduceOp.SUM else ():
            in_ram(tensor).mul_(2)
        return self._sent(*tensors)

    def allgather(self, outputs, inputs, options=None):
        for output in outputs[0]:
            in_ram(output).copy_(in_ram(inputs[0]))
        return self._sent(*outputs[0], *inputs)

    gather = allgather

    def broadcast(self, tensors, options=None):
        return self._sent(*tensors)

    def send(self, tensors, rank, tag):
        self.last_sent = in_ram(tensors[0]).clone()
        return self._sent(*tensors)

    def recv(self, tensors, rank, tag):
        in_ram(tensors[0]).copy_(self.last_sent)
        return self._sent(*tensors)

    def barrier(self, opts=None):
        return self._sent()

    def getBackendName(self):
        return "echo"


class AlreadyLaunched(LightningEnvironment):
    creates_processes_externally = True


class TwoRanks(pl.strategies.DDPStrategy):
    def setup_environment(self):
        dist.init_process_group("echo", store=dist.HashStore(), rank=0, world_size=2)
        super().setup_environment()

    def _setup_model(self, model):  # Lightning's own asks for a CUDA stream
        return torch.nn.parallel.DistributedDataParallel(model, device_ids=[DEVICE], **self._ddp_kwargs)


dist.Backend.register_backend("echo", lambda store, rank, size, timeout: Echo(rank, size), devices=[NAME])
dist.distributed_c10d._get_object_coll_device = lambda group=None: NAME  # where NCCL puts pickled objects


def on_device(ranks=1):
    """Options for a Trainer."""
    if ranks == 1:
        strategy = pl.strategies.SingleDeviceStrategy(DEVICE, Accelerator())
    else:
        strategy = TwoRanks(Accelerator(), [DEVICE] * 2, AlreadyLaunched(), process_group_backend="echo")
    return {"accelerator": "auto", "devices": ranks, "strategy": strategy}


def fit(agent, ckpt_path=None, ranks=1, **options):
    try:
        return helpers.fit(agent, ckpt_path, **on_device(ranks), **options)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
