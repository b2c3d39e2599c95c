"""An entry of one of the RL Zoo's hyper-parameter files, as a config file."""

import ast
from typing import Any

import gymnasium
import yaml

from rl_lightning.errors import SettingError, printable, suggest
from rl_lightning.files import Location, shown
from rl_lightning.importing.translation import Translation, last_name, spec
from rl_lightning.settings import Settings
from rl_lightning.yaml_files import Loader, reading, text_of

_ALGORITHMS = {name.lower(): name for name in ("PPO", "A2C", "DQN", "SAC", "TD3", "DDPG", "QRDQN", "TQC", "CrossQ")}
_ALGORITHMS["ppo_lstm"] = "PPO"
_EXPRESSIONS = ("policy_kwargs", "replay_buffer_kwargs", "normalize", "env_kwargs")  # which the Zoo gives to `eval`
_LONGEST_EXPRESSION = 2000
_THEIR_PACKAGES = ("rl_zoo3.", "rl_zoo.", "utils.", "sb3_contrib.", "stable_baselines3.")
_NORMALIZATION = {"norm_obs": "normalize_observations", "norm_reward": "normalize_rewards"}


def _value(node: ast.expr) -> Any:
    """Literals and `dict(...)` as values, and anything else, such as `nn.ReLU`, as its text. Nothing is run."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {each.arg or "**": _value(each.value) for each in node.keywords}
    if isinstance(node, ast.Dict):
        return {str(key and _value(key)): _value(item) for key, item in zip(node.keys, node.values, strict=True)}
    if isinstance(node, ast.List | ast.Tuple):
        return list(map(_value, node.elts))
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return ast.unparse(node)


def _expression(name: str, text: str) -> Any:
    if len(text) > _LONGEST_EXPRESSION:
        raise SettingError(f"{name} has {len(text):,} characters, and may have {_LONGEST_EXPRESSION:,}.")
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        raise SettingError(f"{name} is no Python expression: {text!r:.100}.") from None


def _entry(path: Location, env: str, name: str | None) -> tuple[str, Settings]:
    """The Zoo takes the environment's own entry, or else "atari" for a game, or else "default"."""
    with reading(path):
        entries = yaml.load(text_of(path), Loader)
    if not isinstance(entries, dict) or not any(isinstance(each, dict) for each in entries.values()):
        raise SettingError(f"{shown(path)} must hold an entry for each environment, as the RL Zoo's files do.")
    is_atari = env.startswith("ALE/") or "NoFrameskip" in env
    for key in [name] if name else [env, *["atari"] * is_atari, "default"]:
        if isinstance(entries.get(key), dict):
            return key, {str(setting): value for setting, value in entries[key].items()}
    near = suggest(name or env, map(str, entries))
    raise SettingError(f"{shown(path)} has no entry {name or env}.{near} --entry takes another's settings.")


def _atari(translation: Translation, options: Settings, env: str) -> list[Settings]:
    translation.lacks(
        "env_wrapper",
        "AtariWrapper",
        "Gymnasium's AtariPreprocessing takes its place: it presses no FIRE at a reset, and a lost life ends nothing.",
    )
    if "NoFrameskip" not in env:
        translation.settings.setdefault("env_kwargs", {}).setdefault("frameskip", 1)  # the wrapper skips frames
    same = {name: options[name] for name in ("noop_max", "frame_skip", "screen_size") if name in options}
    clipping = [spec("gymnasium.wrappers.ClipReward", min_reward=-1, max_reward=1)] * options.get("clip_reward", True)
    return [spec("gymnasium.wrappers.AtariPreprocessing", **same), *clipping]


def _wrappers(translation: Translation, given: Any, env: str) -> list[Settings]:
    wrappers = []
    for each in given if isinstance(given, list) else [given]:
        path, options = next(iter(each.items()), ("", None)) if isinstance(each, dict) else (each, None)
        path, options = str(path), options if isinstance(options, dict) else {}
        name = last_name(path).removeprefix("YAMLCompat")
        if name == "AtariWrapper":
            wrappers += _atari(translation, options, env)
        elif (path.startswith("gym") or "YAMLCompat" in path) and hasattr(gymnasium.wrappers, name):
            wrappers.append(spec(f"gymnasium.wrappers.{name}", **options))
        elif path.startswith((*_THEIR_PACKAGES, "gym.", "gymnasium.")):
            translation.lacks("env_wrapper", path)
        else:
            wrappers.append(spec(path, **options))
    return wrappers


def config_from(path: Location, env: str, algorithm: str | None, name: str | None) -> tuple[str, list[str]]:
    """The text of a config, and its notes on what has no counterpart, which the text has as comments too."""
    name, entry = _entry(path, env, name)
    entry |= {key: _expression(key, entry[key]) for key in _EXPRESSIONS if isinstance(entry.get(key), str)}
    if "model_class" in entry:  # of her.yml
        entry.setdefault("replay_buffer_class", "HerReplayBuffer")
    kind = str(algorithm or entry.get("model_class") or path.stem).lower()
    if kind not in _ALGORITHMS:
        raise SettingError(f"Give --algorithm as one of {', '.join(_ALGORITHMS)}. {kind!r:.50} is none of them.")
    entry.pop("model_class", None)
    wrappers, frames, normalize = (entry.pop(key, None) for key in ("env_wrapper", "frame_stack", "normalize"))
    seed = entry.pop("seed", None)
    translation = Translation(_ALGORITHMS[kind], entry)
    if normalize:
        options = dict.fromkeys(_NORMALIZATION, True) | (normalize if isinstance(normalize, dict) else {})
        for key in options.keys() - {"gamma"}:
            translation.set(_NORMALIZATION.get(key, key), options[key])
    chosen = _wrappers(translation, wrappers, env) if wrappers else []
    if frames:
        chosen.append(spec("gymnasium.wrappers.FrameStackObservation", stack_size=frames, padding_type="zero"))
    if translation.algorithm in ("PPO", "A2C") and "log_std_init" in translation.settings:
        translation.notes.append(
            "log_std_init is the same only for actions from -1 to 1. Here it refers to that range."
        )
    if isinstance(budget := translation.settings.get("total_timesteps"), float):
        translation.settings["total_timesteps"] = int(budget)
    settings = {"env": env, **({"wrappers": chosen} if chosen else {}), **dict(sorted(translation.settings.items()))}
    config = {} if seed is None else {"seed_everything": seed}
    config["model"] = spec(f"rl_lightning.{translation.algorithm}", **settings)
    notes = [printable(note) for note in translation.notes]
    lines = [printable(f"The entry {name} of {path.name}, in the RL Zoo's format."), *notes]
    comments = "".join(f"# {' '.join(line.split())}\n" for line in lines)
    return comments + yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None), notes
