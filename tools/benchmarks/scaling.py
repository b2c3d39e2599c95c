"""How cost and memory grow: with a fuller replay memory, with images, and with a second rank (needs two idle cores)."""

import argparse
import statistics
import tempfile
import time

import numpy as np
import psutil

from benchmarks import contenders, speed
from benchmarks.common import keep, median_and_range, print_table, python, report


def _resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def _trainer(**options):
    import lightning as L

    return L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False, **options)


def _fill(memory, transitions: int) -> None:
    """Store the memory's own steps again, in order, until it holds this many."""
    steps = memory.latest(1000)
    rows = [steps.take(slice(i, i + 1)) for i in range(1000)]
    for i in range(transitions - memory.count):
        memory.add(rows[i % 1000])


def fullness(prioritized: bool) -> None:
    """DQN's speed workload, by turns on a memory of 1M that holds 100k, and on one that is full."""
    import rl_lightning as rl

    env, settings, _ = speed.WORKLOADS["DQN"]
    agents = []
    for held in (100_000, 1_000_000):
        agents.append(rl.DQN(env, **settings, eval_episodes=0, memory=rl.ReplayMemory(prioritized=prioritized)))
        _trainer(max_steps=20).fit(agents[-1])
        _fill(agents[-1].memory, held)

    def seconds(agent, steps: int) -> float:
        start = time.process_time()
        for batch in agent.run.cycles(until=agent.num_timesteps + steps):
            agent.train_on(batch)
        agent.write_statistics()
        return time.process_time() - start

    for agent in agents:
        seconds(agent, 3000)
    growth = [100 * (seconds(agents[1], 4000) / seconds(agents[0], 4000) - 1) for _ in range(7)]
    before = _resident_mb()
    seconds(agents[1], 100_000)
    report(growth_percent=growth, resident_mb=[before, _resident_mb()])


def images() -> None:
    """dqn/pong for 20k steps. Its memory then takes in its own steps again until it holds 100k."""
    import rl_lightning as rl
    from rl_lightning.cli import main

    with tempfile.TemporaryDirectory() as root:
        options = ["--model.total_timesteps=20000", "--model.eval_episodes=0", f"--trainer.default_root_dir={root}"]
        main(["fit", "--config=dqn/pong", "--trainer.accelerator=cpu", *options])
        agent = rl.load(f"{root}/lightning_logs/version_0/checkpoints/last.ckpt")
        agent.run.open()
        full, before = rl.ReplayMemory(), _resident_mb()
        full.reserve(100_000, frame_stack=4)
        for i in range(100_000):
            full.add(agent.memory.read(np.array([i % 20_000])))
        report(steps=agent.num_timesteps, stored=len(full), resident_mb=_resident_mb() - before)


def throughput(ranks: int) -> None:
    """PPO with 2×256 networks and minibatches of 2,048 on each rank."""
    import lightning as L

    import rl_lightning as rl

    L.seed_everything(0)
    settings = {"n_envs": 8, "n_steps": 512, "batch_size": 2048, "net_arch": [256, 256], "compile": False}
    agent = rl.PPO("CartPole-v1", **settings, total_timesteps=10**7, epoch_timesteps=10**6, eval_episodes=0)
    watch = contenders.Stopwatch(warm_up=8192, seconds=6)

    class Watch(L.Callback):
        def on_train_batch_end(self, trainer, agent, *args):
            trainer.should_stop = trainer.strategy.broadcast(watch(agent.num_timesteps))

    trainer = _trainer(devices=ranks, strategy="ddp" if ranks > 1 else "auto", callbacks=[Watch()])
    trainer.fit(agent)
    if trainer.is_global_zero:
        report(**watch.result)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--parts", nargs="+", choices=("replay", "images", "ranks"), default=["replay", "images", "ranks"]
    )


def run(options: argparse.Namespace) -> bool:
    def child(*call: object) -> dict:
        return keep(options.out / "scaling.jsonl", {"call": call, **python("-m", __name__, *call).result})

    rows, passed = [], True
    for kind in ("uniform", "prioritised") if "replay" in options.parts else ():
        result = child("fullness", int(kind != "uniform"))
        before, after = result["resident_mb"]
        passed &= statistics.median(result["growth_percent"]) < 25 and after < 1.02 * before
        rows.append(
            [f"Cost per step, {kind} replay, 1M against 100k", f"{median_and_range(result['growth_percent'])}%"]
        )
        rows.append([f"Resident MB over 100k more steps on the full {kind} memory", f"{before:.0f} → {after:.0f}"])
    if "images" in options.parts:
        result = child("images")
        passed &= result["resident_mb"] < 900
        rows.append([f"Resident MB of {result['stored']:,} Pong transitions", f"{result['resident_mb']:.0f}"])
    if "ranks" in options.parts:
        pairs = [[child("throughput", ranks)["steps_per_second"] for ranks in (1, 2)] for _ in range(3)]
        ratios = [two / one for one, two in pairs]
        passed &= statistics.median(ratios) >= 1.5
        rows.append(["Wall-clock throughput, two ranks against one", f"{median_and_range(ratios, 2)}×"])
    print_table(["Measure", "Result"], rows)
    return passed


if __name__ == "__main__":
    import sys

    {"fullness": fullness, "images": images, "throughput": throughput}[sys.argv[1]](*map(int, sys.argv[2:]))
