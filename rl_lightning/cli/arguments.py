"""Prepares the typed options for the parser: a checkpoint's saved config first, then files, then the options."""

import copy
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rl_lightning import parts, settings, trust
from rl_lightning.cli import appends, config_files, presets
from rl_lightning.cli.folders import Folder, stamp_of
from rl_lightning.core.store import checkpoints
from rl_lightning.errors import CheckpointError, SettingError
from rl_lightning.settings import Settings
from rl_lightning.state import State

# What a checkpoint may say beside its agent's settings.
_SAVED = ("seed_everything", "threads", "monitor", "monitor_mode", "trainer")


@dataclass
class Request:
    """The parser's arguments, and the checkpoint that they name, if any."""

    command: str
    args: list[str] = field(default_factory=list)
    checkpoint: State | None = None
    untrusted: str | None = None  # the checkpoint's path, unless --trust was typed
    typed: set[str] = field(default_factory=set)  # the names of the typed options
    entries: set[str] = field(default_factory=set)  # those, and the keys of a typed dictionary, as "model.env_kwargs.g"
    named: set[str] = field(default_factory=set)  # the text of the user's own options and files
    beyond_text: Settings = field(default_factory=dict)  # saved settings that the parser cannot carry
    given: list[str] = field(default_factory=list)  # the options, as they were typed
    saved: Settings = field(default_factory=dict)  # the checkpoint's config. The first of `args` comes from it
    stamp: Any = None  # of the checkpoint's file, before it was read
    appended: appends.Appended = field(default_factory=dict)  # by this command and the run's earlier ones

    def mark(self, value: Any) -> Any:
        """Parsed settings, in which all text that the user did not give counts as the checkpoint's."""
        return value if self.untrusted is None else trust.mark(value, self.untrusted, self._is_named)

    def _is_named(self, text: str) -> bool:
        found = trust.imported(text)  # the parser may spell a path differently
        return text in self.named or (found is not None and any(found is trust.imported(each) for each in self.named))

    def earlier(self, name: str, default: Any) -> Any:
        """What the run's last command noted in the checkpoint."""
        config = self.checkpoint and self.checkpoint[checkpoints.KEY]["config"]
        return (config or {}).get("command", {}).get(name, default)

    def has_typed(self, setting: str) -> bool:
        """Whether a setting such as "model.memory" was typed, or one inside it."""
        return any(f"{config_files.without_init_args(name)}.".startswith(f"{setting}.") for name in self.typed)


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


def without_default_rates(init_args: Settings) -> None:
    """Remove the `lr` that the parser filled in."""
    for name, value in init_args.items():
        if name.endswith("optimizer") and isinstance(value, dict):
            value.get("init_args", {}).pop("lr", None)


def as_option(config: Settings) -> str:
    _refuse_own_rate(config)
    return f"--config={json.dumps(config_files.tidy(config), default=str, ensure_ascii=False)}"


def _for_command(config: Settings, command: str) -> Settings:
    """Evaluating needs the agent's settings, and nothing of the machine or the callbacks that it trained with."""
    return config if command == "fit" else {key: config[key] for key in ("model", "threads") if key in config}


def prepare(command: str, options: list[str]) -> Request:
    pairs = pairs_of(options)
    request = Request(command, given=options, typed={name.removeprefix("--") for name, _ in pairs})
    path, folder, files, added = None, None, [], list[tuple[str, str]]()
    # Files come first wherever they stand, so that a typed option always wins; the algorithm comes before its settings.
    for name, value in sorted(pairs, key=lambda pair: pair[0] != "--model"):
        if name == "--config" and value is not None:
            config = config_files.read(presets.find(value))
            request.named.update(_texts_within_limits(config))
            added += appends.found_in(config)
            path, folder = path or config.get("ckpt_path"), folder or config.get("run_folder")
            files.append(as_option(_for_command(config, command) | {k: config[k] for k in config if k == "ckpt_path"}))
        else:
            _refuse_own_rate(config_files.inline(value) if name.endswith("optimizer") else None, name)
            request.named.update(_texts_within_limits(inline := config_files.inline(value, name)))
            added += appends.found_in(inline, name.removeprefix("--"))
            key = config_files.without_init_args(name.removeprefix("--"))
            request.entries.update([key, *(f"{key}.{entry}" for entry in (inline if isinstance(inline, dict) else ()))])
            path, folder = value if name == "--ckpt_path" else path, value if name == "--run_folder" else folder
            if name == "--model.reward" and re.fullmatch(r"preset:.*|.*\.ckpt", value or ""):
                value = json.dumps({"class_path": "rl_lightning.FrozenReward", "init_args": {"model": value}})
            if isinstance(inline, dict) and inline.keys() & {"problem", "unknowns"}:
                value = yaml.safe_dump(inline, sort_keys=False)  # which quotes the problem's names for the parser
            if value == "null" and (inner := re.fullmatch(r"model\.(reward|curiosity)\.(\w+)", key)):
                # The parser would hand an untyped setting of a part the word None.
                name, value = f"--model.{inner[1]}", json.dumps({"init_args": {inner[2]: None}})
            request.args.append(name if value is None else f"{name}={config_files.tidy(value, name)}")
    for key, entry in added:
        request.appended.setdefault(key, []).append(entry)
    if again := command == "fit" and folder and stamp_of(last := Folder(str(folder)).checkpoint("last")) is not None:
        path = last
        request.args.append(f"--ckpt_path={path}")
    if path is not None:
        request.stamp, request.checkpoint = stamp_of(str(path)), checkpoints.read(str(path))
        request.untrusted = None if "trust" in request.typed else str(path)
        request.saved = _for_command(_saved_config(request, path), command)
        # Where the file does not say what was appended, a command on the run's folder is taken to be the same one.
        base, earlier = copy.deepcopy(request.saved), request.earlier("appended", request.appended if again else {})
        request.appended = appends.undo(base, earlier, request.appended)
        files.insert(0, as_option(base))
    elif command == "test" and not any("help" in name or name in ("-h", "print_config") for name in request.typed):
        raise SettingError("test needs --ckpt_path, such as lightning_logs/version_0/checkpoints/best.ckpt.")
    elif command == "predict" and not files and "model" not in request.typed:
        if not request.has_typed("model.env") and not any("help" in name or name == "-h" for name in request.typed):
            raise SettingError(
                "predict needs --ckpt_path; or it needs an environment, such as --model.env CartPole-v1."
            )
        files = ["--model=BC"]  # it takes any spaces, and only carries the environment's settings
    request.args[:0] = files
    return request


