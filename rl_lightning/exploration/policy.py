"""A policy that looks its actions up in a table."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.batch import Mask, Observation, Rng, Tree, map_leaves, named_leaves
from rl_lightning.errors import SettingError
from rl_lightning.exploration.acting import NO_ACTION, Behaviour, choose_all
from rl_lightning.exploration.routes import NO_ROUTE, TIE, Route, steer_all
from rl_lightning.exploration.table import Table, key_weights
from rl_lightning.exploration.updates import Rule
from rl_lightning.kernels import new_stream
from rl_lightning.networks import Policy
from rl_lightning.networks.actions import DiscreteActions
from rl_lightning.networks.nesting import LeafSpace
from rl_lightning.state import State


def _bounds(space: LeafSpace) -> tuple[np.ndarray, np.ndarray]:
    """The lowest value and the range of each variable of an observation's entry."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.start), np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape).ravel(), np.full(space.shape, 2).ravel()
    ranges = space.high.ravel().astype(float) - space.low.ravel() + 1
    if space.dtype.kind == "f" or ranges.max() >= 2**31:
        raise SettingError(
            f"A table needs discrete observations, not {space!s:.200}. Discrete, MultiDiscrete, MultiBinary and "
            "bounded integer Box work, also inside Dict and Tuple; gymnasium.wrappers.DiscretizeObservation makes bins."
        )
    return space.low.ravel(), ranges


class TablePolicy(Policy):
    """Each agent takes its action of the highest value. Sampling breaks ties at random, and otherwise the first wins.

    A state's values are those in `kept` if it has any, and else those in `table`, which is the one that learns. Both
    are NumPy's, and so stay float64 on the CPU whatever the Trainer's precision and device. A `route` with
    waypoints acts in place of both.
    """

    actions: DiscreteActions

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().__init__(observation_space, action_space)
        bounds = zip(*map(_bounds, self.observations.leaves.values()), strict=True)
        self.lowest, self.ranges = (np.concatenate(each).astype(np.int64) for each in bounds)
        self.weights = key_weights(self.ranges.tolist())
        self.action_counts = self.actions.sizes.reshape(-1).copy()  # of each agent
        self.width = len(self.action_counts) * self.actions.width
        self.table, self.kept, self.nothing = (Table(self.width) for _ in range(3))
        self.route = NO_ROUTE

    def states(self, observation: Observation) -> np.ndarray:
        """[batch, variables], from observations in the library's form."""
        if isinstance(observation, dict):
            return np.concatenate([self.states(entry) for entry in observation.values()], axis=1)
        flat = observation if observation.ndim == 2 else observation.reshape(len(observation), -1)
        return np.ascontiguousarray(flat, np.int64)

    def keys(self, observation: Observation) -> np.ndarray:
        states = self.states(observation) - self.lowest
        if (outside := ((states < 0) | (states >= self.ranges)).any(1)).any():
            raise SettingError(f"The state {states[outside][0] + self.lowest} is outside {self.observations.space}.")
        return states @ self.weights

    def q_values(self, observation: Any) -> np.ndarray:
        """For a raw observation, [actions], or for a team [agents, actions]. A batch adds a first dimension."""
        observation, batched = self.observations.convert_checked(observation)
        rows = [self.kept[key] if key in self.kept else self.table[key] for key in self.keys(observation)]
        values = np.where(self.actions.exists, np.reshape(rows, (-1, *self.actions.exists.shape)), -np.inf)
        return values if batched else values[0]

    def choose(self, observation: Observation, action_mask: Mask, rng: Rng) -> np.ndarray:
        keys, nothing = self.keys(observation), self.nothing.rows
        masks = np.zeros((len(keys), 0), bool) if action_mask is None else action_mask.reshape(len(keys), -1)
        actions = np.full((len(keys), len(self.action_counts)), NO_ACTION)
        if len(self.route.states):
            states = (self.states(observation) - self.lowest).astype(np.int32)
            steer_all(self.route, self.action_counts, states, masks, actions)
            return actions.reshape(len(keys), *self.actions.sizes.shape)
        stream = np.zeros(0, np.uint64) if rng is None else new_stream(rng.bit_generator.random_raw())
        greedy = Behaviour(self.table.rows, nothing, self.kept.rows, nothing, Rule(self.action_counts, 0.0, 0.0), True)
        choose_all(greedy, keys, masks, actions, stream)
        return actions.reshape(len(keys), *self.actions.sizes.shape)

    def exportable(self) -> nn.Module:
        return Steering(self) if len(self.route.states) else Lookup(self)

    def forward(self, observation: Tree[Tensor], action_mask: Tensor | None = None) -> Tensor:
        """Deterministic actions, from tensors of raw values."""
        mask = None if action_mask is None else action_mask.numpy(force=True).astype(bool)
        action = self.choose(map_leaves(lambda entry: entry.numpy(force=True), observation), mask, None)
        return self.actions.to_env_tensor(torch.from_numpy(action))

    def merge_kept(self) -> None:
        for key, values in zip(*self.kept.state_dict().values(), strict=True):
            self.table[key] = values
        self.kept.clear()

    def get_extra_state(self) -> State:
        tables = {"table": self.table, "kept": self.kept}
        arrays = {name: table.state_dict() for name, table in tables.items()}
        arrays |= {"route": self.route.arrays()} if len(self.route.states) else {}
        return {name: map_leaves(torch.from_numpy, each) for name, each in arrays.items()}

    def set_extra_state(self, state: State) -> None:
        for name, table in (("table", self.table), ("kept", self.kept)):
            table.load_state_dict({key: tensor.numpy(force=True) for key, tensor in state[name].items()})
        self.route = Route.of({key: tensor.numpy(force=True) for key, tensor in state.get("route", {}).items()})


