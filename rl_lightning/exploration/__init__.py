"""Tabular learners for one agent or a team, and the parts with which a team of networks explores."""

from rl_lightning.exploration.cmae import CMAE
from rl_lightning.exploration.cooperative import CooperativeExploration
from rl_lightning.exploration.q_learning import QLearning
from rl_lightning.exploration.random_walk import RandomWalk

__all__ = ["CMAE", "CooperativeExploration", "QLearning", "RandomWalk"]
