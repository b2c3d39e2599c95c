"""Numbers that tell how learning goes. Each is read off an agent's networks or data, and changes neither."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.batch import Batch, Tree, batch_size, map_leaves, named_leaves
from rl_lightning.memory.sequences import shuffled_chunks
from rl_lightning.networks import sequences
from rl_lightning.networks.actions import Actions, ContinuousActions, DictActions
from rl_lightning.networks.heads import GreedyHead, QuantileHead
from rl_lightning.networks.models import Network, QCritics
from rl_lightning.networks.policy import NetworkPolicy

ROWS = 256  # of a batch, on which the networks are tried
_AT_A_BOUND = 0.99  # of an action, which spans [-1, 1]
_FLAT_TANH = 2.65  # the input at which tanh reaches 0.99


class ValueUnits(NamedTuple):
    """A critic estimates the return with this discount, of rewards that were multiplied by `reward_scale`."""

    gamma: float
    reward_scale: float | Tensor


def explained_variance(predicted: Tensor, target: Tensor) -> Tensor:
    """1 − Var(target − predicted) / Var(target): 1 for a perfect critic, 0 for a constant. NaN if the targets agree."""
    variance = target.var(correction=0)
    return 1 - (target - predicted).var(correction=0) / variance.where(variance > 0, torch.nan)


def share_at_bounds(action: Tensor, actions: Actions) -> Tensor | None:
    """The share of a batch's bounded, continuous entries that lie within half a percent of the range from a bound."""
    box = actions.box if isinstance(actions, DictActions) else actions
    if not (isinstance(box, ContinuousActions) and box.bounded):
        return None
    return (action[:, -box.size :].abs() >= _AT_A_BOUND).float().mean()


def some_steps(batch: Batch) -> Batch:
    """The observations and any actions of about `ROWS` steps of a training batch. Sequences stay whole."""
    steps = Batch({name: batch[name] for name in ("observation", "action") if name in batch})
    rows = batch_size(steps.get("action", steps.observation))
    if rows <= 2 * ROWS:
        return steps
    if sequences.are_sequences(steps.observation):
        return shuffled_chunks(steps, ROWS, np.random.default_rng(0))[0] if "advantage" in batch else steps
    return steps.take(slice(None, None, rows // ROWS | 1))  # odd, so that it meets each of 2ⁿ environments


def input_scale(inputs: Tree[Tensor]) -> Tensor:
    """The largest root mean square that any one entry of a batch of preprocessed observations has."""
    if isinstance(inputs, dict) and sequences.are_sequences(inputs):
        inputs = map_leaves(lambda frames: frames.flatten(0, 1), sequences.frames_of(inputs))
    return torch.stack([leaf.float().square().mean(0).max() for leaf in named_leaves(inputs).values()]).max().sqrt()


@contextmanager
def watching_units(network: nn.Module) -> Iterator[list[Tensor]]:
    """Within it, each ReLU or tanh layer that runs adds a flag for each unit: whether it is flat on every row."""
    flags: list[Tensor] = []

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        (values,) = inputs
        values = values.movedim(1, -1) if values.ndim > 3 else values  # a convolution's units are its channels
        flat = values <= 0 if isinstance(layer, nn.ReLU) else values.abs() > _FLAT_TANH
        flags.append(flat.reshape(-1, flat.shape[-1]).all(0))

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.ReLU | nn.Tanh):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        yield flags


def critic_of(agent: nn.Module, policy: NetworkPolicy) -> Network | QCritics | None:
    """The network that estimates the agent's values: a Q-network, Q-critics, or a state-value critic."""
    if isinstance(policy.head, GreedyHead):
        return policy.network
    trained = [child for child in agent.children() if any(each.requires_grad for each in child.parameters())]
    return next((child for kind in (QCritics, Network) for child in trained if type(child) is kind), None)


def predicted_values(critic: Network | QCritics, policy: NetworkPolicy, steps: Batch) -> Tensor:
    """[batch]: V(s), or the mean of the estimates of Q(s, a)."""
    observation, head = policy.preprocess(steps.observation), policy.head
    if isinstance(critic, QCritics):
        return critic.of_actions(observation, steps.action).mean(0).reshape(len(steps.action), -1).mean(-1)
    outputs = critic(observation)
    if critic is not policy.network:
        return outputs.squeeze(-1)
    outputs = outputs.unflatten(1, head.shape).mean(-1) if isinstance(head, QuantileHead) else outputs
    return outputs.gather(-1, steps.action.unsqueeze(-1)).squeeze(-1)
