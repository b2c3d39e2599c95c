"""Seconds for a script that makes one compiled PPO update, with warm caches, beside `import lightning` alone."""

import argparse
import statistics
import tempfile

from benchmarks.common import keep, median_and_range, print_table, python

SCRIPTS = {
    "import lightning": "import lightning",
    "One compiled update": """
import lightning as L, rl_lightning as rl, sys
agent = rl.PPO("CartPole-v1", n_steps=64, batch_size=64, n_epochs=1, total_timesteps=64, compile=True)
L.Trainer(accelerator="cpu", default_root_dir=sys.argv[1]).fit(agent)
assert agent.update.compiled and agent.update.count == 1
""",
}
MOST = 1.35


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=9)


def run(options: argparse.Namespace) -> bool:
    seconds: dict[str, list[float]] = {name: [] for name in SCRIPTS}
    with tempfile.TemporaryDirectory() as root:
        env = {"TORCHINDUCTOR_CACHE_DIR": f"{root}/cache"}
        cold = python("-c", SCRIPTS["One compiled update"], root, env=env).wall_seconds
        for _ in range(options.repeats):
            for name, script in SCRIPTS.items():
                seconds[name].append(python("-c", script, root, env=env).wall_seconds)
                keep(options.out / "startup.jsonl", {"script": name, "seconds": seconds[name][-1]})
    ratios = [ours / bare for bare, ours in zip(*seconds.values(), strict=True)]
    rows = [[name, median_and_range(each, 2)] for name, each in seconds.items()]
    print_table(["Script", "Seconds"], [*rows, ["The same, with empty caches", f"{cold:.1f}"]])
    print(f"\nRatio: {median_and_range(ratios, 2)}, against a bar of {MOST}")
    return statistics.median(ratios) <= MOST
