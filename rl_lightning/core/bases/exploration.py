"""The part that a team takes as `exploration`: it chooses the actions of some training episodes."""

from torch import nn

from rl_lightning.core.bases.extensions import Extension
from rl_lightning.core.bases.team_agent import TeamAgent
from rl_lightning.parts import Part


class Exploration(Part, Extension):
    """A subclass writes `around`, and whichever other hooks of an extension it needs."""

    agent: TeamAgent

    def attach(self, agent: TeamAgent) -> nn.Module | None:
        """Build any networks. They become `agent.exploration_model`, and so move to its device and checkpoints."""
        self.agent = agent
        return None
