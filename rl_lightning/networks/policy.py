"""Policies: plain modules that take raw observations and give actions that the environment accepts."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rl_lightning.batch import Batch, Mask, Observation, Rng, Tree, batch_size
from rl_lightning.devices import Reader, read_together
from rl_lightning.errors import SettingError
from rl_lightning.networks import nesting
from rl_lightning.networks.actions import actions_of
from rl_lightning.networks.gaussians import StateDependentGaussianHead
from rl_lightning.networks.heads import Head, SquashedGaussianHead
from rl_lightning.networks.host_copy import HostCopy
from rl_lightning.networks.models import Network
from rl_lightning.networks.numpy_views import Step, numpy_forward
from rl_lightning.networks.observations import Observations, advance_window, start_window
from rl_lightning.networks.preprocessing import Preprocessor
from rl_lightning.state import State

_WITH_DEVIATIONS = SquashedGaussianHead, StateDependentGaussianHead  # which follow the means among the outputs
Shortcut = tuple[Step, Callable[..., np.ndarray], int]  # the network and the head in NumPy, and their largest batch


@contextmanager
def in_evaluation_mode(network: nn.Module) -> Iterator[None]:
    training = [vars(module) for module in network.modules() if module.training]
    for attributes in training:  # changing the flag in __dict__ skips nn.Module's slow setattr
        attributes["training"] = False
    try:
        yield
    finally:
        for attributes in training:
            attributes["training"] = True


def outputs_for_acting(
    forward: Callable[[Tree[Tensor]], Tensor], network: nn.Module, observation: Observation
) -> np.ndarray:
    """`forward` of stored observations: in full precision, without gradients, and with `network` in evaluation mode."""
    device = next(network.parameters()).device
    with in_evaluation_mode(network), torch.no_grad(), torch.autocast(device.type, enabled=False):
        return forward(Batch(observation=observation).to(device)["observation"]).numpy(force=True)


def _is_about_noise(name: str) -> bool:
    """Whether a weight leaves the deterministic action as it is."""
    return name.startswith("head.") or name.endswith((".weight_sigma", ".bias_sigma"))


def require_same_episodes(remembered: int, given: int) -> None:
    """Refuse a batch that cannot continue the episodes that a policy remembers."""
    if remembered != given:
        raise SettingError(
            f"The policy remembers {remembered} episode(s), but got {given} observation(s). "
            "Pass episode_start=True to begin anew."
        )


class Policy(nn.Module):
    """Base of all policies. A subclass writes `choose`."""

    layout: dict[str, list[str]] | None = None  # the environment's names for its actions and observed entries
    inferred = False  # whether its actions are those of a log, and so may be fewer than an environment's
    recall: Any = None  # arrays that `choose` keeps from one step of its episodes to the next
    _host_buffers: tuple[str, ...] = ()

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, history: int | None = None) -> None:
        """
        Args:
            observation_space: Of one environment.
            action_space: Of one environment.
            history: If set, `choose` gets that many of the latest observations, [batch, history, ...].
        """
        super().__init__()
        self.observations, self.actions = Observations(observation_space), actions_of(action_space)
        self.history = history
        self._window: Observation | None = None
        self._rng = np.random.default_rng(torch.initial_seed())

    def choose(self, observation: Observation, action_mask: Mask, rng: Rng) -> np.ndarray:
        """A batch of actions, all in the library's own form: sampled, or without `rng` deterministic."""
        raise NotImplementedError

    def begin(self, episode_start: np.ndarray) -> None:
        """Called before `choose`, with a flag for each row. A policy with a `recall` clears that of new episodes."""

    def annotations(self) -> dict[str, list[Any]]:
        """After `choose`, attributes for each environment that help it to render what the policy is after."""
        return {}

    @contextmanager
    def acting(self) -> Iterator[None]:
        """A stretch of many calls of `choose`, during which weights change only in place."""
        yield

    def with_fixed_weights(self, n: int, *others: Reader) -> AbstractContextManager[None]:
        """Within `acting`, a stretch of batches of `n` in which no weight changes. The `others` are read first."""
        read_together(*others)
        return nullcontext()

    def register_host_buffer(self, name: str, tensor: Tensor) -> None:
        """Like `register_buffer`, for a tensor that stays in RAM with its dtype. Some devices have no float64."""
        setattr(self, name, tensor)
        self._host_buffers = tuple(dict.fromkeys([*self._host_buffers, name]))

    @contextmanager
    def _with_host_buffers(self) -> Iterator[None]:
        self._buffers.update({name: vars(self).pop(name) for name in self._host_buffers})
        try:
            yield
        finally:
            vars(self).update({name: self._buffers.pop(name) for name in self._host_buffers})

    def _save_to_state_dict(self, *args: Any) -> None:
        with self._with_host_buffers():
            super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, *args: Any) -> None:
        with self._with_host_buffers():
            super()._load_from_state_dict(*args)

    def exportable(self) -> nn.Module:
        """A module in plain torch: `(observation, action_mask, *carried)` to deterministic actions, and the carried."""
        if type(self).forward is nn.Module.forward:
            raise self._not_exportable()
        return self

    def _not_exportable(self) -> SettingError:
        return SettingError(
            f"A {type(self).__name__} does not choose by one pass through a network, so it cannot be exported. "
            "Serve it with `rl_lightning.load(CHECKPOINT).act`, or have a network imitate it and export that: "
            "`rl-lightning fit --model DAgger --model.env ENV --model.expert CHECKPOINT`."
        )

    def carried(self) -> dict[str, np.ndarray]:
        """What an exported policy hands from each step to the next, as it is for one episode at its start."""
        return {}

    def adapt(self, weights: State) -> State:
        """Another policy's weights in the layout of this one, as far as they mean the same."""
        return weights

    def act(
        self,
        observation: Any,
        *,
        action_mask: ArrayLike | None = None,
        episode_start: ArrayLike = False,
        deterministic: bool = True,
    ) -> Any:
        """The action for a raw observation, or the actions for a batch of them.

        Args:
            observation: As the environment, or a vector environment, gives it.
            action_mask: The legal actions, as in `info["action_mask"]`.
            episode_start: Clears what a recurrent or hierarchical policy remembers: one flag, or one for each row.
            deterministic: Take the best action instead of sampling one.
        """
        observation, batched = self.observations.convert_checked(observation)
        mask = None if action_mask is None else self.actions.convert_mask(action_mask, batch_size(observation))
        return self._act_on(observation, mask, episode_start, deterministic, batched)

    def _act_on(
        self, observation: Observation, action_mask: Mask, episode_start: ArrayLike, deterministic: bool, batched: bool
    ) -> Any:
        """`act`, for a batch and its masks in the library's form."""
        n = batch_size(observation)
        if action_mask is not None and not action_mask.any(-1).all():
            raise SettingError("The action mask leaves no legal action.")
        self.begin(episode_start := np.broadcast_to(np.asarray(episode_start, bool), n))
        if self.history is not None:
            if self._window is None or episode_start.all():
                observation = self._window = start_window(observation, self.history)
            else:
                require_same_episodes(batch_size(self._window), n)
                observation = self._window = advance_window(self._window, observation, episode_start)
        action = self.actions.to_env(self.choose(observation, action_mask, None if deterministic else self._rng))
        if batched:
            return action
        rows = nesting.flatten(action)
        return nesting.nest(
            self.actions.space, lambda key, leaf: rows[key][(0, ...) if isinstance(leaf, spaces.Box) else 0]
        )


