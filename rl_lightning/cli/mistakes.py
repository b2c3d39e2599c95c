"""Says what the parser refused. The setting at fault is found by parsing again with fewer, not from its message."""

import bisect
import json
import re
import textwrap
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer

from rl_lightning import parts, settings, trust
from rl_lightning.cli import config_files
from rl_lightning.cli.arguments import Request
from rl_lightning.cli.parser import Parser, algorithms
from rl_lightning.errors import SettingError, suggest
from rl_lightning.memory import ReplayMemory
from rl_lightning.settings import Settings

_IMPLIED = {"trainer": Trainer, "memory": ReplayMemory}  # settings whose class need not be named
_HOMES = (*parts.PUBLIC_MODULES, "torch.optim.lr_scheduler", "lightning.pytorch.callbacks", "lightning.pytorch.loggers")


def no_model() -> SettingError:
    names = ", ".join(cls.__name__ for cls in algorithms())
    return SettingError(f"Give --config with a preset or a file, or --model with one of {names}.")


def explain(parser: Parser, request: Request, error: SettingError) -> SettingError:
    """A line on the first setting that the parser does not take."""
    args = [arg for arg in request.args if not arg.partition("=")[0].endswith(("help", "-h", "print_config"))]
    taken = next(n for n in range(len(args), -1, -1) if _parsed(parser, args[:n]) is not None)
    if taken == len(args):
        return SettingError(textwrap.shorten(str(error), 400))
    before, (name, _, text) = args[:taken], args[taken].partition("=")
    words, value = name.strip("-+").split("."), config_files.inline(text)
    inner = [arg.removeprefix(f"{name.rstrip('+')}.").partition("=") for arg in args[taken + 1 :]]
    if arguments := {key: config_files.inline(text) for key, _, text in inner if not key.startswith("-")}:
        value = {"class_path": value, **arguments} if isinstance(value, str) else value  # a part over several options
    if name == "--config" and isinstance(value, dict):
        entries = list(_entries(value))
        tries = [[*before, _as_option(entries[:n])] for n in range(len(entries) + 1)]
        n = bisect.bisect(tries, False, key=lambda each: _parsed(parser, each) is None) - 1
        before, (words, value) = tries[n], entries[n]
    parsed = _parsed(parser, before) or {}
    if words[0] not in parsed:
        homes: dict[str, list[type]] = {"model": algorithms(), "trainer": [Trainer]}
        for home in (home for home, classes in homes.items() if any(words[0] in _settings(cls) for cls in classes)):
            return SettingError(f"There is no option --{words[0]}. Did you mean --{home}.{words[0]}?", words[0])
        return _unknown(words[:1], parsed)
    if words[0] == "model" and not parsed["model"] and words[1:] not in ([], ["class_path"]):
        return no_model()
    if name == "--config" and words[0] == "model" and words[1:2] not in ([], ["class_path"], ["init_args"]):
        return _unknown(words[:2], [*_settings(_class_named(parsed["model"]["class_path"])), "init_args"])
    key, nested = config_files.without_init_args(".".join(words)), value
    for word in reversed(words[1:]):
        nested = {word: nested}
    otherwise = SettingError(f"{key} cannot be {value!r:.200}. --help shows what it takes.", key)
    return next(_faults(words[:1], request.mark(nested), parsed[words[0]]), otherwise)


def _parsed(parser: Parser, args: list[str]) -> Settings | None:
    with suppress(SettingError):
        return parser.parse_args(args).as_dict()
    return None


def _entries(config: Settings, above: tuple[str, ...] = ()) -> Iterator[tuple[list[str], Any]]:
    """Each setting of a config, with the keys that lead to it. A class comes before its arguments."""
    for key in sorted(config, key=lambda key: key != "class_path"):
        if isinstance(config[key], dict) and (*above, key) in (("trainer",), ("model",), ("model", "init_args")):
            yield from _entries(config[key], (*above, key))
        else:
            yield [*above, *str(key).split(".")], config[key]


def _as_option(entries: list[tuple[list[str], Any]]) -> str:
    config: Settings = {}
    for (*above, name), value in entries:
        place = config
        for key in above:
            place = place.setdefault(key, {})
        place[name] = value
    return f"--config={json.dumps(config, ensure_ascii=False)}"


def _class_named(name: str) -> type | None:
    found = (trust.imported(path) for path in (name, *(f"{home}.{name}" for home in _HOMES)))
    return next((each for each in found if isinstance(each, type)), None)


def _settings(cls: type | None) -> dict[str, settings.Setting]:
    return settings.parameters(cls.__mro__) if cls else {}


def _unknown(words: list[str], known: Collection[str]) -> SettingError:
    key = ".".join(words)
    return SettingError(f"There is no setting {key!r} here.{settings.advice(words[-1], known)}", key)


def _faults(words: list[str], value: Any, earlier: Any) -> Iterator[SettingError]:
    """What is wrong with a setting's value, as far as signatures tell. `earlier` is the value that it changes."""
    key, earlier = ".".join(words), earlier if isinstance(earlier, dict) else {}
    for item in value if isinstance(value, list) else ():
        yield from _faults(words, item, None)
    if isinstance(value, str) and (key == "model" or re.fullmatch(r"([a-z_]\w*\.)*[A-Z]\w*", value)):
        value = {"class_path": value}
    if not isinstance(value, dict) or words[-1].endswith("kwargs"):
        return
    name = str(value.get("class_path") or earlier.get("class_path") or "")
    cls = _class_named(name) if name else _IMPLIED.get(words[-1])
    if key == "model" and not cls and (near := suggest(name.rpartition(".")[2], [c.__name__ for c in algorithms()])):
        yield SettingError(f"There is no algorithm {name!r}.{near}", "model.class_path")
    if name and not cls:
        try:
            trust.import_path(value.get("class_path", name))
        except SettingError as error:
            yield SettingError(f"{key}: {error}", f"{key}.class_path")
    given = {k: v for k, v in value.items() if k not in ("class_path", "init_args", "dict_kwargs")}
    given |= value["init_args"] if isinstance(value.get("init_args"), dict) else {}
    if given and not (name or cls):
        hint = f"Its class must be named first, as in --{key} CLASS."
        yield SettingError(f"{words[-1]} has no setting {next(iter(given))!r}. {hint}", key)
    for word, item in given.items() if cls else ():
        if word not in _settings(cls):
            yield _unknown([*words, str(word)], _settings(cls))
        elif rule := _settings(cls)[word].rule:
            try:
                rule(word, item)
            except SettingError as error:
                yield SettingError(str(error), f"{key}.{word}")
        yield from _faults([*words, word], item, earlier.get("init_args", earlier).get(word))
    # An agent's part is built from one thing that the agent supplies, such as a space or an optimiser.
    own = list(_settings(cls).values())[words[0] == "model" :] if "class_path" in value and key != "model" else []
    for needed in (each.parameter for each in own if each.parameter.default is each.parameter.empty):
        if needed.name not in given:
            yield SettingError(f"{key}: {name} needs the setting {needed.name}.", key)