def _variables(observation: Tree[Tensor]) -> Tensor:
    return torch.cat([entry.reshape(entry.shape[0], -1).long() for entry in named_leaves(observation).values()], 1)


class Lookup(nn.Module):
    """A table's deterministic policy in torch, for export.

    It finds a state's row by bisection, which ONNX can express. A state that has none has values of 0.
    """

    def __init__(self, policy: TablePolicy) -> None:
        super().__init__()
        kept, table = policy.kept.state_dict(), policy.table.state_dict()
        keys, rows = np.unique(np.concatenate([kept["keys"], table["keys"]]), return_index=True)
        self.halvings, self.actions = len(keys).bit_length(), policy.actions
        spare = 2**self.halvings - len(keys)
        values = np.pad(np.concatenate([kept["values"], table["values"]])[rows], ((0, spare), (0, 0)))
        self.keys = torch.tensor(np.pad(keys, (0, spare), constant_values=np.iinfo(np.int64).max))
        self.values = torch.tensor(values).view(-1, *self.actions.exists.shape)
        self.lowest, self.weights, self.exists = map(torch.tensor, (policy.lowest, policy.weights, self.actions.exists))

    def forward(self, observation: Tree[Tensor], action_mask: Tensor | None = None) -> Tensor:
        terms = ((_variables(observation) - self.lowest) * self.weights).unbind(1)
        key = sum(terms[1:], terms[0])  # ONNX Runtime's reductions round large integers
        row = torch.zeros_like(key)
        for power in reversed(range(self.halvings)):
            row = torch.where(self.keys[row + 2**power] <= key, row + 2**power, row)
        values = self.values[torch.where(self.keys[row] == key, row, len(self.keys) - 1)]
        legal = self.exists if action_mask is None else action_mask
        return self.actions.to_env_tensor(values.masked_fill(~legal, -torch.inf).argmax(-1))


class Steering(nn.Module):
    """A policy that follows a route, in torch, for export."""

    def __init__(self, policy: TablePolicy) -> None:
        super().__init__()
        route, self.actions = policy.route, policy.actions
        self.states, self.stored = torch.tensor(route.states + policy.lowest), torch.tensor(route.actions)
        self.moves, self.weights = map(torch.tensor, route.effects)
        self.exists = torch.tensor(self.actions.exists)

    def forward(self, observation: Tree[Tensor], action_mask: Tensor | None = None) -> Tensor:
        state, last = _variables(observation).double(), len(self.states) - 1
        at = last - ((self.states - state[:, None]).square() * self.weights).sum(-1).flip(1).argmin(1)
        gains = (self.moves * (self.states[(at + 1).clamp(max=last)] - state)[:, None, None]).sum(-1)
        legal = self.exists if action_mask is None else action_mask
        gains = gains.masked_fill(~legal.reshape(-1, *self.moves.shape[:2]), -torch.inf)
        (best, chosen), stored = gains.max(-1), self.stored[at]
        as_good = gains.gather(-1, stored[..., None])[..., 0] >= best - TIE * best.clamp(min=1)
        return self.actions.to_env_tensor(torch.where(as_good, stored, chosen).reshape(-1, *self.actions.sizes.shape))
