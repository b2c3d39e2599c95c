"""The manual's examples, links and reference. CONTRIBUTING.md says what is done with each kind of code block."""

import argparse
import copy
import importlib
import re
import runpy
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import lightning as L
import pytest

import rl_lightning as rl
from rl_lightning import cli, settings
from rl_lightning.cli import arguments, main, presets
from rl_lightning.cli.parser import parser_of
from tests import tiny_multiwoz
from tests.helpers import ROOT, assert_same

MANUAL = {page.relative_to(ROOT / "docs").as_posix(): page for page in sorted(ROOT.glob("docs/**/*.md"))}
PAGES = MANUAL | {page.name: page for page in ROOT.glob("*.md")}
GUIDES = ["README.md", *(name for name in MANUAL if not name.startswith("results"))]
QUICKER = {"logs.md": ["--model.eval_updates=100", "--model.net_arch=[32,32]", "--model.learning_rate=3e-3"]}


class Block(NamedTuple):
    language: str
    file: str
    text: str


def blocks(name):
    pattern = r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```'
    return [Block(*each) for each in re.findall(pattern, PAGES[name].read_text(), re.DOTALL | re.MULTILINE)]


def commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] in (["rl-lightning"], ["./tools/run"])]


def run_python(text, monkeypatch):
    """Every agent that it fits trains to its budget, and every agent that it makes can act."""
    names, fitted, fit = {"__name__": "example"}, {}, L.Trainer.fit

    def noted(trainer, model, *args, **kwargs):  # an example need not give its agent a name
        fitted[model] = copy.deepcopy(model.policy.state_dict())
        return fit(trainer, model, *args, **kwargs)

    with monkeypatch.context() as patched:
        patched.setattr(L.Trainer, "fit", noted)
        exec(text, names)
    assert bool(fitted) == (".fit(" in text)
    for agent, untrained in fitted.items():
        assert agent.finished
        with pytest.raises(AssertionError):
            assert_same(agent.policy.state_dict(), untrained)
    for agent in {*fitted, *(value for value in names.values() if isinstance(value, rl.Agent))}:
        agent.observation_space.seed(0)
        for deterministic in (True, False) if not isinstance(agent, rl.MAPPO) else ():
            action = agent.act(agent.observation_space.sample(), episode_start=True, deterministic=deterministic)
            assert agent.action_space.contains(action)


def best(version=0):
    return rl.load(f"lightning_logs/version_{version}/checkpoints/best.ckpt", trust=True)


def recommended():
    return Path("recommendations.csv").read_text().split()


# What else a page promises, given all that its commands have printed.
PROMISES = {
    "own-environment.md": lambda said: best().evaluate()["success"] == 1 and len(list(Path().glob("corridor.*"))) == 3,
    "teams.md": lambda said: best().evaluate(30)["success"] == 1 and Path("pilot.pt2").exists(),
    "logs.md": lambda said: recommended() == ["obs_temperature,recommended_action", "17,heat", "25,cool"],
    "decisions.md": lambda said: blocks("decisions.md")[2].text in said and "decide indoors" in said,
    "diagnosing.md": lambda said: blocks("diagnosing.md")[1].text in said,
    "devices.md": lambda said: "Trained for 250 steps" in said and "Trained for 1,000 steps" in said,
}


@pytest.mark.parametrize("name", GUIDES)
def test_a_pages_examples_run_in_their_order(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])
    monkeypatch.setenv("RL_LIGHTNING_DATA", str(Path.cwd()))
    if name == "dialogue.md":
        tiny_multiwoz.write(Path.cwd())
    for language, file, text in blocks(name):
        assert language in ("python", "sh", "bash", "yaml", "text")
        if file:
            Path(file).write_text(text)
            importlib.invalidate_caches()
        if language == "python":
            run_python(text, monkeypatch)
        elif language == "sh":
            assert len(commands(text)) == len(text.splitlines())
            for command in commands(text):
                main(command + QUICKER.get(name, []) * (command[0] == "fit"))
        elif language == "yaml" and not file:
            Path("example.yaml").write_text(text)
            main(["fit", "--config=example.yaml", "--model.total_timesteps=200", "--run_folder=example"])
            assert rl.load("example/checkpoints/last.ckpt").num_timesteps == 200
    said = capsys.readouterr().out
    assert name not in PROMISES or PROMISES[name](said), said


@pytest.mark.parametrize("name", [name for name in GUIDES if name != "README.md"])
def test_a_page_opens_with_an_example_that_runs(name):
    assert blocks(name)[0].language in ("python", "sh", "yaml")
    assert "```" in PAGES[name].read_text().partition("\n## ")[0]


class Parsed(Exception):
    pass


@pytest.mark.parametrize("name", PAGES)
def test_commands_that_take_too_long_to_run_have_known_options_and_presets(name, monkeypatch):
    def stop_once_parsed(*args, parse=argparse.ArgumentParser.parse_known_args, **kwargs):
        raise Parsed([each for each in parse(*args, **kwargs)[1] if each.startswith("--")])

    for command, *options in [
        each for block in blocks(name) if block.language == "bash" for each in commands(block.text)
    ]:
        if command in cli._ON_THE_TRAINER:
            given = dict(arguments.pairs_of(options))
            assert "." in given.get("--config", ".") or presets.find(given["--config"])
            of_agents = {setting for each in rl._ALGORITHMS for setting in settings.defaults(getattr(rl, each))}
            assert {each.split(".")[1] for each in given if each.startswith("--model.")} <= of_agents
            own = {each for each in given if not each.startswith("--model.")}
            assert own <= parser_of(command)._option_string_actions.keys()
        elif command != "list":
            with monkeypatch.context() as patched:
                patched.setattr(argparse.ArgumentParser, "parse_known_args", stop_once_parsed)
                patched.setattr(argparse.ArgumentParser, "parse_known_intermixed_args", stop_once_parsed)
                with pytest.raises(Parsed) as unknown:
                    main([command, *options])
            assert unknown.value.args[0] == ["--config"] * (command == "sweep" and "--config" in options)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_guide():
    assert [name for name in GUIDES if f"(docs/{name})" not in PAGES["README.md"].read_text()] == ["README.md"]


def test_the_reference_has_every_public_name_setting_and_hook():
    pytest.importorskip("mkdocstrings")
    reference = runpy.run_path(str(ROOT / "tools/reference.py"))
    pages = {file: text for file, (_, text) in reference["pages"]().items()}
    whole = "\n".join(pages.values())
    for package in map(importlib.import_module, ["rl_lightning", *reference["PACKAGES"]]):
        assert [name for name in package.__all__ if not re.search(rf"# `[\w.]+\.{name}`", whole)] == []
    for name in rl._ALGORITHMS:
        cls, page = getattr(rl, name), pages[f"reference/algorithms/{name}.md"]
        rows = dict(re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", page, re.MULTILINE))
        assert rows.keys() == settings.parameters(cls.__mro__).keys()
        assert [setting for setting, meaning in rows.items() if not meaning] == []
    assert "<code>soft_value(" in pages["reference/rl_lightning.functional.md"]
    assert all(hasattr(settings, name) for name in reference["RULES"])
    for hook in ("Agent.build", "Agent.explore", "Agent.remember", "GradientAgent.make_updater", "Extension.on_batch"):
        assert f".{hook}\n" in pages["reference/bases.md"]
