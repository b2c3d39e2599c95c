"""A program written against a release keeps working: the interface may grow, and never loses or changes anything."""

import importlib
import inspect
import json
from pathlib import Path

import pytest

from tests.interface.survey import members, survey

pytestmark = pytest.mark.xdist_group("interface")
RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("*.json"))}


def each(kind):
    return [
        pytest.param(release[kind], key, id=f"{v}-{key}") for v, release in RELEASES.items() for key in release[kind]
    ]


@pytest.fixture(scope="module")
def today():
    return survey()


def breaks(released, now):
    """The arguments by which a call that fitted the released signature would now fail, or mean something else."""
    old, new = (text.split("; ") if text else [] for text in (released, now))
    positional = [word for word in old[: ([*old, "*"]).index("*")] if word != "**"]
    moved = [word for i, word in enumerate(positional) if new[i : i + 1] != [word]]
    lost = [word for word in old if word not in new and word != "*"]
    required = [word for word in new if word not in old and "=" not in word and "*" not in word]
    return sorted({*moved, *lost, *required})


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        ("a; b=1; *; c=2; d=3", []),
        ("a; b=1; c=2", []),
        ("a; b=1", ["c=2"]),
        ("a; b=2; *; c=2", ["b=1"]),
        ("a; *; b=1; c=2", ["b=1"]),
        ("a; new=0; b=1; *; c=2", ["b=1"]),
        ("a; b=1; *; c=2; new", ["new"]),
    ],
)
def test_what_counts_as_a_break(now, broken):
    assert breaks("a; b=1; *; c=2", now) == broken


@pytest.mark.parametrize(("names", "path"), each("names"))
def test_names_keep_their_modules_arguments_defaults_and_members(names, path, today):
    released, now = names[path], today["names"][path]
    package, _, name = path.rpartition(".")
    value = getattr(importlib.import_module(package), name)
    if released:
        assert getattr(importlib.import_module(released["module"]), name) is value
        assert breaks(released["arguments"], now["arguments"]) == []
    if released and inspect.isclass(value):
        assert set(released["bases"]) <= set(now["bases"])
        present = members(value)
        assert [name for name in released["members"] if not hasattr(value, name)] == []
        methods = {name: text for name, text in released["members"].items() if text is not None and name in present}
        assert {name: found for name, text in methods.items() if (found := breaks(text, present[name] or ""))} == {}


@pytest.mark.parametrize(("commands", "command"), each("commands"))
def test_commands_keep_their_flags(commands, command, today):
    assert commands[command]
    assert set(commands[command].split()) <= set(today["commands"][command].split())


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
@pytest.mark.parametrize("kind", ["presets", "environments"])
def test_presets_and_environments_stay(release, kind, today):
    assert set(release[kind]) <= set(today[kind])
