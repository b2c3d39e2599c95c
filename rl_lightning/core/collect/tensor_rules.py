"""Steps a batch of a `TensorEnv`'s episodes, restarts those that end, and checks what its methods return.

Nothing here reads a tensor's values, so all of it can be compiled, and none of it waits for a device.
"""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete, Space
from torch import Tensor

from rl_lightning.batch import Batch, Tree, map_leaves, named_leaves
from rl_lightning.core.collect.reading import Misread
from rl_lightning.devices import constant
from rl_lightning.envs.tensor import TensorEnv
from rl_lightning.networks import nesting
from rl_lightning.networks.actions import actions_of
from rl_lightning.networks.observations import Observations


def _described(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_described(item)}" for key, item in value.items()) + "}"
    return f"a {value.dtype} tensor {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def shaped(value: Any, shape: tuple[int, ...], dtype: torch.dtype, what: str) -> Tensor:
    """The value, if it differs only in dimensions of length 1, and in a dtype that can be converted without loss."""
    if isinstance(value, Tensor) and (value.dtype == dtype or torch.can_cast(value.dtype, dtype)):
        if value.shape == shape:
            return value.to(dtype)
        if [size for size in value.shape if size != 1] == [size for size in shape if size != 1]:
            return value.reshape(shape).to(dtype)
    raise Misread(f"{_described(value)} as {what}", f"Return a {dtype} tensor {list(shape)}.")


def chosen(rows: Tensor, there: Tensor, elsewhere: Tensor) -> Tensor:
    """`torch.where`, with one flag for each row."""
    return torch.where(rows.view(-1, *[1] * (there.ndim - 1)), there, elsewhere)


def joined(batches: list[Batch]) -> Batch:
    """`Batch.join` for tensors."""
    return Batch(named_leaves(map_leaves(lambda *parts: torch.cat(parts), *batches)))


