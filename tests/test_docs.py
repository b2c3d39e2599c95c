import re
import shlex
import sys
from pathlib import Path

import pytest

import rl_lightning as rl
from rl_lightning.cli import main
from tests.helpers import ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(language):
    pattern = re.compile(f"```{language}\n(.*?)```", re.DOTALL)
    return [pytest.param(block, id=name) for name, page in PAGES.items() for block in pattern.findall(page.read_text())]


@pytest.mark.parametrize("block", blocks("python"))
def test_python_examples_run(block):
    names = {}
    exec(block, names)
    assert "agent" not in names or names["agent"].policy is not None


@pytest.mark.parametrize("block", blocks("yaml"))
def test_yaml_examples_train(block, capsys):
    Path("example.yaml").write_text(block)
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
