"""From environments to transitions and finished episodes."""

from rl_lightning.core.collect.collector import Collector, Episode
from rl_lightning.core.collect.environments import EnvFacts, EnvSource
from rl_lightning.core.collect.evaluation import require_same_spaces

__all__ = ["Collector", "EnvFacts", "EnvSource", "Episode", "require_same_spaces"]
