"""Multi-agent PPO (Yu et al., 2022), and with a local critic independent PPO (de Witt et al., 2020)."""

from typing import Any

from torch import Tensor, nn

from rl_lightning import settings
from rl_lightning.agents.ppo import PPO
from rl_lightning.batch import Batch
from rl_lightning.core.bases.teamwork import Teamwork, configure_team
from rl_lightning.networks import Head
from rl_lightning.networks.actions import Actions
from rl_lightning.networks.models import Network, mlp
from rl_lightning.networks.team_head import TeamHead
from rl_lightning.networks.team_networks import TeamLayers, TeamNetwork
from rl_lightning.networks.team_policy import TeamPolicy
from rl_lightning.settings import EnvChoice


class MAPPO(PPO):
    """PPO for a team. Each agent's ratio is clipped by itself, and a critic of the whole state judges them all.

    All agents learn from the team's reward, so the critic has one value, where the paper's has one for each agent.
    """

    fixed_settings = ("use_sde", "sde_sample_freq", "reward")

    policy: TeamPolicy
    team: Teamwork

    @settings.including(configure_team)
    @settings.with_defaults(
        PPO, n_envs=8, n_steps=128, batch_size=256, learning_rate=7e-4, ent_coef=0.01, normalize_rewards=True
    )
    def __init__(self, env: EnvChoice | None = None, *, local_critic: bool = False, **kwargs: Any) -> None:
        """
        Args:
            local_critic: Each agent has a value of its own observation, which makes this IPPO.
        """
        super().__init__(env, use_sde=False, sde_sample_freq=-1, reward=None, **kwargs)
        self.local_critic = local_critic

    def _head_for(self, actions: Actions) -> Head:
        return TeamHead(self.team.roster, super()._head_for)

    def make_policy(self, head: Head, dueling: bool = False) -> TeamPolicy:
        return self.team.make_policy(head, dueling)

    def make_value_critic(self) -> Network:
        """V(s) as [batch, 1], or with `local_critic` V(oᵢ) as [batch, agents, 1]."""
        features, style = self.policy.network.features, self.layer_style
        if not self.share_features_extractor:
            features = self.team.make_features("critic_network", not self.local_critic, self.policy.history)
        if not self.local_critic:
            return Network(features, self.critic_net_arch, self.critic_activation, 1, style=style)

        def layers(group: int, width: int) -> nn.Module:
            return mlp(width, self.critic_net_arch, 1, self.critic_activation, style=style)

        # A dead agent's value goes on, so that its last actions get credit for what the team earns later.
        return TeamNetwork(features, TeamLayers(features.encoder, layers, sees_alive=len(self.team.roster) > 1))

    def _advantage_of_actions(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        alive = self.team.living(batch.observation)
        return batch.advantage if self.local_critic else batch.advantage[:, None].expand_as(alive), alive
