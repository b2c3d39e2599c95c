"""What a policy would have done along logged episodes."""

from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
import torch
from gymnasium import spaces

from rl_lightning.batch import Batch, Rng
from rl_lightning.core.collect.evaluation import Recalling
from rl_lightning.core.data.transitions import Transitions
from rl_lightning.networks import CategoricalHead, DictHead, Head, NetworkPolicy, Policy
from rl_lightning.networks.policy import outputs_for_acting

ROWS_AT_ONCE = 1024
_DRAWS = 4  # of a policy that samples, and gives no probabilities


def moments(steps: Transitions) -> tuple[np.ndarray, np.ndarray]:
    """The episode and the time of each observation, the last of each episode included."""
    episode = np.arange(len(steps.length)).repeat(steps.length + 1)
    return episode, np.arange(len(episode)) - (steps.first_step[episode] + episode)


def in_pieces(steps: Transitions) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    episode, time = moments(steps)
    for start in range(0, len(time), ROWS_AT_ONCE):
        yield episode[start : start + ROWS_AT_ONCE], time[start : start + ROWS_AT_ONCE]


def remembers(policy: Policy) -> bool:
    return type(policy).begin is not Policy.begin


def actions_along(policy: Policy, steps: Transitions, rng: Rng) -> np.ndarray:
    """An action for each of `moments`: sampled, or without `rng` the best."""
    if not remembers(policy):
        return np.concatenate([policy.choose(*steps.seen(*piece), rng) for piece in in_pieces(steps)])
    chosen, starts = [], range(0, len(steps.length), ROWS_AT_ONCE)
    for episodes in (np.arange(len(steps.length))[start : start + ROWS_AT_ONCE] for start in starts):
        length, rows = steps.length[episodes], []
        with Recalling(policy, SimpleNamespace(recall=None)):
            for time in range(length.max() + 1):
                policy.begin(np.full(len(episodes), time == 0))
                rows.append(policy.choose(*steps.seen(episodes, np.minimum(time, length)), rng))
        chosen.append(np.stack(rows, 1)[np.arange(len(rows)) <= length[:, None]])
    return np.concatenate(chosen)


def _gives_probabilities(policy: Policy) -> bool:
    if type(policy) is not NetworkPolicy:
        return False
    heads = [each for each in policy.head.modules() if isinstance(each, Head) and not isinstance(each, DictHead)]
    return all(type(head).log_prob_and_entropy is not Head.log_prob_and_entropy for head in heads)


def log_probabilities(policy: Policy, batch: Batch) -> np.ndarray | None:
    """log π(action | observation), if the policy can tell."""
    if not (_gives_probabilities(policy) and isinstance(policy, NetworkPolicy)):
        return None
    outputs = torch.from_numpy(outputs_for_acting(policy.outputs, policy.network, batch.observation))
    given = Batch(batch, observation=outputs).to(next(policy.parameters()).device)
    with torch.no_grad():
        found = policy.head.log_prob_and_entropy(given.observation, given.action, given.get("action_mask"))[0]
    return found.numpy(force=True)


def choices_along(policy: Policy, steps: Transitions, best: np.ndarray, rng: Rng) -> np.ndarray:
    """For each of `moments`, each Discrete action's probability; or else some draws, [moments, draws, entries]."""
    discrete = isinstance(policy.actions.space, spaces.Discrete)
    if rng is not None and discrete and type(policy) is NetworkPolicy and isinstance(policy.head, CategoricalHead):
        pieces = []
        for observation, mask in (steps.seen(*piece) for piece in in_pieces(steps)):
            logits = outputs_for_acting(policy.outputs, policy.network, observation)
            pieces.append(
                torch.from_numpy(logits if mask is None else np.where(mask, logits, -np.inf)).softmax(-1).numpy()
            )
        return np.concatenate(pieces)
    return as_choices(policy, [best] if rng is None else [actions_along(policy, steps, rng) for _ in range(_DRAWS)])


def as_choices(policy: Policy, draws: list[np.ndarray]) -> np.ndarray:
    """Actions in the form that `choices_along` gives."""
    if isinstance(policy.actions.space, spaces.Discrete):
        counts = np.zeros((len(draws[0]), policy.actions.discrete.width), np.float32)
        for action in draws:
            counts[np.arange(len(action)), action] += 1 / len(draws)
        return counts
    stacked = np.stack([each.reshape(len(each), -1) for each in draws], 1).astype(np.float32)
    bounded = isinstance(policy.actions.space, spaces.Box) and policy.actions.continuous.bounded
    return stacked.clip(-1, 1) if bounded else stacked
