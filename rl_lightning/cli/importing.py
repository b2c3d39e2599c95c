"""`rl-lightning import`: a model of Stable-Baselines3 as a checkpoint, or an entry of its RL Zoo as a config."""

import argparse
import shlex

from rl_lightning.cli import config_files
from rl_lightning.cli.check import environment_named
from rl_lightning.cli.plain_parser import PlainParser
from rl_lightning.errors import SettingError, say, warn
from rl_lightning.files import check_output, locate, replacing

_OF_A_MODEL, _OF_THE_ZOO = ("env_kwargs", "wrappers", "normalization", "trust"), ("algorithm", "entry")
_YAML = (".yml", ".yaml")


def run(options: list[str]) -> None:
    parser = PlainParser(
        prog="rl-lightning import",
        description="Turn a model of Stable-Baselines3 into a checkpoint, or an entry of the RL Zoo into a config.",
    )
    add, as_yaml = parser.add_argument, config_files.inline
    add("file", help="a model's .zip file, or a hyper-parameter file such as ppo.yml")
    add("--env", required=True, type=environment_named, help="an id, MODULE:ID, or an import path")
    add("--output", help="default: agent.ckpt, or for the Zoo's settings config.yaml")
    add("--overwrite", action="store_true", help="replace an existing file")
    add = parser.add_argument_group("for a model").add_argument
    add("--env_kwargs", type=as_yaml, help="arguments for making the environment, such as '{length: 10}'")
    add("--wrappers", type=as_yaml, help="those that it was trained with, innermost first, without VecNormalize")
    add("--normalization", help="the file of its VecNormalize, or none; default: it is looked for beside the model")
    add("--trust", action="store_true", help="let that file be unpickled, which can run any code")
    add = parser.add_argument_group("for the Zoo's settings").add_argument
    add("--algorithm", help="such as ppo or ppo_lstm; default: the file's name")
    add("--entry", help="default: that of --env, or else atari or default")
    given = parser.parse_args(options)
    from_zoo = given.file.lower().endswith(_YAML)
    for name in (name for name in (_OF_A_MODEL if from_zoo else _OF_THE_ZOO) if getattr(given, name)):
        raise SettingError(f"--{name} is for {'a model' if from_zoo else 'a file of the Zoo'}, not for {given.file}.")
    (_write_config if from_zoo else _write_checkpoint)(given)


def _write_config(given: argparse.Namespace) -> None:
    from rl_lightning.importing.zoo import config_from

    path = check_output(output := given.output or "config.yaml", _YAML, given.overwrite)
    text, notes = config_from(locate(given.file), str(given.env), given.algorithm, given.entry)
    with replacing(path) as file:
        file.write(text.encode())
    for note in notes:
        warn(note)
    say(f"Wrote {output}. Train with:\n  rl-lightning fit --config {shlex.quote(output)}")


def _write_checkpoint(given: argparse.Namespace) -> None:
    from rl_lightning.cli.commands import names_foreign_code
    from rl_lightning.importing import from_stable_baselines3

    check_output(output := given.output or "agent.ckpt", (".ckpt",), given.overwrite)
    own = {name: value for name in _OF_A_MODEL if (value := getattr(given, name)) is not None}
    agent = from_stable_baselines3(given.file, given.env, **own)
    agent.save(output)
    where = f"--ckpt_path {shlex.quote(output)}" + " --trust" * names_foreign_code(
        {"model": {"init_args": dict(agent.hparams)}}
    )
    say(
        f"Wrote {output}, with a {type(agent).__name__}. Evaluate it, or train it on, with:\n"
        f"  rl-lightning test {where}\n  rl-lightning fit {where} --model.total_timesteps {agent.total_timesteps}"
    )
