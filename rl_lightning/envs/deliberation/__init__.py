"""Tasks in which each computation has a cost, and the agent then acts on what it believes (Callaway et al., 2018)."""

from rl_lightning.envs.deliberation.cost_grid import CostGridEnv
from rl_lightning.envs.deliberation.env import BanditEnv, BeliefEnv, DecisionEnv, MouselabEnv, StoppingEnv
from rl_lightning.envs.deliberation.problem import Problem
from rl_lightning.envs.deliberation.search import SearchEnv

__all__ = ["BanditEnv", "BeliefEnv", "CostGridEnv", "DecisionEnv", "MouselabEnv", "Problem", "SearchEnv", "StoppingEnv"]
