"""Prepares the typed options for the parser: a checkpoint's saved config first, then files, then the options."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rl_lightning import settings
from rl_lightning.cli import config_files, presets
from rl_lightning.core.store import checkpoints
from rl_lightning.core.store.trust import require_trusted
from rl_lightning.errors import CheckpointError, SettingError
from rl_lightning.state import State


@dataclass
class Request:
    """The parser's arguments, and the checkpoint that they name, if any."""

    args: list[str]
    checkpoint: State | None = None
    typed: set[str] = field(default_factory=set)
    beyond_text: dict[str, Any] = field(default_factory=dict)  # saved settings that the parser cannot carry


def pairs_of(options: list[str]) -> list[tuple[str, str | None]]:
    """Each option's name, and its value unless it is a flag."""
    pairs: list[tuple[str, str | None]] = []
    for word in options:
        if word.startswith("--") or word in ("-c", "-h"):
            name, equals, value = word.partition("=")
            pairs.append(("--config" if name == "-c" else name, value if equals else None))
        elif pairs and pairs[-1][1] is None:
            pairs[-1] = (pairs[-1][0], word)
        else:
            raise SettingError(f"{word!r} follows no option. For a preset or a file, write --config {word}.")
    return pairs


def _refuse_own_rate(value: Any, name: str = "") -> None:
    """Here an optimiser's `lr` is still known to be the user's. The parser later fills in the class's default."""
    if re.search(r"optimizer\.(init_args\.)?lr$", name):
        raise SettingError(f"Leave out {name.lstrip('-.')}: an optimiser's rate is the agent's learning_rate.")
    for key, item in value.items() if isinstance(value, dict) else ():
        _refuse_own_rate(item, f"{name}.{key}")


def without_default_rates(init_args: dict[str, Any]) -> None:
    """Remove the `lr` that the parser filled in."""
    for name, value in init_args.items():
        if name.endswith("optimizer") and isinstance(value, dict):
            value.get("init_args", {}).pop("lr", None)


def _as_option(config: dict[str, Any]) -> str:
    _refuse_own_rate(config)
    return f"--config={json.dumps(config_files.tidy(config), default=str)}"


def _for_command(config: dict[str, Any], command: str) -> dict[str, Any]:
    """Evaluating needs the agent's settings, and nothing of the machine or the callbacks that it trained with."""
    return config if command == "fit" else {key: config[key] for key in ("model", "threads") if key in config}


def prepare(command: str, options: list[str]) -> Request:
    """Read the files that the options name."""
    pairs = pairs_of(options)
    request = Request([], typed={name.removeprefix("--") for name, _ in pairs})
    path, folder, files = None, None, []
    named: list[Any] = []  # what the user wrote, and so trusts
    # Files come first wherever they stand, so that a typed option always wins; the algorithm comes before its settings.
    for name, value in sorted(pairs, key=lambda pair: pair[0] != "--model"):
        if name == "--config" and value is not None:
            config = config_files.read(presets.find(value))
            named.append(config)
            path, folder = path or config.get("ckpt_path"), folder or config.get("run_folder")
            files.append(_as_option(_for_command(config, command) | {k: config[k] for k in config if k == "ckpt_path"}))
        else:
            _refuse_own_rate(config_files.inline(value) if name.endswith("optimizer") else None, name)
            named.append(config_files.inline(value))
            path, folder = value if name == "--ckpt_path" else path, value if name == "--run_folder" else folder
            if name == "--model.reward" and re.fullmatch(r"preset:.*|.*\.ckpt", value or ""):
                value = json.dumps({"class_path": "rl_lightning.FrozenReward", "init_args": {"model": value}})
            request.args.append(name if value is None else f"{name}={config_files.tidy(value, name)}")
    if command == "fit" and folder and (last := Path(str(folder)).expanduser() / "checkpoints/last.ckpt").is_file():
        path = str(last)
        request.args.append(f"--ckpt_path={path}")
    if path is not None:
        request.checkpoint = checkpoints.read(path)
        saved = _for_command(_saved_config(request, path), command)
        if "trust" not in request.typed:
            require_trusted(_without(_without_typed(saved, request.typed), set(_texts(named))), path)
        files.insert(0, _as_option(saved))
    elif command == "test" and not any("help" in name or name in ("-h", "print_config") for name in request.typed):
        raise SettingError("test needs --ckpt_path, such as lightning_logs/version_0/checkpoints/best.ckpt.")
    elif command == "predict" and not files and "model" not in request.typed:
        files = ["--model=BC"]  # it takes any spaces, and only carries the environment's settings
    request.args[:0] = [command, *files]
    return request


@contextmanager
def naming_lines(options: list[str]) -> Iterator[None]:
    """Add the file and the line to an error that comes from a user's config file."""
    pairs = pairs_of(options)
    try:
        yield
    except SettingError as error:
        typed = {name.lstrip("-") for name, _ in pairs}
        for path in reversed([Path(value).expanduser() for name, value in pairs if name == "--config" and value]):
            with suppress(SettingError, yaml.YAMLError):
                if str(path) not in str(error) and (line := config_files.line_behind(str(error), path, typed)):
                    error.args = (f"{path}, line {line}: {error}",)
                    break
        raise


def _saved_config(request: Request, path: str) -> dict[str, Any]:
    record = checkpoints.record_of(request.checkpoint)
    if record["class_path"] is None:
        raise CheckpointError(f"{path} holds a {record['algorithm']}, which cannot be imported. Open it from Python.")
    init_args = {}
    for name, value in record["settings"].items():
        if settings.is_unsaved(value):
            if f"model.{name}" not in request.typed and f"model.init_args.{name}" not in request.typed:
                raise CheckpointError(f"{path} could not hold {name}, a Python object. Give --model.{name} again.")
        elif _survives_as_text(value, exact=name.endswith("env_kwargs")):
            init_args[name] = copy.deepcopy(value)
        else:
            request.beyond_text[name] = value
    without_default_rates(init_args)
    config = copy.deepcopy(record["config"] or {})
    return config | {"model": {"class_path": record["class_path"], "init_args": init_args}}


def _survives_as_text(value: Any, exact: bool) -> bool:
    try:
        return json.loads(json.dumps(value)) == value or not exact
    except TypeError:
        return False


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def _without(value: Any, names: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: _without(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(item, names) for item in value]
    return None if isinstance(value, str) and value in names else value


def _without_typed(config: dict[str, Any], typed: set[str]) -> dict[str, Any]:
    """What is checked for trust. An id that the user types replaces the saved one before anything imports it."""
    skipped = {"init_from", *(name for name in ("env", "eval_env") if f"model.{name}" in typed)}
    model = config["model"]
    kept = {k: v for k, v in model["init_args"].items() if k not in skipped or not isinstance(v, str)}
    return config | {"model": model | {"init_args": kept}}
