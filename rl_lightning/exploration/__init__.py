"""Tabular learners, the parts with which a team of networks explores, and bonuses for novelty."""

from rl_lightning.core.bases.bonus import Bonus
from rl_lightning.exploration.cmae import CMAE
from rl_lightning.exploration.cooperative import CooperativeExploration
from rl_lightning.exploration.episodic_counts import EpisodicCounts
from rl_lightning.exploration.q_learning import QLearning
from rl_lightning.exploration.random_walk import RandomWalk
from rl_lightning.exploration.rnd import RND

__all__ = ["CMAE", "RND", "Bonus", "CooperativeExploration", "EpisodicCounts", "QLearning", "RandomWalk"]
