"""Files that earlier releases wrote open whole."""

import gzip
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import rl_lightning as rl
from rl_lightning import metareasoning as meta
from rl_lightning.cli import config_files, main
from rl_lightning.cli.sweep import ledger
from rl_lightning.core.store import checkpoints
from rl_lightning.memory import demonstrations
from rl_lightning.metareasoning import rollouts
from rl_lightning.rewards import answers
from tests import toys
from tests.conformance.cases import TWICE
from tests.formats.write import SWEEP, contents
from tests.helpers import fit
from tests.offline.logs import CLEAN
from tests.offline.test_tables import assert_clean

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def expected(release):
    return json.loads((release / "expected.json").read_text())


def test_each_formats_version_has_files():
    """After raising one, write a new folder with `python -m tests.formats.write`, and note the versions here."""
    formats = (checkpoints, config_files, demonstrations, rollouts, ledger, answers)
    assert [each.FORMAT_VERSION for each in formats] == [2, 2, 3, 1, 2, 1]
    assert torch.load(RELEASES[-1] / "last.ckpt")["rl_lightning"]["format_version"] == checkpoints.FORMAT_VERSION


ARCHIVES = {each / "agents.tar.xz": expected(each) for each in RELEASES}
ARCHIVES |= {
    file.with_suffix(".tar.xz"): json.loads(file.read_text())
    for name in ("teams", "logs")
    for file in Path(__file__).parent.glob(f"*/{name}.json")
}


@pytest.mark.parametrize(
    ("file", "name"),
    [
        pytest.param(file, name, id=f"{file.parent.name}-{name}")
        for file in sorted(ARCHIVES)
        for name in ARCHIVES[file]
        if name != "last"
    ],
)
def test_each_agents_checkpoint_opens_and_trains_on(file, name, caplog):
    with tarfile.open(file) as archive:
        Path("agent.ckpt").write_bytes(archive.extractfile(f"{name}.ckpt").read())
    agent = rl.load("agent.ckpt", trust=True)
    assert contents(agent) == pytest.approx(ARCHIVES[file][name])
    assert fit(agent).num_timesteps >= agent.total_timesteps
    assert not [record.message for record in caplog.records if record.name == "rl_lightning"]


@each_release
def test_a_commands_checkpoint_goes_on_with_its_memory_and_its_config_trains(release, caplog):
    assert contents(rl.load(release / "last.ckpt")) == pytest.approx(expected(release)["last"])
    main(["fit", f"--ckpt_path={release / 'last.ckpt'}", "--trainer.max_epochs=-1"])
    main(["fit", f"--config={release / 'config.yaml'}"])
    resumed, repeated = (rl.load(f"lightning_logs/version_{n}/checkpoints/last.ckpt") for n in (0, 1))
    resumed.run.open()
    assert (resumed.num_timesteps, len(resumed.memory), repeated.num_timesteps) == (200, 200, 100)
    assert repeated.hparams == resumed.hparams
    assert "not exactly" not in caplog.text


def test_a_config_of_format_2_trains():
    main(["fit", f"--config={Path(__file__).parent / 'v2/config.yaml'}", "--trainer.max_epochs=-1"])
    agent = rl.load("lightning_logs/version_0/checkpoints/last.ckpt")
    assert (agent.num_timesteps, agent.net_arch) == (200, [4])


@each_release
def test_demonstrations(release):
    stored = rl.Demonstrations.load(release / "demonstrations.npz")
    again = rl.record(lambda observation: 1, "CartPole-v1", episodes=2, seed=0)
    for name in ("length", "observation", "action", "reward", "terminated"):
        assert getattr(stored, name) == pytest.approx(getattr(again, name))


def test_demonstrations_of_dict_actions():
    stored = rl.Demonstrations.load(Path(__file__).parent / "v2/dict-actions.npz")
    again = rl.record(toys.guess_twice_expert, "toys/Guess-v0", **TWICE, episodes=2)
    np.testing.assert_equal(stored.arrays(), again.arrays())
    assert stored.arrays()["format_version"] == 2


def test_demonstrations_from_a_table():
    stored = rl.Demonstrations.load(Path(__file__).parent / "v2/table.npz")
    assert_clean(stored)
    assert (stored.arrays()["format_version"], stored.layout["actions"]) == (3, ["left", "right", "wait"])


def test_an_agent_without_an_environment_recommends_and_trains_on():
    Path("log.csv").write_text(CLEAN)
    agent = rl.load(Path(__file__).parent / "v2/no-environment.ckpt", total_updates=4)
    assert set(rl.recommend(agent, "log.csv").recommended_action) <= {"left", "right", "wait"}
    assert (agent.num_timesteps, fit(agent).num_timesteps) == (4, 8)


def test_a_teachers_answers():
    reward = rl.Preferences(Path(__file__).parent / "v2/preferences.jsonl", n_epochs=1)
    answers = fit(rl.DQN("toys/Guess-v0", reward=reward, total_timesteps=4)).reward.answers
    assert len(answers) == 16
    for each in answers:
        left, right = (side["observation"][:, 0] @ (2 * side["action"] - 1) for side in (each.left, each.right))
        assert each.answer == ("tie" if left == right else "left" if left > right else "right")


@each_release
def test_rollout_data(release):
    table = meta.read_rollouts(release / "rollouts.csv")
    assert len(table) == len((release / "rollouts.csv").read_text().splitlines()) - 1
    stops = table[table.is_stop == 1]
    assert len(stops) == 6
    assert stops.return_to_go.tolist() == pytest.approx(stops.stop_value.tolist())


@each_release
def test_a_sweep_knows_what_it_has_run(release, capsys):
    Path("sweep.db").write_bytes(gzip.decompress((release / "sweep.db.gz").read_bytes()))
    main(SWEEP)
    assert "Trials: 1 finished" in capsys.readouterr().out
    assert not list(Path().glob("**/output.log"))


def test_a_decision_problem_keeps_its_meaning():
    env = rl.envs.DecisionEnv(Path(__file__).parent / "v2/problem.yaml")
    assert rl.metareasoning.solve(env).value == pytest.approx(6.576525)
