"""`rl-lightning check`: what would go wrong with an environment, and what would work."""

import sys
from pathlib import Path
from typing import Any

from rl_lightning.cli import config_files, presets
from rl_lightning.cli.plain_parser import PlainParser
from rl_lightning.errors import SettingError

_SETTINGS = ("env", "env_kwargs", "wrappers", "vectorization_mode", "eval_n_envs")


def run(options: list[str]) -> None:
    parser = PlainParser(
        prog="rl-lightning check",
        description="Play a few episodes at random, and report what would go wrong in training, whether a resume "
        "would be exact, the speed, and which agents fit. The status is 1 if there is a problem.",
    )
    add, as_yaml = parser.add_argument, config_files.inline
    add("env", nargs="?", type=environment_named, help="an id, MODULE:ID, or the import path of a class or function")
    add("-c", "--config", help="take the environment and its settings from a preset or a YAML file")
    add("--env_kwargs", type=as_yaml, help="arguments for making it, such as '{length: 10}'")
    add("--wrappers", type=as_yaml, help="a list, innermost first, such as '[gymnasium.wrappers.FlattenObservation]'")
    add("--vectorization_mode", choices=("sync", "async", "vector_entry_point"), help="default: sync")
    add("--eval_n_envs", type=int, help="environments that an evaluation has open at once; default: 10")
    add("--episodes", type=int, help="how many to play; default: 5")
    add("--seconds", type=float, help="the most time for those; default: 20")
    given = {name: value for name, value in vars(parser.parse_args(options)).items() if value is not None}
    if "config" in given:
        model = config_files.read(presets.find(given.pop("config"))).get("model")
        stated = (model.get("init_args") or {}) if isinstance(model, dict) else {}
        given = {name: stated[name] for name in _SETTINGS if stated.get(name) is not None} | given
    if "env" not in given:
        raise SettingError("Name an environment, as in `rl-lightning check CartPole-v1`, or a --config that has one.")

    from rl_lightning import check_env

    if not check_env(**given).ok:
        sys.exit(1)


def environment_named(text: str) -> Any:
    if text.endswith(".py"):
        raise SettingError(f"Name the environment in {text}, as {Path(text).stem}.CLASS or {Path(text).stem}:ID.")
    return config_files.inline(text) if text.startswith("{") else text
