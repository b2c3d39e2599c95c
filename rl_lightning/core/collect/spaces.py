"""Spaces in the plain form that checkpoints hold, so that a loaded agent acts without an environment."""

import numpy as np
from gymnasium import spaces

from rl_lightning.state import State


def describe_space(space: spaces.Space) -> State:
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "entries": [(key, describe_space(child)) for key, child in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "entries": [describe_space(child) for child in space]}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": space.n}
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": space.low, "high": space.high, "dtype": str(space.dtype)}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    assert isinstance(space, spaces.MultiDiscrete)
    return {"kind": "MultiDiscrete", "nvec": space.nvec, "start": space.start, "dtype": str(space.dtype)}


def build_space(plain: State) -> spaces.Space:
    kind = plain["kind"]
    if kind == "Dict":
        return spaces.Dict([(key, build_space(child)) for key, child in plain["entries"]])
    if kind == "Tuple":
        return spaces.Tuple(map(build_space, plain["entries"]))
    if kind == "MultiBinary":
        return spaces.MultiBinary(plain["n"])
    if kind == "Box":
        return spaces.Box(np.array(plain["low"]), np.array(plain["high"]), dtype=plain["dtype"])
    if kind == "Discrete":
        dtype = {} if plain["dtype"] == "int64" else {"dtype": plain["dtype"]}
        return spaces.Discrete(plain["n"], start=plain["start"], **dtype)
    return spaces.MultiDiscrete(np.array(plain["nvec"]), dtype=plain["dtype"], start=np.array(plain["start"]))


def interchangeable(first: spaces.Space, second: spaces.Space, bounds: bool) -> bool:
    """Whether a policy for one space works on the other. With `bounds`, those of a Box and a Dict's order count."""
    if isinstance(first, spaces.Dict) and isinstance(second, spaces.Dict):
        same_keys = list(first) == list(second) if bounds else first.keys() == second.keys()
        return same_keys and all(interchangeable(first[key], second[key], bounds) for key in first)
    if isinstance(first, spaces.Box) and isinstance(second, spaces.Box) and not bounds:
        return first.shape == second.shape and (first.dtype == np.uint8) == (second.dtype == np.uint8)
    return bool(first == second)


def lies_within(inner: spaces.Space, outer: spaces.Space) -> bool:
    """Whether each action of one Box or Discrete space is also one of another."""
    if isinstance(inner, spaces.Box) and isinstance(outer, spaces.Box) and inner.shape == outer.shape:
        low, high = (np.asarray(bound, inner.dtype) for bound in (outer.low, outer.high))
        return outer.dtype.kind == "f" and bool((inner.low >= low).all() and (inner.high <= high).all())
    if isinstance(inner, spaces.Discrete) and isinstance(outer, spaces.Discrete):
        return bool(inner.start >= outer.start and inner.start + inner.n <= outer.start + outer.n)
    return False
