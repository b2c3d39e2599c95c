"""What turns an algorithm for one agent into one for a team: an axis of agents in its environment and its networks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.batch import Tree
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.core.collect.teams import Team, TeamRules
from rl_lightning.envs.wrappers import layers
from rl_lightning.networks import Head
from rl_lightning.networks.designs import require_fitting_memory
from rl_lightning.networks.encoders import build_encoder, history_of
from rl_lightning.networks.layers import Dueling, NoisyDueling
from rl_lightning.networks.models import Features, mlp
from rl_lightning.networks.roster import STATE, Roster
from rl_lightning.networks.team_head import TeamHead
from rl_lightning.networks.team_networks import TeamLayers, TeamNetwork, TeamPreprocessor, living, team_encoder
from rl_lightning.networks.team_policy import CarryingTeamPolicy, TeamPolicy
from rl_lightning.settings import EnvChoice, Settings


class TeamAgent(GradientAgent):
    """Each agent acts on its own observation, and all learn from the team's reward.

    It comes before the algorithm among a class's bases. Networks then give [batch, agents, outputs].
    """

    policy: TeamPolicy

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        share_parameters: bool = True,
        team_reward: Literal["sum", "mean"] | None = None,
        use_state: bool = True,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            share_parameters: Agents with equal spaces use one network, which is told which of them it acts for.
            team_reward: How the agents' rewards combine. Default: the mean for PettingZoo, and otherwise the sum.
            use_state: Training reads the environment's state(), if it has one, and otherwise all agents' observations.
        """
        super().__init__(env, **kwargs)
        self.share_parameters = share_parameters
        self.source = dataclasses.replace(self.source, team=TeamRules(team_reward, use_state))

    @functools.cached_property
    def roster(self) -> Roster:
        return Roster(self.facts.observation_space, self.action_space, self.share_parameters)

    def after_build(self) -> None:
        self.observation_space = self.roster.observation_space
        super().after_build()

    def make_policy(self, head: Head, dueling: bool = False) -> TeamPolicy:
        assert isinstance(head, TeamHead)
        preprocess, style = TeamPreprocessor(self.roster, self._make_preprocessor), self.layer_style
        encoder = team_encoder(preprocess.views, self._encoder_builder("network"), len(self.roster))
        features = Features(encoder, preprocess.space, history := history_of(encoder))
        self._register_carried(features)
        last = (NoisyDueling if style.noisy else Dueling) if dueling else None
        sizes: list[Any] = [each.size for each in head.heads]
        own = TeamLayers(encoder, lambda g, width: mlp(width, self.net_arch, sizes[g], self.activation, last, style))
        kind = CarryingTeamPolicy if features.state_size else TeamPolicy
        return kind(self.roster.space, self.action_space, preprocess, TeamNetwork(features, own), head, history)

    def _encoder_builder(self, setting: str | None) -> Callable[[spaces.Space], nn.Module]:
        choice = None if setting is None else self.encoder_choices[setting]
        return lambda space: build_encoder(choice, space, setting or "network", self.layer_style.layer_norm)

    def make_team_features(self, setting: str | None, whole: bool, window: int | None) -> Features:
        """
        Args:
            setting: That which names the encoder, or `None` for the default one.
            whole: It reads the state, or else all agents' views together. If false, each agent's view by itself.
            window: The policy's `history`, if it is given the observations as they are stored.
        """
        preprocess = self.policy.preprocess
        assert isinstance(preprocess, TeamPreprocessor)
        blocks = preprocess.whole if whole else preprocess.views
        encoder = team_encoder(blocks, self._encoder_builder(setting), len(self.roster))
        require_fitting_memory(encoder, window)
        features = Features(encoder, preprocess.space, window)
        self._register_carried(features)
        return features

    def living(self, observation: Tree[Tensor]) -> Tensor:
        """[batch, agents], with 1 for each agent that is alive in a batch's observations."""
        return living(observation, self.policy.history)

    def policy_settings(self) -> Settings:
        return super().policy_settings() | {"share_parameters": self.share_parameters}

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.trainer.is_global_zero and self.trainer.progress_bar_callback is not None:
            print(self.describe_team(), flush=True)

    def describe_team(self) -> str:
        """How the environment was read, in words."""
        roster, lines = self.roster, []
        for group in roster.groups:
            names = ", ".join(roster.names[i] for i in group.members)
            lines.append(
                f"  {names}: observation {_brief(group.observations.space)}, action {_brief(group.actions.space)}"
            )
        with isolated_randomness(self.device), self.source.sample() as env:
            rule = next(layer.reward_rule for layer in layers(env) if isinstance(layer, Team))
        whole = "the state" if STATE in roster.space.spaces else "all the agents' observations"
        head = f"A team of {len(roster)}, with one network for each line:"
        tail = f"Training also reads {whole}. Where agents have rewards of their own, the team's is their {rule}."
        shared = ["Each of them sees the whole observation."] * (len(roster) > 1 and not roster.own_views)
        return "\n".join([head, *lines, *shared, tail])


def _brief(space: spaces.Space) -> str:
    return f"Box{space.shape}" if isinstance(space, spaces.Box) else " ".join(str(space).split())[:80]
