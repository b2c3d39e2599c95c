"""The options of `fit`, `test` and `predict`, on LightningCLI's parser."""

import inspect
import re
from argparse import HelpFormatter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn
from unittest.mock import patch

import gymnasium as gym
import jsonargparse._util
import lightning.pytorch as pl
import yaml
from jsonargparse import Namespace
from jsonargparse.typing import register_type
from lightning.pytorch.cli import LightningArgumentParser

import rl_lightning
from rl_lightning import parts, settings, trust
from rl_lightning.cli import config_files, logs, predict
from rl_lightning.cli.arguments import Request
from rl_lightning.core.bases.agent import Agent
from rl_lightning.errors import CheckpointError, SettingError


def _partial_recipe(given: Any) -> dict[str, Any]:
    """Takes a `class_path` that the parser would refuse: a function, a PettingZoo class, or part of a call."""
    spec = given.as_dict() if isinstance(given, Namespace) else given
    if not parts.is_spec(spec):
        raise ValueError("Expected a class_path")
    jsonargparse._util.check_import_path(spec["class_path"])
    target, stated = trust.import_path(spec["class_path"]), spec.get("init_args") or {}
    if not (inspect.isclass(target) and issubclass(target, gym.Env)):
        return spec
    own = [each.parameter for each in settings.parameters(target.__mro__).values()]
    missing = [each.name for each in own if each.default is each.empty and stated.get(each.name) is None]
    if not missing:
        raise ValueError("The parser checks a whole recipe itself")
    return spec | {"init_args": {key: value for key, value in stated.items() if key not in missing}}


def _as_namespace(given: Any) -> Namespace:
    """The form to which a later option such as `--model.env.length` can add."""
    spec = _partial_recipe(given)
    return Namespace(**spec | {"init_args": Namespace(**spec.get("init_args") or {})})


register_type(settings.ClassPath, _partial_recipe, _as_namespace, type_check=lambda *_: False)


def algorithms() -> list[type]:
    """The library's algorithms. Importing them lets `--model PPO` find one by its name alone."""
    return [getattr(rl_lightning, name) for name in rl_lightning._ALGORITHMS]


class Parser(LightningArgumentParser):
    """Raises `SettingError` where the stock parser prints its whole usage."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise SettingError(message)

    def plain(self, config: Namespace) -> settings.Settings:
        """A parsed config as plain values."""
        plain = yaml.safe_load(self.dump(config, skip_unset=False, format="yaml"))
        for name in ("env_kwargs", "eval_env_kwargs"):
            if isinstance(parsed := config.get(f"model.init_args.{name}"), dict):
                plain["model"]["init_args"][name] = _with_text(plain["model"]["init_args"][name], parsed)
        return plain

    def format_help(self, *formatter: HelpFormatter | None) -> str:
        """Without the lists of known subclasses, which run to hundreds of torch's modules."""
        return re.sub(r",\s+known\s+subclasses:[^)]*\)", ")", super().format_help(*formatter))


def _with_text(dumped: Any, parsed: Any) -> Any:
    """Dumping reads untyped text as YAML once more, so that "no" would turn false. This puts the text back."""
    if isinstance(parsed, dict) and isinstance(dumped, dict):
        return {key: _with_text(value, parsed.get(key)) for key, value in dumped.items()}
    if isinstance(parsed, list) and isinstance(dumped, list):
        return list(map(_with_text, dumped, parsed))
    return parsed if isinstance(parsed, str) else dumped


def parser_of(command: str) -> Parser:
    algorithms()
    header = [f"lightning.pytorch=={pl.__version__}"]
    parser = Parser(prog=f"rl-lightning {command}", description="", dump_header=header)
    add = parser.add_argument
    add("-c", "--config", action="config", help="A preset's name, or a YAML file.")
    add("--seed_everything", type=bool | int, default=0, help="The seed. True draws one, and false seeds nothing.")
    add("--ckpt_path", type=str | None, help="A checkpoint's path or URL. Typed options win over its saved ones.")
    add("--trust", action="store_true", help="Let the checkpoint name code to import and run.")
    add("--threads", type=int | None, help="Threads of torch on each rank. Default: its own choice.")
    if command == "fit":
        add("--monitor", type=str | None, help="The scalar that chooses best.ckpt. Default: mostly eval/return.")
        add("--monitor_mode", type=Literal["max", "min"], default="max", help="Whether its best is highest or lowest.")
        add("--run_folder", type=str | None, help="In place of lightning_logs/version_N. A run in it resumes.")
        add("--format_version", type=int, default=config_files.FORMAT_VERSION, help="Of a config file.")
    else:
        usual = "the agent's eval_episodes" if command == "test" else "10, or 1 for a video"
        add("--episodes", type=int | None, help=f"Default: {usual}.")
        add("--deterministic", type=bool | None, help="Take the best action, or sample. Default: eval_deterministic.")
        logs.add_arguments(parser, command)
    if command == "predict":
        predict.add_arguments(parser)
    parser.add_lightning_class_args(pl.Trainer, "trainer")
    parser.set_defaults({"trainer.devices": 1, "trainer.enable_model_summary": False})
    parser.add_lightning_class_args(Agent, "model", subclass_mode=True, required=False)
    return parser


@contextmanager
def gated(request: Request) -> Iterator[None]:
    """The parser imports what it reads. Make it ask `trust` first, as the library's own imports do.

    Its public allowlist is global and knows only prefixes, so this replaces the check that precedes each import.
    """
    refusals, own_check = [], jsonargparse._util.check_import_path

    def check(path: str) -> None:
        try:
            trust.require(request.mark(path))
        except CheckpointError as error:
            refusals.append(error)
            raise
        request.named.add(path)  # it asks again under the class's other names
        own_check(path)

    with patch.object(jsonargparse._util, "check_import_path", check):
        try:
            yield
        except Exception:
            if refusals:  # it takes a refusal for a value of the wrong type
                raise refusals[0] from None
            raise
