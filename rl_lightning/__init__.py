"""Reinforcement learning on the PyTorch Lightning Trainer.

Everything that needs torch is imported on first use, so that importing the package is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rl_lightning import envs as envs  # registers the environments
from rl_lightning.errors import CheckpointError, Error, SettingError, TrainingError

if TYPE_CHECKING:
    from rl_lightning.agents.a2c import A2C
    from rl_lightning.agents.crossq import CrossQ
    from rl_lightning.agents.ddpg import DDPG
    from rl_lightning.agents.dqn import DQN
    from rl_lightning.agents.mappo import MAPPO
    from rl_lightning.agents.noise import ActionNoise, GaussianNoise, OrnsteinUhlenbeckNoise
    from rl_lightning.agents.ppo import PPO
    from rl_lightning.agents.pqn import PQN
    from rl_lightning.agents.qmix import QMIX
    from rl_lightning.agents.qrdqn import QRDQN
    from rl_lightning.agents.reinforce import REINFORCE
    from rl_lightning.agents.sac import SAC
    from rl_lightning.agents.td3 import TD3
    from rl_lightning.agents.tqc import TQC
    from rl_lightning.checkup import check_env
    from rl_lightning.cli.diagnose import diagnose
    from rl_lightning.core.bases.agent import Agent, load
    from rl_lightning.core.bases.fixed_data import FixedDataAgent
    from rl_lightning.core.bases.gradient_agent import ActorCritic
    from rl_lightning.core.bases.off_policy import OffPolicyAgent
    from rl_lightning.core.bases.on_policy import OnPolicyAgent
    from rl_lightning.core.data.demonstrations import record
    from rl_lightning.core.diagnostics import Diagnostics
    from rl_lightning.core.estimates.judge import evaluate_offline
    from rl_lightning.core.estimates.recommending import recommend
    from rl_lightning.core.loop.progress import ProgressBar
    from rl_lightning.core.output.exporting import export
    from rl_lightning.core.output.video import film, record_video
    from rl_lightning.exploration import CMAE, RND, CooperativeExploration, EpisodicCounts, QLearning, RandomWalk
    from rl_lightning.hierarchy import Counterfactual, MetaTeleporter, Teleporter
    from rl_lightning.imitation import BC, DAgger
    from rl_lightning.importing import from_stable_baselines3
    from rl_lightning.memory import Demonstrations, ReplayMemory
    from rl_lightning.metareasoning import BMPS, LearnedSearch
    from rl_lightning.offline import CQL, IQL, TD3BC
    from rl_lightning.rewards import AIRL, GAIL, FineTunedReward, FrozenReward, MultiLevelGAN, OfflineGAN, Preferences

__version__ = "0.1.0"

_GENERAL = ("A2C", "CrossQ", "DDPG", "DQN", "MAPPO", "PPO", "PQN", "QMIX", "QRDQN", "REINFORCE", "SAC", "TD3", "TQC")
_ALGORITHMS = {name: f"agents.{name.lower()}" for name in _GENERAL}
_ALGORITHMS |= dict.fromkeys(("BC", "DAgger"), "imitation") | dict.fromkeys(("CMAE", "QLearning"), "exploration")
_ALGORITHMS |= dict.fromkeys(("Teleporter", "MetaTeleporter", "Counterfactual"), "hierarchy")
_ALGORITHMS |= dict.fromkeys(("BMPS", "LearnedSearch"), "metareasoning")
_ALGORITHMS |= dict.fromkeys(("MultiLevelGAN", "OfflineGAN"), "rewards")
_ALGORITHMS |= dict.fromkeys(("CQL", "IQL", "TD3BC"), "offline")
_HOMES = _ALGORITHMS | dict.fromkeys(("AIRL", "GAIL", "FineTunedReward", "FrozenReward", "Preferences"), "rewards")
_HOMES |= dict.fromkeys(("ActionNoise", "GaussianNoise", "OrnsteinUhlenbeckNoise"), "agents.noise")
_HOMES |= dict.fromkeys(("Demonstrations", "ReplayMemory"), "memory") | {"record": "core.data.demonstrations"}
_HOMES |= dict.fromkeys(("Agent", "load"), "core.bases.agent") | {"ProgressBar": "core.loop.progress"}
_HOMES |= dict.fromkeys(("film", "record_video"), "core.output.video") | {"export": "core.output.exporting"}
_HOMES |= {"check_env": "checkup"} | dict.fromkeys(("CooperativeExploration", "RandomWalk"), "exploration")
_HOMES |= dict.fromkeys(("EpisodicCounts", "RND"), "exploration")
_HOMES |= {"OffPolicyAgent": "core.bases.off_policy", "OnPolicyAgent": "core.bases.on_policy"}
_HOMES |= {"ActorCritic": "core.bases.gradient_agent", "FixedDataAgent": "core.bases.fixed_data"}
_HOMES |= {"evaluate_offline": "core.estimates.judge", "recommend": "core.estimates.recommending"}
_HOMES |= {"Diagnostics": "core.diagnostics", "diagnose": "cli.diagnose", "from_stable_baselines3": "importing"}
__all__ = ["A2C", "DDPG", "DQN", "PPO", "REINFORCE", "SAC", "TD3", "Agent", "OffPolicyAgent", "OnPolicyAgent"]
__all__ += ["MAPPO", "PQN", "QMIX", "QRDQN", "TQC", "CooperativeExploration", "CrossQ", "RandomWalk"]
__all__ += ["BC", "BMPS", "CMAE", "Counterfactual", "DAgger", "LearnedSearch", "MetaTeleporter", "QLearning"]
__all__ += ["AIRL", "GAIL", "FineTunedReward", "FrozenReward", "MultiLevelGAN", "OfflineGAN", "Teleporter"]
__all__ += ["ActionNoise", "Demonstrations", "GaussianNoise", "OrnsteinUhlenbeckNoise", "ProgressBar", "ReplayMemory"]
__all__ += ["CQL", "IQL", "RND", "TD3BC", "ActorCritic", "EpisodicCounts", "FixedDataAgent", "Preferences"]
__all__ += ["Diagnostics", "diagnose", "evaluate_offline", "from_stable_baselines3", "recommend"]
__all__ += ["check_env", "export", "film", "load", "record", "record_video"]
__all__ += ["CheckpointError", "Error", "SettingError", "TrainingError"]
_FAMILIES = ("exploration", "hierarchy", "imitation", "metareasoning", "offline", "rewards")
_PUBLIC_PACKAGES = ("envs", "functional", "memory", "networks", *_FAMILIES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _PUBLIC_PACKAGES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PUBLIC_PACKAGES]
