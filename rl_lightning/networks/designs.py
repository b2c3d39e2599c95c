"""From an agent's settings to its policy and its critics."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium import spaces
from torch import nn

from rl_lightning.errors import SettingError
from rl_lightning.networks.carrying_policy import CarryingPolicy
from rl_lightning.networks.encoders import CarriesState, build_encoder, history_of
from rl_lightning.networks.gaussians import SDEHead
from rl_lightning.networks.heads import Head, QuantileHead
from rl_lightning.networks.layers import Dueling, LayerStyle, NoisyDueling, WithInputs
from rl_lightning.networks.models import Features, LayerFactory, Network, QCritics
from rl_lightning.networks.policy import NetworkPolicy
from rl_lightning.networks.preprocessing import Preprocessor
from rl_lightning.networks.simba import SimBa


def require_fitting_memory(encoder: nn.Module, window: int | None) -> None:
    """Refuse a critic's encoder that needs more of the past than the policy's `window` keeps."""
    if ((own := history_of(encoder)) or 0) > (window or 0):
        raise SettingError(f"critic_network's history, {own}, must not exceed network's, {window}.")
    if window and isinstance(encoder, CarriesState):
        raise SettingError("network reads a window, so critic_network cannot carry a state. Make both of one kind.")


class Design(NamedTuple):
    """The settings `network`, `net_arch` and `activation`, or the critic's, and the style of the layers."""

    network: Any
    net_arch: list[int]
    activation: str
    style: LayerStyle
    shared: bool = False  # whether a critic uses the policy's encoder

    def policy(
        self, observations: spaces.Space, actions: spaces.Space, preprocess: Preprocessor, head: Head, dueling: bool
    ) -> NetworkPolicy:
        encoder = build_encoder(self.network, preprocess.space, layer_norm=self.style.layer_norm)
        features = Features(encoder, preprocess.space, history := history_of(encoder))
        last = self._dueling(head) if dueling else None
        if isinstance(head, SDEHead):
            head.read_features([features.width, *self.net_arch][-1])
            last = WithInputs
        network = Network(features, self.net_arch, self.activation, head.size, style=self.style, last=last)
        kind = CarryingPolicy if features.state_size else NetworkPolicy
        return kind(observations, actions, preprocess, network, head, history)

    def _dueling(self, head: Head) -> LayerFactory:
        atoms = head.shape[1] if isinstance(head, QuantileHead) else 1
        kind = NoisyDueling if self.style.noisy else Dueling
        return lambda width, outputs: kind(width, outputs // atoms, atoms)

    def _critic_encoder(self, policy: NetworkPolicy) -> nn.Module:
        if self.shared:
            return policy.network.features.encoder
        encoder = build_encoder(self.network, policy.preprocess.space, "critic_network", self.style.layer_norm)
        require_fitting_memory(encoder, policy.history)
        return encoder

    def _features(self, policy: NetworkPolicy, encoder: nn.Module) -> Features:
        return policy.network.features if self.shared else Features(encoder, policy.preprocess.space, policy.history)

    def value_critic(self, policy: NetworkPolicy) -> Network:
        features = self._features(policy, self._critic_encoder(policy))
        return Network(features, self.net_arch, self.activation, 1, style=self.style)

    def q_critics(self, policy: NetworkPolicy, n: int, outputs: int | None) -> QCritics:
        actions, encoder = policy.actions, self._critic_encoder(policy)
        size, outputs = (actions.continuous.size, outputs) if actions.choices is None else (0, actions.discrete.width)
        blocks: Callable[[int], nn.Sequential] | None = None
        if isinstance(encoder, SimBa):  # whose blocks read the action too, and which each critic has for itself
            if self.shared:
                raise SettingError("A critic's SimBa blocks read the action too. Leave share_features_extractor out.")
            blocks, encoder = encoder.make_blocks, encoder.encoder
        features = self._features(policy, encoder)
        return QCritics(features, self.net_arch, self.activation, size, n, outputs, self.style, blocks)
