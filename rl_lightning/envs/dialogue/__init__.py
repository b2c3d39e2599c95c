"""Task-oriented dialogue at the level of acts: a simulated user with MultiWOZ's goals and databases."""

from rl_lightning.envs.dialogue.env import DialogueEnv
from rl_lightning.envs.dialogue.rule_policy import RulePolicy

__all__ = ["DialogueEnv", "RulePolicy"]