@contextmanager
def naming_lines(options: list[str]) -> Iterator[None]:
    """Add the file and the line to an error that comes from a user's config file."""
    pairs = pairs_of(options)
    try:
        yield
    except SettingError as error:
        # The library's own messages mostly begin with the setting's name.
        key = config_files.without_init_args(error.key or str(error).partition(" ")[0])
        typed = Request("", typed={name.lstrip("-") for name, _ in pairs})
        keys = [] if typed.has_typed(key) or typed.has_typed(f"model.{key}") else [key, f"model.{key}"]
        for path in reversed([Path(value).expanduser() for name, value in pairs if name == "--config" and value]):
            with suppress(SettingError, yaml.YAMLError):
                if str(path) not in str(error) and (lines := [n for k in keys if (n := config_files.line_of(k, path))]):
                    error.args = (f"{path}, line {lines[0]}: {error}",)
                    break
        raise


def _saved_config(request: Request, path: str) -> Settings:
    record = checkpoints.record_of(request.checkpoint or {})
    if record["class_path"] is None:
        raise CheckpointError(f"{path} holds a {record['algorithm']}, which cannot be imported. Open it from Python.")
    init_args = {}
    for name, value in record["settings"].items():
        if settings.is_unsaved(value):
            if not request.has_typed(f"model.{name}"):
                raise CheckpointError(f"{path} could not hold {name}, a Python object. Give --model.{name} again.")
        elif _survives_as_text(value, exact=name.endswith("env_kwargs")):
            init_args[name] = copy.deepcopy(value)
        else:
            request.beyond_text[name] = value
    without_default_rates(init_args)
    config = {key: copy.deepcopy(value) for key, value in (record["config"] or {}).items() if key in _SAVED}
    return config | {"model": {"class_path": record["class_path"], "init_args": init_args}}


def evaluation_overrides(request: Request, chosen: Settings) -> Settings:
    """What makes a given `env`, `env_kwargs` or `wrappers` count, where the checkpoint's `eval_` setting would win."""
    saved = checkpoints.record_of(request.checkpoint or {})["settings"]

    def given(name: str, key: str | None = None) -> bool:
        """Whether a setting, or one entry of it, was typed or changed by a file. An unsaved one had to be typed."""
        if settings.is_unsaved(saved.get(name)) and not name.startswith("eval_"):
            return False
        now, before = (each.get(name) if key is None else (each.get(name) or {}).get(key) for each in (chosen, saved))
        typed = request.has_typed(f"model.{name}") if key is None else f"model.{name}.{key}" in request.entries
        return typed or ("config" in request.typed and str(_named(now)) != str(_named(before)))

    own, changes = chosen.get("eval_env_kwargs") or {}, Settings()
    if given("wrappers") and not given("eval_wrappers") and chosen.get("eval_wrappers") is not None:
        changes["eval_wrappers"] = None
    if given("env") and not given("eval_env") and chosen.get("eval_env") is not None:
        changes["eval_env"], own = None, {key: value for key, value in own.items() if given("eval_env_kwargs", key)}
    entries = (chosen.get("env_kwargs") or {}).items()
    typed = {key: value for key, value in entries if given("env_kwargs", key) and not given("eval_env_kwargs", key)}
    return changes | ({"eval_env_kwargs": {**own, **typed}} if typed or "eval_env" in changes else {})


def _named(value: Any) -> Any:
    """What an environment or a list of wrappers names, without the defaults that the parser fills in."""
    if isinstance(value, list):
        return list(map(_named, value))
    return trust.imported(value["class_path"]) or value["class_path"] if parts.is_spec(value) else value


def _survives_as_text(value: Any, exact: bool) -> bool:
    try:
        return json.loads(json.dumps(value)) == value or not exact
    except TypeError:
        return False


def _texts_within_limits(value: Any, seen: tuple[str, ...] = ()) -> Iterator[str]:
    """`texts`, also of the files that they name. The parser reads both as YAML, with no limits of its own."""
    for text in texts(value):
        yield text
        if text.endswith((".yaml", ".yml", ".json")) and os.path.isfile(text) and text not in seen:
            inner = config_files.inline(config_files.text_of(Path(text)), text)
            yield from _texts_within_limits(inner, (*seen, text))
        else:
            config_files.inline(text)


def texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts(item)
    elif isinstance(value, str):
        yield value
