"""Steps per CPU-second beside Stable-Baselines3 (SB3) and SBX, with the same settings, taking turns."""

import argparse
import statistics
import tempfile
import time

from benchmarks import contenders
from benchmarks.common import keep, median_and_range, print_table, python, report

_OFF_POLICY = {"learning_starts": 200, "buffer_size": 1_000_000, "total_timesteps": 10_000_000}
_DQN = {"batch_size": 32, "train_freq": 4, "target_update_interval": 1000, "exploration_fraction": 1e-4}
_PPO = {"n_envs": 8, "n_steps": 128, "batch_size": 256, "n_epochs": 4, "total_timesteps": 10_000_000}
# Environment, settings, and the steps of warm-up, by which epsilon has fallen and everything is compiled.
WORKLOADS = {
    "DQN": ("CartPole-v1", {**_OFF_POLICY, **_DQN, "net_arch": [64, 64]}, 1024),
    "PPO": ("CartPole-v1", {**_PPO, "net_arch": [64, 64]}, 3072),
    "SAC": ("Pendulum-v1", {**_OFF_POLICY, "batch_size": 256, "net_arch": [256, 256]}, 256),
}
CONTENDERS = ("SB3", "SBX", "eager", "compiled")
BARS = {"eager": {"DQN": 1.2, "PPO": 2, "SAC": 1.2}, "compiled": {"DQN": 3, "PPO": 4, "SAC": 1.6}}


def measure(contender: str, workload: str, seed: int, accelerator: str, seconds: float) -> None:
    """Runs in a child process."""
    env, settings, warm_up = WORKLOADS[workload]
    watch = contenders.Stopwatch(warm_up, seconds)
    contenders.train(contender, workload, env, settings, seed, accelerator, lambda act: watch)
    report(**watch.result)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS[1:], default=CONTENDERS[1:], help="beside SB3")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="measured in each run, after warm-up")
    parser.add_argument("--accelerator", choices=("cpu", "gpu"), default="cpu", help="on a GPU, wall time counts")


def run(options: argparse.Namespace) -> bool:
    names, runs = ["SB3", *options.contenders], {}
    unit = "steps_per_cpu_second" if options.accelerator == "cpu" else "steps_per_second"
    with tempfile.TemporaryDirectory() as cache:  # empty, so that the first repeat compiles cold
        env = {"TORCHINDUCTOR_CACHE_DIR": cache} | ({"JAX_PLATFORMS": "cpu"} if options.accelerator == "cpu" else {})
        for repeat in range(options.repeats):
            for workload in options.workloads:
                for name in names:
                    start, call = time.time(), (name, workload, repeat, options.accelerator, options.seconds)
                    child = python("-c", f"from {__name__} import measure; measure{call!r}", env=env)
                    row = {"workload": workload, "contender": name, **child.result, "peak_mb": child.peak_mb}
                    row["start_up_seconds"] = row.pop("first_step_at") - start
                    runs.setdefault((workload, name), []).append(keep(options.out / "speed.jsonl", row))
    ratios = {
        (workload, name): [ours[unit] / theirs[unit] for ours, theirs in zip(own, runs[workload, "SB3"], strict=True)]
        for (workload, name), own in runs.items()
    }
    rows = []
    for key, own in runs.items():
        speed, peak, start_up = (
            statistics.median(each[k] for each in own) for k in (unit, "peak_mb", "start_up_seconds")
        )
        warm_up = f"{own[0]['warm_up_seconds']:.1f}, {own[-1]['warm_up_seconds']:.1f}"
        rows.append(
            [*key, f"{speed:,.0f}", median_and_range(ratios[key], 2), f"{peak:,.0f}", f"{start_up:.1f}", warm_up]
        )
    header = [
        "Workload",
        "Contender",
        unit.replace("_", " "),
        "× SB3",
        "Peak MB",
        "Start-up s",
        "Warm-up s: first, last",
    ]
    print_table(header, rows)
    plot(ratios, options.workloads, names, options.out / "speed.png")
    medians = {key: statistics.median(values) for key, values in ratios.items()}
    ahead = all(medians.get((w, "compiled"), float("inf")) > medians.get((w, "SBX"), 0) for w in options.workloads)
    return ahead and all(ratio >= BARS.get(name, {}).get(workload, 0) for (workload, name), ratio in medians.items())


def plot(ratios: dict, workloads: list[str], names: list[str], path: object) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.4), layout="constrained")
    for axes, workload in zip(
        figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], workloads, strict=True
    ):
        values = [ratios[workload, name] for name in names]
        middle = [statistics.median(each) for each in values]
        spread = [[abs(m - end(each)) for m, each in zip(middle, values, strict=True)] for end in (min, max)]
        labels = [f"rl_lightning, {name}" if name in BARS else name for name in names]
        bars = axes.barh(
            labels, middle, xerr=spread, color=["#2b6cb0" if name in BARS else "#a0aec0" for name in names]
        )
        axes.bar_label(bars, fmt="%.1f×", padding=3)
        axes.set(title=f"{workload}, {WORKLOADS[workload][0]}", xlabel="speed against SB3")
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
