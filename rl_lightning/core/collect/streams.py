"""The process's global random streams: Python's, NumPy's and torch's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from rl_lightning.state import State

_CPU = torch.device("cpu")


def random_state(device: torch.device = _CPU) -> State:
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state(), "cuda": cuda}


def set_random_state(state: State, device: torch.device = _CPU) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.as_tensor(state["torch"]).cpu().clone())
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"].cpu().clone(), device)


def seed_streams(*entropy: int) -> None:
    """Start each stream anew, unrelated to the others and to a generator that is seeded with the same numbers."""
    python, numpy, pytorch = np.random.SeedSequence(entropy, spawn_key=(1,)).generate_state(3).tolist()
    random.seed(python)
    np.random.seed(numpy)
    torch.default_generator.manual_seed(pytorch)


@contextmanager
def isolated_randomness(device: torch.device = _CPU) -> Iterator[None]:
    """Put the streams back afterwards."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)
