"""QMIX (Rashid et al., 2018), and with a sum for its mixer value-decomposition networks (Sunehag et al., 2018)."""

from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning import parts, settings
from rl_lightning.agents.dqn import DQN
from rl_lightning.batch import Batch, Mask, Observation
from rl_lightning.core.bases.exploration import Exploration
from rl_lightning.core.bases.teamwork import Teamwork, configure_team
from rl_lightning.errors import SettingError
from rl_lightning.functional import clip_return, greedy_value, td_target, weighted_mean
from rl_lightning.networks import GreedyHead, Head
from rl_lightning.networks.mixers import MonotonicMixer, SumMixer
from rl_lightning.networks.team_head import TeamHead, epsilon_random_each
from rl_lightning.networks.team_policy import TeamPolicy
from rl_lightning.settings import Count, EnvChoice, Widths

_DEFAULTS: dict[str, Any] = {"n_envs": 8, "learning_rate": 5e-4, "batch_size": 128, "train_freq": 2, "double": True}
_DEFAULTS |= {"learning_starts": 1000, "target_update_interval": 2000, "buffer_size": 200_000}
_DEFAULTS["memory"] = {"class_path": "rl_lightning.ReplayMemory", "init_args": {"n_steps": 3}}


class QMIX(DQN):
    """Q-learning for a team with Discrete actions. A mixer turns the agents' values into the team's, which learns.

    It replays transitions or short sequences, where the paper replays whole episodes, and uses Adam for RMSprop.
    """

    action_spaces = (spaces.Discrete, spaces.MultiDiscrete, spaces.Dict, spaces.Tuple)  # type: ignore[assignment]
    fixed_settings = ("demonstrations", "demonstration_share", "expert", "expert_episodes", "reward")

    mixer: nn.Module
    mixer_target: nn.Module
    exploration: Exploration | None = None
    policy: TeamPolicy
    team: Teamwork

    @settings.including(configure_team)
    @settings.with_defaults(DQN, **_DEFAULTS)
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        mixer: Literal["qmix", "sum"] = "qmix",
        mixer_size: Count = 32,
        mixer_net_arch: Widths | None = None,
        exploration: Exploration | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            mixer: How the agents' values combine: by a monotonic network of the state, or by a sum, which is VDN.
            mixer_size: Width of the mixing network's hidden layer.
            mixer_net_arch: Hidden layers of the networks that compute its weights. Default: [64].
            exploration: For sparse rewards: CooperativeExploration, or RandomWalk. Default: epsilon alone.
        """
        super().__init__(
            env,
            demonstrations=None,
            demonstration_share=0.0,
            expert=None,
            expert_episodes=None,
            reward=None,
            **kwargs,
        )
        self.mixer_kind, self.mixer_size = mixer, mixer_size
        self.mixer_net_arch = [64] if mixer_net_arch is None else mixer_net_arch
        if exploration is not None:
            self.add_extension("exploration", parts.instance("exploration", exploration, Exploration))
        if self.memory.hindsight:
            raise SettingError("QMIX cannot use hindsight, since a team has no single goal.", "memory")

    def _make_policy_head(self) -> Head:
        for group in self.team.roster.groups:
            if not isinstance(space := group.actions.space, spaces.Discrete):
                name = self.team.roster.names[group.members[0]]
                raise SettingError(f"QMIX needs Discrete actions, and {name} has {space}. MAPPO takes those.")
        return TeamHead(self.team.roster, lambda actions: GreedyHead(actions, self.epsilon[1]))

    def make_policy(self, head: Head, dueling: bool = False) -> TeamPolicy:
        return self.team.make_policy(head, dueling)

    def build(self) -> None:
        self.policy = self.make_policy(self._make_policy_head(), dueling=self.dueling)
        self.q_target = self.make_target(self.policy.network, self.tau)
        if self.mixer_kind == "sum":
            self.mixer = self.mixer_target = SumMixer()
        else:
            features = self.team.make_features(None, whole=True, window=self.policy.history)
            self.mixer = MonotonicMixer(features, len(self.team.roster), self.mixer_size, self.mixer_net_arch)
            self.mixer_target = self.make_target(self.mixer, self.tau)
        self.update = self.make_updater("q", self.loss, self.policy, self.mixer)
        if self.exploration is not None:
            self.exploration_model = self.exploration.attach(self, self.team)

    def _update_targets(self, times: int) -> None:
        super()._update_targets(times)
        if self.mixer_kind == "qmix":
            self.update_target(self.mixer_target, times)

    def explore(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        best = self.policy.choose(observation, action_mask, None)
        return epsilon_random_each(best, self.current_epsilon(), self.policy.actions, self.run.rng, action_mask)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        q, preprocess = self.policy.network, self.policy.preprocess
        with torch.no_grad():
            # y = r + γ Q′_tot(s′), from each living agent's best legal action
            following = preprocess(batch.next_observation)
            legal = self.policy.head.legal(batch.get("next_action_mask"), batch.reward.device)
            next_values = greedy_value(self.q_target(following), legal, q(following) if self.double_q else None)
            next_value = self.mixer_target(next_values * self.team.living(batch.next_observation), following)
            target = clip_return(td_target(batch.reward, batch.discount, next_value), self.reward_range, self.gamma)
        observation = preprocess(batch.observation)
        taken = q(observation).gather(2, batch.action.long().reshape(len(target), -1, 1)).squeeze(2)
        td_error = target - self.mixer(taken * self.team.living(batch.observation), observation)
        loss = weighted_mean(0.5 * td_error.square(), batch.get("weight"))
        return {"loss": loss, "td_error": td_error.detach(), "train/q": target.mean()}
