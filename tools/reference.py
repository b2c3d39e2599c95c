"""A hook of MkDocs that generates the API reference, and adds the repository's own pages to the site.

mkdocstrings renders functions and methods. An agent's settings are spread over its base classes and decorators, which
a reader of the source does not follow, so their tables are made here from what the library itself checks.
"""

import contextlib
import functools
import html
import importlib
import inspect
import io
import re
import typing
from pathlib import Path

import griffe
import gymnasium as gym
from mkdocs.structure.files import File

import rl_lightning as rl
from rl_lightning import cli, settings

ROOT = Path(__file__).parents[1]
PACKAGES = [f"rl_lightning.{name}" for name in sorted((*rl._PUBLIC_PACKAGES, "envs.dialogue"))]
BASES = ["Agent", "GradientAgent", "OnPolicyAgent", "OffPolicyAgent", "ActorCritic", "FixedDataAgent"]
# What an algorithm of one's own meets, besides the public names.
HELPERS = {
    "GradientAgent": "rl_lightning.core.bases.gradient_agent",
    "Updater": "rl_lightning.core.update.updater",
    "Extension": "rl_lightning.core.bases.extensions",
    "with_defaults": "rl_lightning.settings",
    "including": "rl_lightning.settings",
}
RULES = {
    "Count": "A whole number of 1 or more",
    "Whole": "A whole number of 0 or more",
    "Number": "A finite number",
    "Positive": "A number above 0",
    "NonNegative": "A number of 0 or more",
    "Fraction": "A number from 0 to 1",
    "Interval": "Two numbers, a lower and an upper bound",
    "Widths": "A list of `Count`",
    "NumberSchedule": "A `Number`, or `[start, end]` of two",
    "Rate": "A `NonNegative`, or `[start, end]` of two",
    "FractionSchedule": "A `Fraction`, or `[start, end]` of two",
}
COMMANDS = [*cli._ON_THE_TRAINER, *cli._PLAIN]


def _cell(text: str) -> str:
    return (
        html.escape(" ".join(text.split()), quote=False)
        .replace("|", "&#124;")
        .replace("*", "&#42;")
        .replace("[", "&#91;")
    )


def _type(annotation: object) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _type(arguments[0])
    if origin is typing.Literal:
        return " or ".join(map(repr, arguments))
    if len(options := settings.options(annotation)) > 1:
        return " or ".join(dict.fromkeys(map(_type, options)))
    name = getattr(origin or annotation, "__name__", str(annotation))
    return {"NoneType": "None", "_empty": "Any"}.get(name, name)


def meanings(cls: type) -> dict[str, str]:
    """What the nearest constructor's docstring says of each setting."""
    found = {}
    for base in reversed(cls.__mro__):
        text = inspect.getdoc(vars(base).get("__init__")) or ""
        sections = griffe.Docstring(f"Settings.\n\n{text}").parse("google", warnings=False)
        found |= {
            each.name: each.description for part in sections if part.kind.value == "parameters" for each in part.value
        }
    return found


def _settings(cls: type) -> str:
    known, rows = meanings(cls), []
    for name, (parameter, _) in settings.parameters(cls.__mro__).items():
        default = getattr(parameter.default, "__name__", repr(parameter.default))
        default = "Required" if parameter.default is parameter.empty else f"<code>{_cell(default)}</code>"
        rows.append(f"| `{name}` | {_cell(_type(parameter.annotation))} | {default} | {_cell(known.get(name, ''))} |")
    return "\n".join(["| Setting | Type | Default | Meaning |", "|---|---|---|---|", *rows]) if rows else ""


def members(cls: type) -> list[str]:
    """Its own public methods, properties and class attributes, without what it overrides for torch or Lightning."""
    foreign = [base for base in cls.__mro__[1:] if not base.__module__.startswith("rl_lightning")]
    own = {name: getattr(value, "__func__", value) for name, value in vars(cls).items() if not name.startswith("_")}

    def is_in_the_source(name: str) -> bool:  # and no alias that is added at run time
        return re.search(rf"^    (def |.* = )?{name}\b", inspect.getsource(cls), re.MULTILINE) is not None

    def is_an_override(name: str) -> bool:
        return any(hasattr(base, name) for base in foreign) and not (callable(own[name]) and own[name].__doc__)

    return [name for name in own if is_in_the_source(name) and not is_an_override(name)]


def _signature(function: object) -> str:
    """mkdocstrings shows none for a function whose heading it does not write."""
    plain = inspect.unwrap(getattr(function, "py_func", function))
    text = re.sub(r"\b([a-z_]\w*\.)+(?=[A-Za-z])", "", str(inspect.signature(plain)))
    return f"<code>{_cell(plain.__name__ + text)}</code>"


