"""The part that a team takes as `exploration`: it chooses the actions of some training episodes."""

from torch import nn

from rl_lightning.core.bases.extensions import Extension
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.bases.teamwork import Teamwork
from rl_lightning.parts import Part


class Exploration(Part, Extension):
    """A subclass writes `around`, and whichever other hooks of an extension it needs."""

    agent: GradientAgent
    team: Teamwork

    def attach(self, agent: GradientAgent, team: Teamwork) -> nn.Module | None:
        """Build any networks. They become `agent.exploration_model`, and so move to its device and checkpoints."""
        self.agent, self.team = agent, team
        return None
