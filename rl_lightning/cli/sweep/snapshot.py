"""A sweep's config files as they were when it started. Its runs read copies of them."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rl_lightning.cli import arguments, config_files, prerequisites, presets
from rl_lightning.cli.run_folder import folder_name
from rl_lightning.errors import SettingError
from rl_lightning.files import replacing

_WITHOUT_CLASS = ("trainer", "trainer.callbacks", "model", "model.memory", "model.wrappers", "model.eval_wrappers")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


class _Dumper(yaml.SafeDumper):
    def represent_str(self, text: str) -> yaml.ScalarNode:
        """A config reads more as a number than PyYAML does, such as 3e-4."""
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if re.match(r"[-+.\d]", text) else None)


_Dumper.add_representer(str, _Dumper.represent_str)


@dataclass
class Fixed:
    """An option's value, with what the files that it names held."""

    typed: str | None
    plain: Any  # as the options, or a --config file, have it
    whole: Any  # with each further file's settings in the place of its name
    is_file: bool
    needs: dict[str, "Fixed"] = field(default_factory=dict)  # its prerequisites, by what follows `preset:`

    @property
    def contents(self) -> Any:
        """All that tells it from the same words with other files."""
        return [self.whole, {name: each.contents for name, each in self.needs.items()}] if self.needs else self.whole

    @property
    def names_further_files(self) -> bool:
        """Beside that of --config."""
        return self.contents != self.plain

    def for_run(self, sweep: Path) -> str | None:
        """What a run is given in its place. A file is copied to the sweep's folder, unless it lies there unchanged."""
        if not self.is_file:
            return self.typed if self.whole == self.plain else json.dumps(self.whole, default=str, ensure_ascii=False)
        copy = sweep / "configs" / f"{stem_of(str(self.typed))}-{digest(self.contents)[:8]}.yaml"
        text = yaml.dump(self.whole, Dumper=_Dumper, sort_keys=False, allow_unicode=True, encoding="utf-8")
        if not copy.is_file() or copy.read_bytes() != text:
            with replacing(copy) as file:
                file.write(text)
        return str(copy)

    def copies_needed(self, sweep: Path) -> dict[str, str | None]:
        """The config of each prerequisite, and of theirs."""
        inner = {name: copy for each in self.needs.values() for name, copy in each.copies_needed(sweep).items()}
        return inner | {name: each.for_run(sweep) for name, each in self.needs.items()}


def stem_of(config: str) -> str:
    """Such as ppo-cartpole."""
    return folder_name("-".join(Path(config).parts[-2:]).removesuffix(".yaml").removesuffix(".yml"))


def fix(name: str, typed: str | None, within: tuple[Path, ...] = ()) -> Fixed:
    """Read all the files that an option such as "config" or "model.reward" leads to."""
    if name == "config" and typed:
        within = _enter(path := presets.find(typed), within)
        plain = config_files.read(path)
        fixed = Fixed(typed, plain, _whole(plain, "", Path(), within), is_file=True)
    else:
        plain = config_files.inline(typed)
        whole = _whole(plain, config_files.without_init_args(name.rstrip("+")), Path(), within)
        fixed = Fixed(typed, plain, whole, is_file=isinstance(plain, str) and whole != plain)
    for text in filter(prerequisites.needs_any, arguments.texts(fixed.whole)):
        if _exists(preset := text.removeprefix(prerequisites.PREFIX)):  # if not, the run that needs it says so
            fixed.needs[preset] = fix("config", preset, within)
    return fixed


def _exists(preset: str) -> bool:
    try:
        return bool(presets.find(preset))
    except SettingError:
        return False


def _enter(path: Path, within: tuple[Path, ...]) -> tuple[Path, ...]:
    if path.resolve() in within:
        raise SettingError(f"{path} needs itself, by its own name or through another file.")
    return *within, path.resolve()


def _whole(value: Any, name: str, folder: Path, within: tuple[Path, ...]) -> Any:
    """The parser reads a file in the place of the Trainer, the agent or a part. Any other file is somebody's data."""
    if name.endswith("kwargs"):
        return value
    if isinstance(value, list):
        return [_whole(item, name, folder, within) for item in value]
    if isinstance(value, dict):
        names = {key: config_files.without_init_args(f"{name}.{key}".strip(".+")) for key in value}
        return {key: _whole(item, names[key], folder, within) for key, item in value.items()}
    if not isinstance(value, str) or not (name in ("model", "trainer") or value.endswith((".yaml", ".yml", ".json"))):
        return value
    if "kwargs." in name or not os.path.isfile(path := folder / os.path.expanduser(value)):
        return value
    held = None
    with suppress(ValueError):  # if it is meant for the parser, that says what is wrong
        held = config_files.inline(config_files.text_of(path))
    is_part = any(isinstance(each, dict) and {"class_path", "init_args"} & each.keys() for each in _listed(held))
    if is_part or (isinstance(held, dict | list) and name in _WITHOUT_CLASS):
        return _whole(held, name, path.parent, _enter(path, within))
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
