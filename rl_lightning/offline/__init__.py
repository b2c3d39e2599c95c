"""Agents that learn from a log's rewards, and need no environment."""

from rl_lightning.offline.cql import CQL
from rl_lightning.offline.iql import IQL
from rl_lightning.offline.td3bc import TD3BC

__all__ = ["CQL", "IQL", "TD3BC"]
