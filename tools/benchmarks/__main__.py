"""Measures learning, speed and memory. Each suite prints a Markdown table, and keeps every run as a JSON line."""

import argparse
from pathlib import Path

from benchmarks import (
    exploration,
    faults,
    feedback,
    golf,
    gpu,
    hierarchy,
    hints,
    imitation,
    learning,
    logs,
    metareasoning,
    published,
    recording,
    releases,
    rewards,
    saving,
    scaling,
    slowdown,
    solving,
    speed,
    startup,
    teams,
)

SUITES = {
    "learning": learning,
    "published": published,
    "imitation": imitation,
    "exploration": exploration,
    "teams": teams,
    "rewards": rewards,
    "logs": logs,
    "feedback": feedback,
    "hierarchy": hierarchy,
    "metareasoning": metareasoning,
    "golf": golf,
    "speed": speed,
    "gpu": gpu,
    "hints": hints,
    "startup": startup,
    "solving": solving,
    "scaling": scaling,
    "recording": recording,
    "saving": saving,
    "faults": faults,
    "releases": releases,
    "slowdown": slowdown,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
    suites = parser.add_subparsers(dest="suite", required=True)
    for name, suite in SUITES.items():
        own = suites.add_parser(name, help=suite.__doc__.splitlines()[0], description=suite.__doc__)
        own.add_argument("--out", type=Path, default=Path("lightning_logs/benchmarks"), help="where results go")
        suite.add_arguments(own)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    raise SystemExit(0 if SUITES[options.suite].run(options) else 1)


if __name__ == "__main__":
    main()
