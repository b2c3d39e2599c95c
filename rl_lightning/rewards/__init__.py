"""Rewards that are learned from demonstrations, or from a teacher's preferences."""

from rl_lightning.core.bases.learned_reward import LearnedReward
from rl_lightning.rewards.airl import AIRL
from rl_lightning.rewards.comparison import compare
from rl_lightning.rewards.gail import GAIL
from rl_lightning.rewards.multi_level import MultiLevelGAN
from rl_lightning.rewards.offline_gan import OfflineGAN
from rl_lightning.rewards.preferences import Preferences
from rl_lightning.rewards.pretrained import FineTunedReward, FrozenReward
from rl_lightning.rewards.teachers import ScriptedTeacher

__all__ = ["AIRL", "GAIL", "FineTunedReward", "FrozenReward", "LearnedReward", "MultiLevelGAN", "OfflineGAN", "compare"]
__all__ += ["Preferences", "ScriptedTeacher"]
