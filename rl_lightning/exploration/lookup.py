"""A table's deterministic policy in torch, for export."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.batch import Tree, named_leaves

if TYPE_CHECKING:
    from rl_lightning.exploration.policy import TablePolicy


class Lookup(nn.Module):
    """Finds a state's row by bisection, which ONNX can express. A state that has none has values of 0."""

    def __init__(self, policy: "TablePolicy") -> None:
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
        entries = [entry.reshape(entry.shape[0], -1).long() for entry in named_leaves(observation).values()]
        terms = ((torch.cat(entries, 1) - self.lowest) * self.weights).unbind(1)
        key = sum(terms[1:], terms[0])  # ONNX Runtime's reductions round large integers
        row = torch.zeros_like(key)
        for power in reversed(range(self.halvings)):
            row = torch.where(self.keys[row + 2**power] <= key, row + 2**power, row)
        values = self.values[torch.where(self.keys[row] == key, row, len(self.keys) - 1)]
        legal = self.exists if action_mask is None else action_mask
        return self.actions.to_env_tensor(values.masked_fill(~legal, -torch.inf).argmax(-1))
