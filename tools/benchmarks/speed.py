"""Steps per CPU-second beside Stable-Baselines3 (SB3), SBX and rejax, with the same settings.

A shared machine's speed drifts within seconds, so the contenders warm up one by one, and then take short turns.
"""

import argparse
import itertools
import math
import os
import resource
import statistics
import sys
import tempfile

from benchmarks import contenders, rejax_peer, turns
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
# Ours are eager, compiled, compiled in bf16-mixed, and compiled on the tensor environment of the same task.
OURS = ("eager", "compiled", "bf16", "tensor")
CONTENDERS = ("SB3", "SBX", "rejax", *OURS, "products")
_TURN_SECONDS = 0.5
_ONLY_SAC = ("bf16", "products")
# The least ratio of speeds: contender, workload, and against whom.
BARS = {("eager", workload, "SB3"): bar for workload, bar in {"DQN": 1.2, "PPO": 2, "SAC": 1.2}.items()}
BARS |= {("compiled", workload, "SBX"): 1 for workload in WORKLOADS}
BARS |= {("compiled", "DQN", "SB3"): 6.5, ("compiled", "PPO", "SB3"): 6, ("bf16", "SAC", "SB3"): 3}
BARS |= {("tensor", "PPO", "rejax"): 0.8}
_SAC_ON_AMD, _SAC_ELSEWHERE = {("compiled", "SAC", "SB3"): 2.2}, {("compiled", "SAC", "products"): 0.7}


def multiply(settings: dict, watch: contenders.Watcher) -> None:
    """Nothing but the 16 products of hidden layers in an update of SAC, by the quicker of torch's two libraries."""
    import torch

    from rl_lightning.core.compiling import onednn
    from rl_lightning.core.compiling.products import best_products

    product = onednn.linear if best_products() == "onednn" else torch.mm
    left, right, steps = (
        torch.randn(settings["batch_size"], settings["net_arch"][0]),
        torch.randn(settings["net_arch"]),
        0,
    )
    while not watch(steps, steps):
        for _ in range(16):
            product(left, right)
        steps += 1


def measure(contender: str, workload: str, seed: int, accelerator: str, seconds: float) -> None:
    """Runs in a child process."""
    env, settings, warm_up = WORKLOADS[workload]
    if accelerator == "cpu" and hasattr(os, "sched_setaffinity"):  # or else XLA spreads out, and loses CPU time by it
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    watch = contenders.Stopwatch(warm_up, seconds, _TURN_SECONDS)
    if contender == "products":
        multiply(settings, watch)
    else:
        contenders.train(contender, workload, env, settings, seed, accelerator, lambda act: watch)
    report(**watch.result, peak_mb=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)


def take_turns(commands: dict[str, list], env: dict[str, str]) -> dict[str, dict]:
    """What each child reports."""
    warm = {name: turns.Contender(command, env).run_until_it_waits() for name, command in commands.items()}
    turns.take_turns(warm.values())
    for name, each in warm.items():
        if each.result is None:
            raise SystemExit(f"{name} failed:\n{each.output[-3000:]}")
    return {name: each.result for name, each in warm.items()}


def processor() -> dict:
    """From a child process, since this one's memory would count towards each later child's peak."""
    return python("-c", f"import torch; from {__name__} import report; report(**torch.cpu.get_capabilities())").result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS[1:], default=CONTENDERS[1:], help="beside SB3")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="measured in each run, after warm-up")
    parser.add_argument("--accelerator", choices=("cpu", "gpu"), default="cpu", help="on a GPU, wall time counts")


