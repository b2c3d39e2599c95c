import re
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files(name):
    targets = re.findall(r"\]\(([^)#:]+)[#)]", PAGES[name].read_text())
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []
