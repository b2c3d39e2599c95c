"""The process's global random streams: Python's, NumPy's, and torch's for the CPU and for a device."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from rl_lightning.devices import CPU
from rl_lightning.state import State


def _in_use(device: torch.device) -> torch.device:
    """The agent's device, or beside the CPU one that a simulator may draw on."""
    accelerator = torch.accelerator.current_accelerator() if device.type == "cpu" else None
    started = accelerator is not None and getattr(torch.get_device_module(accelerator), "is_initialized", bool)()
    return accelerator if accelerator is not None and started else device


def random_state(device: torch.device = CPU) -> State:
    device = _in_use(device)
    own = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state(), **own}


def set_random_state(state: State, device: torch.device = CPU) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.as_tensor(state["torch"]).cpu().clone())
    if (own := state.get((device := _in_use(device)).type)) is not None:
        torch.get_device_module(device).set_rng_state(torch.as_tensor(own).cpu().clone(), device)


def seed_streams(*entropy: int) -> None:
    """Start each stream anew, unrelated to the others and to a generator that is seeded with the same numbers."""
    python, numpy, pytorch = np.random.SeedSequence(entropy, spawn_key=(1,)).generate_state(3).tolist()
    random.seed(python)
    np.random.seed(numpy)
    torch.default_generator.manual_seed(pytorch)


@contextmanager
def isolated_randomness(device: torch.device = CPU) -> Iterator[None]:
    """Put the streams back afterwards."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)