def run(options: argparse.Namespace) -> bool:
    on_cpu, features, runs = options.accelerator == "cpu", processor(), {}
    unit = "steps_per_cpu_second" if on_cpu else "steps_per_second"
    has_bf16 = features.get("avx512_bf16") or features.get("amx_bf16") or features.get("bf16")
    unfit = {"rejax", "products"} if not on_cpu else set() if has_bf16 else {"bf16"}
    names = [name for name in ("SB3", *options.contenders) if name not in unfit]
    interpreters = {"rejax": rejax_peer.interpreter()} if "rejax" in names else {}
    with tempfile.TemporaryDirectory() as cache:  # empty, so that the first repeat compiles cold
        env = {"TORCHINDUCTOR_CACHE_DIR": cache} | ({"JAX_PLATFORMS": "cpu"} if on_cpu else {})
        for repeat, workload in itertools.product(range(options.repeats), options.workloads):
            commands = {}
            for name in (name for name in names if workload == "SAC" or name not in _ONLY_SAC):
                call = name, workload, repeat, options.accelerator, options.seconds
                code = f"from {__name__} import measure; measure{call!r}"
                commands[name] = [interpreters.get(name, sys.executable), "-c", code]
            for name, result in take_turns(commands, env).items():
                row = {"workload": workload, "contender": name, **result}
                runs.setdefault((workload, name), []).append(keep(options.out / "speed.jsonl", row))

    def ratios(name: str, workload: str, other: str) -> list[float]:
        return [
            ours[unit] / theirs[unit] for ours, theirs in zip(runs[workload, name], runs[workload, other], strict=True)
        ]

    rows = []
    for (workload, name), own in runs.items():
        speed, peak, start_up = (
            statistics.median(each[k] for each in own) for k in (unit, "peak_mb", "start_up_seconds")
        )
        warm_up = f"{own[0]['warm_up_seconds']:.1f}, {own[-1]['warm_up_seconds']:.1f}"
        against = median_and_range(ratios(name, workload, "SB3"), 2)
        rows.append([workload, name, f"{speed:,.0f}", against, f"{peak:,.0f}", f"{start_up:.1f}", warm_up])
    print(f"{features['cpu_name']}\n")
    header = ["Workload", "Contender", unit.replace("_", " "), "× SB3", "Peak MB", "Start-up s"]
    print_table([*header, "Warm-up s: first, last"], rows)
    shown = {(workload, name): ratios(name, workload, "SB3") for workload, name in runs if name != "products"}
    plot(shown, options.out / "speed.png")

    bars = BARS | (_SAC_ON_AMD if features.get("sse4a") else _SAC_ELSEWHERE)
    bars = {key: bar for key, bar in bars.items() if {(key[1], key[0]), key[1:]} <= runs.keys()}
    print()
    reached = [[*key, median_and_range(ratios(*key), 2), bar] for key, bar in bars.items()]
    print_table(["Contender", "Workload", "Against", "Ratio", "Bar"], reached)
    unequal = [
        key
        for key, own in runs.items()
        if not all(math.isclose(run["updates_per_step"], runs[key[0], "SB3"][0]["updates_per_step"]) for run in own)
    ]
    print(
        f"\nUpdates for each step differ from SB3's in: {unequal}." if unequal else "\nAll made equally many updates."
    )
    return not unequal and all(statistics.median(ratios(*key)) >= bar for key, bar in bars.items())


def plot(ratios: dict[tuple[str, str], list[float]], path: object) -> None:
    from matplotlib.figure import Figure

    figure, workloads = Figure(figsize=(11, 2.8), layout="constrained"), list(dict.fromkeys(key[0] for key in ratios))
    for axes, workload in zip(figure.subplots(1, len(workloads), squeeze=False)[0], workloads, strict=True):
        own = {name: values for (each, name), values in ratios.items() if each == workload}
        middle = [statistics.median(each) for each in own.values()]
        spread = [[abs(m - end(each)) for m, each in zip(middle, own.values(), strict=True)] for end in (min, max)]
        labels = [f"rl_lightning, {name}" if name in OURS else name for name in own]
        bars = axes.barh(labels, middle, xerr=spread, color=["#2b6cb0" if name in OURS else "#a0aec0" for name in own])
        axes.bar_label(bars, fmt="%.1f×", padding=3)
        axes.set(title=f"{workload}, {WORKLOADS[workload][0]}", xlabel="speed against SB3")
        axes.margins(x=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
