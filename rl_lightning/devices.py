"""Moving data between RAM and a device, so that the host waits as seldom as it can.

An upload from pinned memory waits for nothing. A download always waits, so whatever is to be read is read together.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

CPU = torch.device("cpu")  # comparing devices takes a tenth of the time of reading their `type`
_ALIGNMENT = 64  # compiled kernels assume that their inputs are aligned
_MOST_PINNED_BYTES = 2**26  # of one upload, since torch never gives pinned memory back


@functools.cache
def _pins(device: torch.device) -> bool:
    """Apple's MPS shares the host's memory, and has no need of it."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and device.type == accelerator.type != "mps"


def upload(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """The tensors on a device other than the CPU. Those from RAM travel in one message, and may be changed at once."""
    sent = [tensor for tensor in tensors if tensor.is_cpu and not tensor.requires_grad]
    starts = [0, *itertools.accumulate(-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in sent)]
    if not _pins(device) or not 0 < starts[-1] <= _MOST_PINNED_BYTES:
        return [tensor.to(device) for tensor in tensors]
    message = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=True)
    for tensor, start in zip(sent, starts, strict=False):
        _within(message, start, tensor).copy_(tensor)
    message = message.to(device, non_blocking=True)
    arrived = {id(tensor): _within(message, start, tensor) for tensor, start in zip(sent, starts, strict=False)}
    return [arrived[id(tensor)] if id(tensor) in arrived else tensor.to(device) for tensor in tensors]


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors in RAM, after one wait. Those that are there already are not copied."""
    # The widest elements come first, so that every tensor starts at a multiple of its element's size.
    sent = sorted((tensor for tensor in tensors if not tensor.is_cpu), key=Tensor.element_size, reverse=True)
    if not sent:
        return list(tensors)
    parts = [tensor.detach().contiguous().view(-1).as_strided([tensor.numel()], [1]) for tensor in sent]
    message = torch.cat([part.view(torch.uint8).to(parts[0].device) for part in parts]).cpu()
    starts = itertools.accumulate((tensor.nbytes for tensor in sent), initial=0)
    arrived = {id(tensor): _within(message, start, tensor) for tensor, start in zip(sent, starts, strict=False)}
    return [arrived.get(id(tensor), tensor) for tensor in tensors]


def _within(message: Tensor, start: int, like: Tensor) -> Tensor:
    # As `data`, it has a version of its own, so autograd does not take a change of one part for a change of all.
    return message[start : start + like.nbytes].view(like.dtype).view(like.shape).data


class Reader(Protocol):
    """A part that leaves results on the device until they are needed."""

    def unread(self) -> list[Tensor]: ...
    def take_in(self, arrived: list[Tensor]) -> None: ...


def read_together(*readers: Reader) -> None:
    """Hand each reader in turn what it has left unread, after one wait for all of it."""
    if wanted := [(reader, tensors) for reader in readers if (tensors := reader.unread())]:
        arrived = iter(download([tensor for _, tensors in wanted for tensor in tensors]))
        for reader, tensors in wanted:
            reader.take_in([next(arrived) for _ in tensors])


def constant(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A small array that never changes, as a tensor. It is sent to a device once, and never by a kernel."""
    if device == CPU:
        return torch.as_tensor(array, dtype=dtype)
    return _kept(array.tobytes(), array.dtype, array.shape, device, dtype)


@functools.lru_cache(256)
def _kept(data: bytes, kind: np.dtype, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    with _disable_current_modes(), torch.inference_mode(False):  # a real tensor, also while a graph is recorded
        return torch.tensor(np.frombuffer(data, kind).reshape(shape), dtype=dtype).to(device)


def free_bytes(device: torch.device) -> int:
    """What this process can still allocate on a device."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached
