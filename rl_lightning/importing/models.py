"""An agent from a saved model of Stable-Baselines3."""

from typing import Any

from rl_lightning.core.bases.agent import Agent
from rl_lightning.errors import CheckpointError, Error, printable, warn
from rl_lightning.files import FilePath, locate, shown
from rl_lightning.importing import normalization as vec_normalize
from rl_lightning.importing.saved_model import SavedModel
from rl_lightning.importing.translation import Translation, activation_named, last_name
from rl_lightning.importing.weights import Weights
from rl_lightning.settings import EnvChoice, Settings

_BUILT_IN = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
# What the weights say themselves, or what only mattered for their first values.
_IN_THE_WEIGHTS = {"net_arch", "n_critics", "log_std_init", "ortho_init", "normalize_images"}
_IN_THE_WEIGHTS |= {"features_extractor_class", "features_extractor_kwargs"}


def _require_built_in(model: SavedModel, policy_kwargs: Settings) -> None:
    extractor = str(policy_kwargs.get("features_extractor_class", "stable_baselines3.FlattenExtractor"))
    activation = policy_kwargs.get("activation_fn", "nn.ReLU")
    obstacles = {
        f"the features extractor {extractor}": "stable_baselines3." not in extractor
        or last_name(extractor) not in _BUILT_IN,
        f"the activation {activation}": activation_named(activation) is None,
        "a clip_mean other than 2": model.data.get("use_sde") and policy_kwargs.get("clip_mean", 2) != 2,
    }
    for obstacle in (name for name in obstacles if obstacles[name]):
        raise CheckpointError(
            f"The policy in {shown(model.path)} has {printable(obstacle):.200}, which this library lacks."
        )


def _translate(model: SavedModel, weights: Weights, arguments: Settings) -> Translation:
    kept = {name: value for name, value in arguments["policy_kwargs"].items() if name not in _IN_THE_WEIGHTS}
    policy = "CnnPolicy" if any(weights.actor.encoders.values()) else "MlpPolicy"
    translation = Translation(model.algorithm, arguments | {"policy": policy, "policy_kwargs": kept})
    translation.settings |= weights.architecture()
    if not weights.on_policy and model.data.get("num_timesteps"):
        translation.settings["warmup_policy"] = "agent"  # a trained policy fills the memory better than chance does
        if model.algorithm == "DQN":
            translation.settings["exploration_initial_eps"] = model.data["exploration_rate"]
    return translation


def from_stable_baselines3(
    path: FilePath, env: EnvChoice, *, trust: bool = False, normalization: FilePath | None = None, **overrides: Any
) -> Agent:
    """An agent that acts as a saved PPO, A2C, DQN, SAC, TD3 or DDPG of Stable-Baselines3 does, and has its settings.

    It is at the start of a run: its optimisers and its memory are empty. Whatever has no counterpart is reported.

    Args:
        path: The zip file that `model.save` wrote.
        env: The environment that it was trained on, without `VecNormalize`.
        trust: Allow the statistics of a `VecNormalize` to be unpickled, which can run any code.
        normalization: The file that `VecNormalize.save` wrote, or "none". Default: it is looked for beside the model.
        **overrides: Settings of the agent, such as `wrappers`, `env_kwargs` or `total_timesteps`.
    """
    found = locate(path)
    model = SavedModel(found if found.is_file() or found.suffix == ".zip" else found.with_name(f"{found.name}.zip"))
    try:
        arguments: Settings = {"policy_kwargs": {}} | model.arguments()
        _require_built_in(model, arguments["policy_kwargs"])
        weights = Weights(model)
        translation = _translate(model, weights, arguments)
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration) as error:
        raise CheckpointError(
            f"{shown(model.path)} is not laid out as Stable-Baselines3's models are: {error!r:.200}."
        ) from None
    file = vec_normalize.find(model, normalization)
    statistics = file and vec_normalize.Statistics(file, trust)
    agent = translation.cls(env, **translation.settings | (statistics.settings if statistics else {}) | overrides)
    weights.put_into(agent, arguments["policy_kwargs"])
    if statistics:
        statistics.put_into(agent)
    for note in [*model.notes, *translation.notes, *(statistics.notes if statistics else ())]:
        warn(printable(note))
    return agent
