"""Tabular learners for tasks with discrete states, for one agent or a team."""

from rl_lightning.exploration.cmae import CMAE
from rl_lightning.exploration.q_learning import QLearning

__all__ = ["CMAE", "QLearning"]
