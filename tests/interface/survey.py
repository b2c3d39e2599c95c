"""`python -m tests.interface.survey NAME` records the public interface in NAME.json, at a release. Old ones stay."""

import contextlib
import importlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

import gymnasium as gym

import rl_lightning as rl
from rl_lightning.cli import main

PACKAGES = ["rl_lightning"] + [
    f"rl_lightning.{name}"
    for name in (
        *("envs", "envs.deliberation", "envs.dialogue", "envs.puzzle", "functional", "memory", "networks"),
        *("exploration", "hierarchy", "imitation", "metareasoning", "rewards"),
    )
]
COMMANDS = [
    *("fit", "test", "predict", "sweep", "report", "export", "data"),
    *("metareasoning rollouts", "metareasoning regress", "metareasoning people"),
]


def ours(value):
    return getattr(value, "__module__", "").startswith("rl_lightning")


def arguments(*functions):
    """As "a, b=1, *, c=2, **". Those of later functions count as far as `**kwargs` leads, and only by name."""
    positional, named, more = {}, {}, ""
    for function in functions:
        parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
        for p in parameters:
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in positional | named:
                by_position = p.kind is not p.KEYWORD_ONLY and function is functions[0]
                (positional if by_position else named)[p.name] = "" if p.default is p.empty else f"={p.default!r}"
        if not (more := "**" * any(p.kind is p.VAR_KEYWORD for p in parameters)):
            break
    words = [*map("".join, positional.items()), "*" * bool(named), *map("".join, sorted(named.items())), more]
    return "; ".join(filter(None, words))


def members(cls):
    """The methods, properties and class attributes that the library gives a class."""
    found = {}
    for name in {name for base in cls.__mro__ if ours(base) for name in vars(base) if not name.startswith("_")}:
        member = getattr(cls, name)
        found[name] = arguments(member) if inspect.isfunction(member) or inspect.ismethod(member) else None
    return dict(sorted(found.items()))


def entry(value, public):
    if not inspect.isclass(value):
        return {"module": value.__module__, "arguments": arguments(value)} if ours(value) else {}
    constructors = [vars(base)["__init__"] for base in value.__mro__ if ours(base) and "__init__" in vars(base)]
    bases = [base for base in value.__mro__[1:] if base in public]
    inherited = members(bases[0]) if bases else {}
    return {
        "module": value.__module__,
        "bases": [base.__name__ for base in bases],
        "arguments": arguments(*constructors),
        "members": {name: each for name, each in members(value).items() if inherited.get(name, 0) != each},
    }


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(list(words))
    return output.getvalue()


def flags(*words):
    return sorted(set(re.findall(r"(?:^  |, )(--?[a-z][\w.]*)", printed(*words), re.MULTILINE)))


def survey():
    modules = list(map(importlib.import_module, PACKAGES))
    values = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    homes = {}
    for path, value in values.items():
        homes.setdefault(id(value), path)
    public = [value for value in values.values() if inspect.isclass(value)]
    agents = [name for name in rl.__all__ if getattr(rl, name) in public and issubclass(getattr(rl, name), rl.Agent)]
    commands = [f"{command} --help" for command in COMMANDS] + [f"fit --model.help rl_lightning.{n}" for n in agents]
    return {
        "names": {path: entry(value, public) if homes[id(value)] == path else {} for path, value in values.items()},
        "commands": {command: " ".join(flags(*command.split())) for command in commands},
        "presets": [line.split()[0] for line in printed("list").splitlines()],
        "environments": sorted(name for name in gym.registry if name.startswith("rl_lightning/")),
    }


if __name__ == "__main__":
    Path(__file__).with_name(f"{sys.argv[1]}.json").write_text(json.dumps(survey(), indent=1) + "\n")
