"""A grid over configs that each format stored is found by its command, and keeps its runs as it grows."""

import gzip
from pathlib import Path

import pytest
from optuna.trial import TrialState

from rl_lightning.cli import main, sweep
from rl_lightning.cli.sweep.ledger import FORMAT_VERSION, Ledger
from rl_lightning.cli.sweep.plan import Plan
from tests.formats.write import CONFIG_SWEEP, write_configs

STORED = sorted(Path(__file__).parent.glob("*/config-grid.*.db.gz"))


@pytest.fixture(params=STORED, ids=lambda path: path.parent.name)
def study(request):
    write_configs()
    (folder := Path("lightning_logs/sweeps", request.param.name.split(".")[1])).mkdir(parents=True)
    (folder / "sweep.db").write_bytes(gzip.decompress(request.param.read_bytes()))
    return folder / "sweep.db"


def left(configs, *more):
    """The configs that the command would train."""
    own = Ledger(Plan(*sweep._parser().parse_known_args([*CONFIG_SWEEP[1:], f"--grid=config={configs}", *more])))
    assert own.study.user_attrs["format_version"] == FORMAT_VERSION
    trials = list(iter(own.claim, None))
    for trial in trials:
        own.close(trial, TrialState.FAIL)
    return [trial.user_attrs["point"]["config"] for trial in trials]


def test_the_same_command_has_nothing_left_to_do(study, capsys):
    for _ in range(2):
        main([*CONFIG_SWEEP, "--grid=config=a.yaml,b.yaml"])
        assert "Trials: 2 finished" in capsys.readouterr().out
    assert list(Path("lightning_logs/sweeps").glob("*/*")) == [study]


@pytest.mark.parametrize("shared", [False, True])
def test_a_value_that_comes_first_is_added(study, shared):
    more = [f"--storage=sqlite:///{study.rename('shared.db')}"] if shared else []
    assert left("c.yaml,a.yaml,b.yaml", *more) == ["c.yaml"]
    assert left("a.yaml,b.yaml", *more) == []


def test_an_edited_config_is_not_taken_for_the_finished_one(study):
    Path("a.yaml").rename("old.yaml")
    Path("c.yaml").rename("a.yaml")
    assert left("old.yaml,b.yaml,a.yaml", f"--name={study.parent.name}") == ["old.yaml", "a.yaml"]