class NetworkPolicy(Policy):
    """`head(network(preprocess(observation)))`."""

    _host_copy: HostCopy | None = None  # within `acting`, on a device
    _on_host = False  # whether that copy is up to date, and acts

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        preprocess: Preprocessor,
        network: Network,
        head: Head,
        history: int | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, history)
        self.preprocess, self.network, self.head = preprocess, network, head
        self._shortcut: Shortcut | None = None

    def forward(self, observation: Tree[Tensor], action_mask: Tensor | None = None) -> Tree[Tensor]:
        """Deterministic actions in the environment's scale, from tensors of raw values: the function to export."""
        return self.actions.to_env_tensor(self.head(self.outputs(observation), action_mask))

    def adapt(self, weights: State) -> State:
        own = self.state_dict()
        weights = {name: value for name, value in weights.items() if name in own or not _is_about_noise(name)}
        last = f"network.layers.{len(self.network.layers) - 1}."
        for name, value in own.items():
            if _is_about_noise(name):  # such as a deviation, where the other policy had none
                weights[name] = weights[name] if name in weights and weights[name].shape == value.shape else value
            elif isinstance(self.head, _WITH_DEVIATIONS) and name.startswith(last) and name in weights:
                means = weights[name]
                if (2 * len(means), *means.shape[1:]) == value.shape:
                    weights[name] = torch.cat([means, value[len(means) :].to(means.device)])
        return weights

    def outputs(self, observation: Tree[Tensor]) -> Tensor:
        """The network's outputs for a batch of stored observations."""
        return self.network(self.preprocess(observation))

    def choose(self, observation: Observation, action_mask: Mask, rng: Rng) -> np.ndarray:
        if self._host_copy is None:
            return self._choose(observation, action_mask, rng, self._shortcut)
        if not self._on_host:
            return self._choose(observation, action_mask, rng, None)
        if self._host_copy.outdated:
            read_together(self._host_copy)
        with self._host_copy:
            return self._choose(observation, action_mask, rng, self._shortcut)

    def _choose(self, observation: Observation, action_mask: Mask, rng: Rng, shortcut: Shortcut | None) -> np.ndarray:
        if shortcut is not None:
            forward, choose, largest = shortcut
            if batch_size(observation) <= largest:
                return choose(forward(observation), action_mask, rng)
        return self.head.choose(self._acting_outputs(observation), action_mask, rng)

    def _acting_outputs(self, observation: Observation) -> np.ndarray:
        return outputs_for_acting(self.outputs, self.network, observation)

    @contextmanager
    def acting(self) -> Iterator[None]:
        before = self._shortcut, self._host_copy, self._on_host
        inputs = sum(math.prod(leaf.shape) for leaf in self.observations.leaves.values()) * (self.history or 1)
        self._host_copy, self._on_host = HostCopy.if_suitable(self, inputs, self._try_acting), False
        with self._host_copy or nullcontext():
            found = self._in_numpy() if self.history is None else None
        self._shortcut = found and (found[0], self.head.choose, found[1])
        try:
            yield
        finally:
            self._shortcut, self._host_copy, self._on_host = before

    def _in_numpy(self) -> tuple[Step, int] | None:
        """`outputs` as `numpy_forward` gives it."""
        return numpy_forward(self.preprocess, self.network)

    def _try_acting(self) -> None:
        self._choose(self.observations.zeros(1, *filter(None, [self.history])), None, None, None)

    def with_fixed_weights(self, n: int, *others: Reader) -> AbstractContextManager[None]:
        if self._host_copy is None or n > self._host_copy.largest_batch:
            return super().with_fixed_weights(n, *others)
        read_together(*others, self._host_copy)
        return self._acting_on_host()

    @contextmanager
    def _acting_on_host(self) -> Iterator[None]:
        before, vars(self)["_on_host"] = self._on_host, True
        try:
            yield
        finally:
            vars(self)["_on_host"] = before

    def __getstate__(self) -> State:
        # A copy must not act with the original's weights.
        return {**super().__getstate__(), "_shortcut": None, "_host_copy": None, "_on_host": False}
