"""Tasks in which an agent pays for each computation, and then acts on what it believes (Callaway et al., 2018)."""

from rl_lightning.envs.deliberation.cost_grid import CostGridEnv
from rl_lightning.envs.deliberation.env import BanditEnv, MouselabEnv, StoppingEnv
from rl_lightning.envs.deliberation.search import SearchEnv

__all__ = ["BanditEnv", "CostGridEnv", "MouselabEnv", "SearchEnv", "StoppingEnv"]
