"""From environments to transitions and finished episodes."""

from rl_lightning.core.collect.collector import Collector, Episode
from rl_lightning.core.collect.environments import EnvSource
from rl_lightning.core.collect.evaluation import require_same_spaces
from rl_lightning.core.collect.facts import EnvFacts

__all__ = ["Collector", "EnvFacts", "EnvSource", "Episode", "require_same_spaces"]
