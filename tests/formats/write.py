"""`python -m tests.formats.write NAME` stores a small file of each format in a new folder. Old ones never change."""

import contextlib
import gzip
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import gymnasium as gym
import lightning as L

import rl_lightning as rl
from rl_lightning import metareasoning as meta
from rl_lightning.batch import map_leaves
from rl_lightning.cli import main
from tests import toys
from tests.conformance.cases import CASES, TWICE, make
from tests.helpers import fit, saved
from tests.offline.logs import CLEAN
from tests.rewards.tasks import small
from tests.teams.tasks import FAR_CORNER

FIT = [
    *("--model=DQN", "--model.env=CartPole-v1", "--model.net_arch=[4]", "--model.total_timesteps=200"),
    *("--model.epoch_timesteps=100", "--model.buffer_size=200", "--model.eval_episodes=1", "--trainer.accelerator=cpu"),
]
SWEEP = ["sweep", *FIT, "--name=stored", "--storage=sqlite:///sweep.db", "--grid=gamma=0.5", "--jobs=1"]
CONFIG_SWEEP = ["sweep", *FIT[1:], "--jobs=1"]


def contents(agent):
    """What must come back from a checkpoint, in terms that outlast a change of layout."""
    sums = []
    map_leaves(lambda leaf: sums.append(float(leaf.double().abs().nan_to_num(posinf=0).sum())), agent.state_dict())
    return {"steps": agent.num_timesteps, "weights": sum(sums)}


def store_agents(agents, file):
    with tarfile.open(file, "w:xz") as archive:
        for name, agent in agents.items():
            archive.add(saved(agent, f"{name}.ckpt"))


def write_teams(target):
    """Teams with their exploration under way, and tables that follow a route."""
    agents = {name: fit(make(name), max_epochs=1) for name in ("MAPPO", "QMIX", "RecurrentVDN")}
    brief = {"total_timesteps": 40_000, "epoch_timesteps": 36_000, "buffer_size": 2000, "restricted_spaces": [[0], [3]]}
    L.seed_everything(0, verbose=False)
    routes = agents["Routes"] = fit(rl.CMAE(FAR_CORNER, repeat_probability=0.8, **brief), max_epochs=1)
    assert len(routes.policy.route.states)
    store_agents(agents, target / "teams.tar.xz")
    (target / "teams.json").write_text(json.dumps({name: contents(agents[name]) for name in agents}, indent=1) + "\n")


def write_logs(target):
    """Agents of a log, of answers and with a bonus; a table as demonstrations; and a teacher's answers."""
    agents = {name: fit(make(name), max_epochs=1) for name in ("TD3BC", "CQL", "ReplayAIRL", "RND", "Counts", "IQL")}
    asking = agents["Preferences"] = fit(make("Preferences"), max_epochs=1)
    shutil.move(asking.reward.asking.address, target / "preferences.jsonl")
    asking.run.saved_shared_state["reward"]["file"] = None
    store_agents(agents, target / "logs.tar.xz")
    (target / "logs.json").write_text(json.dumps({name: contents(agents[name]) for name in agents}, indent=1) + "\n")
    Path("log.csv").write_text(CLEAN)
    rl.Demonstrations.load("log.csv").save(target / "table.npz")
    words = rl.CQL(demonstrations="log.csv", net_arch=[4], total_updates=2, batch_size=2, eval_episodes=0)
    saved(fit(words), target / "no-environment.ckpt")


def write(target):
    main(["fit", *FIT, "--run_folder=run", "--trainer.max_epochs=1"])
    shutil.copy("run/config.yaml", target)
    shutil.copy("run/checkpoints/last.ckpt", target)
    agents = {name: fit(make(name), max_epochs=1) for name, case in CASES.items() if hasattr(rl, case.cls.__name__)}
    agents["Curriculum"] = make("DQN")
    agents["Curriculum"].set_env_attr("end", 0.3)
    fit(agents["Curriculum"], max_epochs=1)
    agents["OfflineGAN"] = fit(small(encoder="none", random_action_share=1.0), max_epochs=1)
    store_agents(agents, target / "agents.tar.xz")
    expected = {name: contents(agent) for name, agent in agents.items()} | {
        "last": contents(rl.load(target / "last.ckpt"))
    }
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    rl.record(lambda observation: 1, "CartPole-v1", episodes=2, seed=0).save(target / "demonstrations.npz")
    rl.record(toys.guess_twice_expert, **TWICE, env="toys/Guess-v0", episodes=2).save(target / "dict-actions.npz")
    env = gym.make("rl_lightning/Mouselab-v0", preset="small", cost=0.1)
    meta.write_rollouts(target / "rollouts.csv", env, meta.MetaGreedyPolicy(env), instances=3, repeats=2)
    main(SWEEP)
    store_study(Path("sweep.db"), target / "sweep.db.gz")
    write_config_grid(target)
    write_teams(target)
    write_logs(target)


def write_configs():
    for name, gamma in {"a": 0.5, "b": 0.6, "c": 0.7}.items():
        Path(f"{name}.yaml").write_text(f"model: {{class_path: DQN, init_args: {{gamma: {gamma}}}}}\n")


def write_config_grid(target):
    """A sweep with the name that its settings give it."""
    write_configs()
    main([*CONFIG_SWEEP, "--grid=config=a.yaml,b.yaml"])
    (study,) = Path().glob("lightning_logs/sweeps/*/sweep.db")
    store_study(study, target / f"config-grid.{study.parent.name}.db.gz")


def store_study(file, target):
    import optuna

    storage = optuna.storages.RDBStorage(f"sqlite:///{file}")
    with storage.engine.begin() as database:  # which machine ran it is of no use later
        database.exec_driver_sql("DELETE FROM trial_user_attributes WHERE key = 'owner'")
    with storage.engine.connect() as database:
        database.exec_driver_sql("VACUUM")
    target.write_bytes(gzip.compress(file.read_bytes(), mtime=0))


if __name__ == "__main__":
    (folder := Path(__file__).parent / sys.argv[1]).mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write(folder)