def _entry(path: str, value: object, level: int) -> str:
    def rendered(target: str, **options: object) -> str:
        return f"::: {target}\n    options:\n" + "".join(f"      {key}: {each}\n" for key, each in options.items())

    heading = f"{'#' * level} `{path}`"
    if not (inspect.isclass(value) or inspect.isfunction(inspect.unwrap(getattr(value, "py_func", value)))):
        return f"{heading}\n\nThis is the type `{_type(value)}`."
    home, plain = f"{value.__module__}.{value.__name__}", {"show_root_heading": False, "show_root_toc_entry": False}
    if not inspect.isclass(value):
        return f"{heading}\n\n{_signature(value)}\n\n{rendered(home, **plain)}"
    parts = [heading, rendered(home, members=False, **plain)]
    if bases := [f"`{base.__name__}`" for base in value.__bases__ if base.__module__ not in ("builtins", "typing")]:
        parts.append(f"It derives from {' and '.join(bases)}.")
    if not issubclass(value, Exception):
        parts.append(_settings(value))
    # A base class that has no entry of its own lends its members to this one.
    lending = [value]
    for base in value.__mro__[1:]:
        if base.__module__.startswith("rl_lightning.") and base not in _public().values():
            lending.append(base)
    owners = {name: base for base in reversed(lending) for name in members(base)}
    how = {"heading_level": level + 1, "show_root_full_path": False, "skip_local_inventory": True}
    parts += [rendered(f"{base.__module__}.{base.__name__}.{name}", **how) for name, base in owners.items()]
    return "\n\n".join(parts)


@functools.cache
def _public() -> dict[str, object]:
    """Every documented object, by its import path."""
    found = {f"rl_lightning.{name}": getattr(rl, name) for name in sorted(rl.__all__)}
    for package in map(importlib.import_module, PACKAGES):
        names = [name for name in sorted(package.__all__) if getattr(package, name) is not getattr(rl, name, None)]
        found |= {f"{package.__name__}.{name}": getattr(package, name) for name in names}
    return found | {f"{home}.{name}": getattr(importlib.import_module(home), name) for name, home in HELPERS.items()}


def _help(command: str) -> str:
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
        cli.main([*command.split(), "--help"])
    return f"## `{command}`\n\n```text\n{text.getvalue()}```"


@functools.cache
def pages() -> dict[str, tuple[str, str]]:
    """By file: the title and the text."""
    left, made = dict(_public()), {}

    def add(file: str, title: str, opening: str, paths: list[str], level: int = 2) -> None:
        heading = [f"# {title}", opening] if level > 1 else []
        made[f"reference/{file}.md"] = (
            title,
            "\n\n".join([*heading, *(_entry(each, left.pop(each), level) for each in paths)]),
        )

    by_name = {path.rpartition(".")[2]: path for path in left}
    hooks = "These are the classes that [an algorithm of your own](../own-algorithm.md) extends, with all their hooks."
    add("bases", "Base classes and hooks", hooks, [by_name[name] for name in dict.fromkeys([*BASES, *HELPERS])])
    for name in sorted(rl._ALGORITHMS, key=str.lower):
        add(f"algorithms/{name}", name, "", [f"rl_lightning.{name}"], level=1)
    for package in ("rl_lightning", *PACKAGES):
        if paths := [path for path in left if path.rpartition(".")[0] == package]:
            module = importlib.import_module(package)
            above = [f"`{name}`" for name in module.__all__ if f"{package}.{name}" not in paths]
            also = f" These names have their entries on other pages: {', '.join(above)}." * bool(above)
            add(package, package, module.__doc__.splitlines()[0] + also, paths)
    rules = "\n".join(f"| `{name}` | {meaning} |" for name, meaning in RULES.items())
    opening = "Annotate a [setting of your own](../own-algorithm.md#settings) with these, from `rl_lightning.settings`."
    made["reference/rules.md"] = (
        "Rules for settings",
        f"# Rules for settings\n\n{opening}\n\n| Rule | It accepts |\n|---|---|\n{rules}",
    )
    ids = "\n".join(f"- `{name}`" for name in sorted(gym.registry) if name.startswith("rl_lightning/"))
    made["reference/ids.md"] = (
        "Environment ids",
        f"# Environment ids\n\nImporting the library registers these.\n\n{ids}",
    )
    made["reference/commands.md"] = "Commands", "\n\n".join(["# Commands", *map(_help, COMMANDS)])
    return made


def on_config(config):
    algorithms = [{title: file} for file, (title, _) in pages().items() if "/algorithms/" in file]
    others = [{title: file} for file, (title, _) in pages().items() if "/algorithms/" not in file]
    config.nav.append({"Reference": [{"Algorithms": algorithms}, *others]})


def on_files(files, config):
    for file, (_, text) in pages().items():
        files.append(File.generated(config, file, content=text))
    for name in ("CHANGELOG.md", "CONTRIBUTING.md"):
        files.append(File.generated(config, name, content=(ROOT / name).read_text().replace("](docs/", "](")))
