import copy
import re
import shlex
import sys
from pathlib import Path

import lightning as L
import pytest

import rl_lightning as rl
from rl_lightning.cli import main
from tests.helpers import ROOT, assert_same

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(language):
    pattern = re.compile(f"```{language}\n(.*?)```", re.DOTALL)
    return [pytest.param(block, id=name) for name, page in PAGES.items() for block in pattern.findall(page.read_text())]


@pytest.mark.parametrize("block", blocks("python"))
def test_python_examples_train_to_their_budget_and_their_agents_act(block, monkeypatch):
    names, fitted, fit = {}, {}, L.Trainer.fit

    def noted(trainer, model, *args, **kwargs):  # an example need not give its agent a name
        fitted[model] = copy.deepcopy(model.policy.state_dict())
        return fit(trainer, model, *args, **kwargs)

    monkeypatch.setattr(L.Trainer, "fit", noted)
    exec(block, names)
    assert bool(fitted) == (".fit(" in block)
    for agent, untrained in fitted.items():
        assert agent.finished
        with pytest.raises(AssertionError):
            assert_same(agent.policy.state_dict(), untrained)
    for agent in {*fitted, *(value for value in names.values() if isinstance(value, rl.Agent))}:
        agent.observation_space.seed(0)
        for deterministic in (True, False):
            action = agent.act(agent.observation_space.sample(), episode_start=True, deterministic=deterministic)
            assert agent.action_space.contains(action)


@pytest.mark.parametrize("block", blocks("yaml"))
def test_yaml_examples_train(block, capsys):
    Path("example.yaml").write_text(block)
    if block.startswith("unknowns:"):
        main(["metareasoning", "solve", "example.yaml"])
        said = capsys.readouterr().out
        assert said in PAGES["decisions.md"].read_text() if "oil" in block else "decide indoors" in said
        return
    main(["fit", "--config=example.yaml", "--model.total_timesteps=200"])
    assert "Trained for 200 steps" in capsys.readouterr().out


def test_your_own_environment_in_five_minutes(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (source,), commands = (
        [each.values[0] for each in blocks(language) if each.id == "own-environment.md"]
        for language in ("python", "sh")
    )
    Path("corridor.py").write_text(source)
    for line in "".join(commands).splitlines():
        main(shlex.split(line)[1:])
    assert rl.load("lightning_logs/version_0/checkpoints/best.ckpt", trust=True).evaluate()["success"] == 1
    assert sorted(path.suffix for path in Path().glob("corridor.*")) == [".gif", ".pt2", ".py"]


def test_from_a_pettingzoo_class_to_a_trained_team(monkeypatch):
    pytest.importorskip("pettingzoo")
    monkeypatch.setattr(sys, "path", list(sys.path))
    source, commands, acting = (
        next(each.values[0] for each in blocks(language) if each.id == "teams.md")
        for language in ("python", "sh", "py")
    )
    Path("harbour.py").write_text(source)
    for line in commands.splitlines():
        main(shlex.split(line)[1:])
    exec(acting, names := {})
    assert names["agent"].evaluate(30)["success"] == 1
    assert Path("pilot.pt2").exists()


def test_from_a_table_of_decisions_to_recommendations():
    source, commands = (
        next(each.values[0] for each in blocks(language) if each.id == "logs.md") for language in ("python", "sh")
    )
    exec(source, {})
    fitting, predicting = (shlex.split(line)[1:] for line in commands.splitlines())
    main([*fitting, "--model.eval_updates=100", "--model.net_arch=[32,32]", "--model.learning_rate=3e-3"])
    main(predicting)
    assert Path("recommendations.csv").read_text().split() == [
        "obs_temperature,recommended_action",
        "17,heat",
        "25,cool",
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if f"(docs/{name})" not in PAGES["README.md"].read_text()] == ["README.md"]
