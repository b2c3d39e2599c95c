"""The settings of a critic, for on-policy and off-policy agents alike."""

from typing import Any

from torch import nn

from rl_lightning.core.bases.agent import EnvChoice
from rl_lightning.core.bases.gradient_agent import GradientAgent, OptimizerFactory, SchedulerFactory
from rl_lightning.core.update.optimizers import Optimization
from rl_lightning.errors import SettingError
from rl_lightning.functional import Schedule
from rl_lightning.networks.encoders import Activation, EncoderFactory, build_encoder, history_of
from rl_lightning.networks.models import Features, Network, QCritics


class ActorCritic(GradientAgent):
    """An agent with a critic. Each of the critic's settings follows the actor's unless it is given."""

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        share_features_extractor: bool = False,
        critic_network: EncoderFactory | None = None,
        critic_net_arch: list[int] | None = None,
        critic_activation: Activation | None = None,
        critic_learning_rate: Schedule | None = None,
        critic_optimizer: OptimizerFactory | None = None,
        critic_lr_scheduler: SchedulerFactory | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            share_features_extractor: Actor and critic use one encoder.
            critic_network: The critic's encoder. Default: one like the actor's.
            critic_net_arch: The critic's hidden layers. Default: net_arch.
            critic_activation: Default: activation.
            critic_learning_rate: Default: learning_rate.
            critic_optimizer: Default: optimizer.
            critic_lr_scheduler: Default: lr_scheduler.
        """
        super().__init__(env, **kwargs)
        if share_features_extractor and critic_network is not None:
            raise SettingError("With share_features_extractor, the critic uses network. Leave critic_network out.")
        self.share_features_extractor = share_features_extractor
        self.encoder_choices["critic_network"] = (
            self.encoder_choices["network"] if critic_network is None else critic_network
        )
        self.critic_net_arch = self.net_arch if critic_net_arch is None else critic_net_arch
        self.critic_activation = critic_activation or self.activation
        actor = self.optimization
        rate = actor.learning_rate if critic_learning_rate is None else critic_learning_rate
        own = Optimization(
            critic_optimizer or actor.optimizer, rate, critic_lr_scheduler or actor.lr_scheduler, "critic_"
        )
        self.critic_optimization = (
            own if critic_optimizer or critic_lr_scheduler or critic_learning_rate is not None else actor
        )

    def _critic_features(self) -> Features:
        if self.share_features_extractor:
            return self.policy.network.features
        space, window = self.policy.preprocess.space, self.policy.history
        encoder = build_encoder(self.encoder_choices["critic_network"], space, "critic_network")
        if (history_of(encoder) or 0) > (window or 0):
            raise SettingError(f"critic_network's history, {history_of(encoder)}, must not exceed network's, {window}.")
        return Features(encoder, space, window)

    def make_value_critic(self) -> Network:
        """V(s), as [batch, 1]."""
        return Network(self._critic_features(), self.critic_net_arch, self.critic_activation, 1)

    def make_q_critics(self, n: int) -> QCritics:
        """`n` estimates of Q(s, a)."""
        return QCritics(self._critic_features(), self.critic_net_arch, self.critic_activation, self.actions.size, n)

    def actor_parameters(self) -> list[nn.Parameter]:
        """The policy's parameters, less a shared encoder: only the Q-critic trains that (Yarats et al., 2021)."""
        shared = set(map(id, self.policy.network.features.parameters())) if self.share_features_extractor else set()
        return [parameter for parameter in self.policy.parameters() if id(parameter) not in shared]
