"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from typing import Any

from torch import Tensor

from rl_lightning.agents.ddpg import DDPG
from rl_lightning.batch import Tree
from rl_lightning.functional import smoothed_action
from rl_lightning.settings import Count, EnvChoice, NonNegative


class TD3(DDPG):
    """DDPG with the lowest of several critics, fewer updates of actor and targets, and noise on the next action."""

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        n_critics: Count = 2,
        policy_delay: Count = 2,
        target_policy_noise: NonNegative = 0.2,
        target_noise_clip: NonNegative = 0.5,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            n_critics: Critics, of which the lowest counts in the target.
            policy_delay: Critic updates for each update of the actor and the targets.
            target_policy_noise: Deviation of the noise on the next action.
            target_noise_clip: Limit of that noise.
        """
        super().__init__(env, **kwargs)
        self.n_critics, self.policy_delay = n_critics, policy_delay
        self.target_policy_noise, self.target_noise_clip = target_policy_noise, target_noise_clip

    def next_action(self, next_observation: Tree[Tensor]) -> Tensor:
        return smoothed_action(super().next_action(next_observation), self.target_policy_noise, self.target_noise_clip)
