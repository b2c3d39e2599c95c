"""What turns an algorithm for one agent into one for a team: an axis of agents in its environment and its networks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

from gymnasium import spaces
from torch import Tensor, nn

from rl_lightning.batch import Tree
from rl_lightning.core.bases.extensions import Extension
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.core.collect.teams import Team, TeamRules
from rl_lightning.networks import Head
from rl_lightning.networks.designs import require_fitting_memory
from rl_lightning.networks.encoders import build_encoder, history_of
from rl_lightning.networks.layers import Dueling, NoisyDueling
from rl_lightning.networks.models import Features, mlp
from rl_lightning.networks.roster import STATE, Roster
from rl_lightning.networks.team_head import TeamHead
from rl_lightning.networks.team_networks import TeamLayers, TeamNetwork, TeamPreprocessor, living, team_encoder
from rl_lightning.networks.team_policy import CarryingTeamPolicy, TeamPolicy
from rl_lightning.settings import Settings


class Teamwork(Extension):
    """An agent's part that builds networks with a row for each member of a team, [batch, agents, outputs]."""

    def __init__(self, agent: GradientAgent, share_parameters: bool) -> None:
        self._agent, self._share_parameters = agent, share_parameters
        self._description = ""  # until it has been printed

    @functools.cached_property
    def roster(self) -> Roster:
        return Roster(self._agent.facts.observation_space, self._agent.action_space, self._share_parameters)

    def make_policy(self, head: Head, dueling: bool) -> TeamPolicy:
        """In place of the agent's own `make_policy`. From now on, its `observation_space` is that which `act` takes."""
        assert isinstance(head, TeamHead)
        agent, roster, style = self._agent, self.roster, self._agent.layer_style
        agent.observation_space = roster.observation_space
        preprocess = TeamPreprocessor(roster, agent._make_preprocessor)
        encoder = team_encoder(preprocess.views, self._encoder_builder("network"), len(roster))
        features = Features(encoder, preprocess.space, history := history_of(encoder))
        agent._register_carried(features)
        last = (NoisyDueling if style.noisy else Dueling) if dueling else None
        sizes: list[Any] = [each.size for each in head.heads]
        own = TeamLayers(encoder, lambda g, width: mlp(width, agent.net_arch, sizes[g], agent.activation, last, style))
        kind = CarryingTeamPolicy if features.state_size else TeamPolicy
        return kind(roster.space, agent.action_space, preprocess, TeamNetwork(features, own), head, history)

    def _encoder_builder(self, setting: str | None) -> Callable[[spaces.Space], nn.Module]:
        choice = None if setting is None else self._agent.encoder_choices[setting]
        return lambda space: build_encoder(choice, space, setting or "network", self._agent.layer_style.layer_norm)

    def make_features(self, setting: str | None, whole: bool, window: int | None) -> Features:
        """
        Args:
            setting: That which names the encoder, or `None` for the default one.
            whole: It reads the state, or else all agents' views together. If false, each agent's view by itself.
            window: The policy's `history`, if it is given the observations as they are stored.
        """
        preprocess = self._agent.policy.preprocess
        assert isinstance(preprocess, TeamPreprocessor)
        blocks = preprocess.whole if whole else preprocess.views
        encoder = team_encoder(blocks, self._encoder_builder(setting), len(self.roster))
        require_fitting_memory(encoder, window)
        features = Features(encoder, preprocess.space, window)
        self._agent._register_carried(features)
        return features

    def living(self, observation: Tree[Tensor]) -> Tensor:
        """[batch, agents], with 1 for each agent that is alive in a batch's observations."""
        return living(observation, self._agent.policy.history)

    def policy_settings(self) -> Settings:
        return {"share_parameters": self._share_parameters}

    def check_fit(self) -> None:
        self._description = self.describe()

    def start_run(self) -> None:
        description, self._description = self._description, ""
        if description and self._agent.run.ranks.rank == 0 and self._agent.trainer.progress_bar_callback is not None:
            print(description, flush=True)

    def describe(self) -> str:
        """How the environment was read, in words."""
        roster, lines = self.roster, [f"A team of {len(self.roster)}, with one network for each line:"]
        for group in roster.groups:
            names, seen = ", ".join(roster.names[i] for i in group.members), group.observations.space
            lines.append(f"  {names}: observation {_brief(seen)}, action {_brief(group.actions.space)}")
        if len(roster) > 1 and not roster.own_views:
            lines.append("Each of them sees the whole observation.")
        else:
            whole = "the state" if STATE in roster.space.spaces else "all the agents' observations"
            lines.append(f"A central critic or a mixer reads {whole}.")
        with isolated_randomness(), self._agent.source.sample() as env:
            assert isinstance(env, Team)
            lines.append(f"Where agents have rewards of their own, the team's is their {env.reward_rule}.")
        return "\n".join(lines)


def _brief(space: spaces.Space) -> str:
    return f"Box{space.shape}" if isinstance(space, spaces.Box) else " ".join(str(space).split())[:80]


def configure_team(
    agent: GradientAgent,
    *,
    share_parameters: bool = True,
    team_reward: Literal["sum", "mean"] | None = None,
    use_state: bool = True,
) -> None:
    """The settings of a team, for `settings.including`. They give the agent its `team`.

    Args:
        share_parameters: Agents with equal spaces use one network, which is told which of them it acts for.
        team_reward: How the agents' rewards combine. Default: the mean for PettingZoo, and otherwise the sum.
        use_state: Training reads the environment's state(), if it has one, and otherwise all agents' observations.
    """
    agent.source = dataclasses.replace(agent.source, team=TeamRules(team_reward, use_state))
    agent.add_extension("team", Teamwork(agent, share_parameters))