class TensorRules:
    """Running episodes are a `Batch` of `state`, `seen` (the observation), `lengths` and any `legal` (the mask)."""

    def __init__(self, observation_space: Space, action_space: Space, limit: int | None) -> None:
        self.limit, self.observations = limit, Observations(observation_space)
        self._choices = actions_of(action_space).choices
        self._without_observation = f"Write a method observation(state) that returns a batch of {observation_space}."
        examples = named_leaves(self.observations.zeros(0))
        self._dtypes = {key: torch.from_numpy(example).dtype for key, example in examples.items()}

    def seen(self, raw: Any, n: int, remedy: str) -> Tree[Tensor]:
        """A copy of `n` observations in the library's form, since the environment may change them in place."""
        leaves = self.observations.leaves
        if not (given := nesting.flatten(raw)).keys() >= leaves.keys():
            raise Misread(f"{_described(raw)} as its observation", remedy)
        seen = {
            key: shaped(given[key], (n, *leaf.shape), self._dtypes[key], f"its observation {key}".strip()).clone()
            for key, leaf in leaves.items()
        }
        return seen if self.observations.nested else seen[""]

    def mask(self, raw: Any, n: int) -> Tensor | None:
        if self._choices is None or raw is None:
            return None
        return shaped(raw, (n, self._choices.options), torch.bool, "its action mask").clone()

    def _look(self, env: TensorEnv, state: Tree[Tensor], n: int) -> Batch:
        episodes = Batch(state=state, seen=self.seen(env.observation(state), n, self._without_observation))
        return episodes if (legal := self.legal(env, state, n)) is None else Batch(episodes, legal=legal)

    def legal(self, env: TensorEnv, state: Tree[Tensor], n: int) -> Tensor | None:
        return None if self._choices is None else self.mask(env.action_mask(state), n)

    def start(self, env: TensorEnv, n: int, device: torch.device) -> Batch:
        state = env.initial(n, device)
        if not all(isinstance(each, Tensor) and each.shape[:1] == (n,) for each in named_leaves(state).values()):
            raise Misread(f"{_described(state)} from initial", f"Return a tensor [{n}, ...], or a dictionary of them.")
        episodes = self._look(env, dict(state) if isinstance(state, dict) else state, n)
        return Batch(episodes, lengths=torch.zeros(n, dtype=torch.int64, device=device))

    def advance(self, env: TensorEnv, episodes: Batch, action: Any, fresh: Batch) -> tuple[Batch, Batch]:
        """The episodes after one step, with the `fresh` ones in place of those that ended; and the step's outcome."""
        n, before = len(episodes["lengths"]), episodes["state"]
        result = env.transition(dict(before) if isinstance(before, dict) else before, action)
        if not isinstance(result, tuple) or len(result) != 3:
            raise Misread(f"{_described(result)} from transition", "Return (state, reward, terminated).")
        state, reward, terminated = result
        forms = [
            {key: isinstance(each, Tensor) and (each.shape, each.dtype) for key, each in named_leaves(one).items()}
            for one in (state, fresh["state"])
        ]
        if forms[0] != forms[1]:
            remedy = f"Keep the keys, shapes and dtypes that initial gives: {_described(fresh['state'])}."
            raise Misread(f"{_described(state)} as its next state", remedy)
        after = Batch(self._look(env, state, n), lengths=episodes["lengths"] + 1)
        if ("legal" in after) != ("legal" in fresh):
            raise Misread("an action mask for some states only", "Return one from every call of action_mask.")
        terminated = shaped(terminated, (n,), torch.bool, "terminated").clone()
        truncated = torch.zeros_like(terminated) if self.limit is None else after["lengths"] >= self.limit
        outcome = Batch(after, terminated=terminated, truncated=truncated)
        outcome["reward"] = shaped(reward, (n,), torch.float32, "its reward").clone()
        if (success := env.success(state)) is not None:
            outcome["success"] = shaped(success, (n,), torch.bool, "success")
        done = terminated | truncated

        def pick(_: Tensor, first: Tensor, following: Tensor) -> Tensor:  # `episodes` gives the order of the keys
            return chosen(done, first, following)

        return Batch(named_leaves(map_leaves(pick, episodes, fresh, after))), outcome

    def padded(self, legal: Tensor) -> Tensor:
        """A mask in the library's form. A choice that has no legal option, after an episode's end, allows all."""
        assert self._choices is not None
        exists = self._choices.exists
        if exists.all():
            mask = legal.reshape(-1, *exists.shape)
            return mask | ~self.leaves_a_choice(legal).view(-1, *[1] * exists.ndim)
        columns = constant(np.cumsum(exists).reshape(exists.shape) - 1, legal.device)
        mask = legal[:, columns] | ~self.leaves_a_choice(legal).view(-1, 1, 1)
        return mask & constant(exists, legal.device)

    def leaves_a_choice(self, legal: Tensor) -> Tensor:
        assert self._choices is not None
        parts = legal.split(self._choices.sizes.ravel().tolist(), 1)
        return torch.stack([part.any(1) for part in parts]).all(0)

    def within_space(self, seen: Tree[Tensor]) -> Tree[Tensor]:
        """With each discrete entry at its nearest value, so that a network can read it until the fault is told."""
        entries = dict(named_leaves(seen))
        for key, leaf in self.observations.leaves.items():
            if isinstance(leaf, Discrete | MultiDiscrete):
                bounds = leaf.start, leaf.start + (leaf.n if isinstance(leaf, Discrete) else leaf.nvec) - 1
                low, high = (constant(np.asarray(each), entries[key].device) for each in bounds)
                entries[key] = entries[key].clamp(low, high).to(entries[key].dtype)
        return entries if self.observations.nested else entries[""]

    def sound(self, seen: Tree[Tensor]) -> Tensor:
        """For each observation, whether it is finite and, where its space is discrete, within that."""
        pairs = zip(named_leaves(seen).values(), named_leaves(self.within_space(seen)).values(), strict=True)
        tests = [(own.isfinite() if own is kept else own == kept).reshape(len(own), -1).all(1) for own, kept in pairs]
        return torch.stack(tests).all(0)
