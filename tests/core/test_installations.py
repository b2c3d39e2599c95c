"""Newer Pythons, and installations whose caches are read-only or damaged."""

import functools
import inspect
import pkgutil
import runpy
import tomllib
from importlib import import_module
from pathlib import Path

import numba
import pytest
from packaging.requirements import Requirement

import rl_lightning as rl
from rl_lightning import kernels
from tests.helpers import ROOT


def test_no_class_holds_a_bare_partial():
    """From Python 3.14 on it would be bound like a method."""
    pytest.importorskip("pettingzoo")  # which one module imports
    names = [each.name for each in pkgutil.walk_packages(rl.__path__, "rl_lightning.") if "__main__" not in each.name]
    found = {cls for name in names for cls in vars(import_module(name)).values() if inspect.isclass(cls)}
    members = {
        (cls, *member) for cls in found if cls.__module__.startswith("rl_lightning") for member in _partials(cls)
    }
    assert rl.A2C in found
    assert members == set()


def _partials(cls):
    return [(name, value) for name, value in vars(cls).items() if isinstance(value, functools.partial)]


def test_every_requirement_is_tested_at_its_lower_bound(capsys):
    runpy.run_path(str(ROOT / "tools/lowest.py"))
    pinned = set(capsys.readouterr().out.split())
    for each in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        (bound,) = (part.version for part in each.specifier if part.operator == ">=")
        assert f"{each.name}=={bound}" in pinned


def test_only_kernels_compiles():
    sources = {path.name: path.read_text(encoding="utf-8") for path in Path(rl.__file__).parent.rglob("*.py")}
    assert {name for name, text in sources.items() if "jit(" in text or "@numba" in text} == {"kernels.py"}


def double(x):
    return 2 * x


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    numba.config.reload_config()
    kernels._say_uncached.cache_clear()
    yield tmp_path / "cache"
    monkeypatch.undo()
    numba.config.reload_config()


def starts_from_cache():
    compiled = kernels.kernel(double)
    assert compiled(21) == 42
    return bool(compiled.stats.cache_hits)


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:100] + bytes(300) + data[400:]],
    ids=["emptied", "cut", "zeros"],
)
def test_a_damaged_cache_is_filled_again(ending, damage, cache, caplog):
    assert not starts_from_cache()
    (file,) = cache.rglob(f"*.{ending}")
    file.write_bytes(damage(file.read_bytes()))
    assert [starts_from_cache(), starts_from_cache()] == [False, True]
    assert not caplog.messages


@pytest.mark.parametrize("step", ["os.makedirs", "os.replace"], ids=["read-only", "full"])
def test_a_cache_that_cannot_be_written_is_said_once(step, cache, caplog, monkeypatch):
    def refuse(*args, **options):
        raise OSError

    with monkeypatch.context() as patch:
        patch.setattr(step, refuse)
        assert [starts_from_cache(), starts_from_cache()] == [False, False]
    assert ["NUMBA_CACHE_DIR" in message for message in caplog.messages] == [True]
