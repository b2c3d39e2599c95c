"""An agent's side of collecting from a tensor environment: whether it can, and whether that is compiled."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rl_lightning.batch import Batch, as_arrays, to_tensor
from rl_lightning.core.collect.tensor_collector import Explore, TensorCollector
from rl_lightning.core.update.updater import Updater

# Compiling takes 10 to 20 seconds the first time, and saves about a third of a millisecond a step.
STEPS_THAT_REPAY_COMPILING = 50_000  # of the vector environment


def stands_for(part: Any, in_torch: str, *in_numpy: str) -> bool:
    """Whether a method for tensors does the work of those for arrays: no subclass has overridden only the latter."""
    for names in (vars(part), *map(vars, type(part).__mro__)):
        if in_torch in names or not names.keys().isdisjoint(in_numpy):
            return in_torch in names
    return False


def roll_out(
    collector: TensorCollector,
    explore: Explore,
    schedule: list[dict[str, float]],
    updater: Updater,
    planned: float,
) -> Batch:
    """One step for each entry of the schedule. `planned` is the number of such steps in the whole budget."""
    context = updater.context
    mode, known = context.compile().mode, collector.obstacle
    wanted = mode is True or (mode == "auto" and planned >= STEPS_THAT_REPAY_COMPILING)
    if wanted and collector.compiled is None and known is None and collector.env.pure:
        collector.compile(explore, context.modules, updater.products)
    columns: dict[str, Tensor] = {}
    if names := list(schedule[0]):
        table = torch.tensor([[step[name] for step in schedule] for name in names], dtype=torch.float32)
        columns = dict(zip(names, to_tensor(table, collector.env.device), strict=True))
    steps = collector.rollout(explore, len(schedule), columns)
    if collector.obstacle is not known:
        context.refuse_or_warn("environment's step", str(collector.obstacle), "Collecting")
    return steps


def each_step(steps: Batch, n_envs: int) -> Iterator[Batch]:
    """A rollout's steps one by one, as arrays."""
    arrays = as_arrays(steps)
    return (arrays.take(slice(start, start + n_envs)) for start in range(0, len(arrays["reward"]), n_envs))
