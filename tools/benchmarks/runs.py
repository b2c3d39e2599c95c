"""Runs that share one process and one thread, for suites made of parts. A run that --out holds is not repeated."""

import argparse
import contextlib
import io
import json
import logging
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.common import keep


class Runs:
    """Trains presets as `rl-lightning fit` does, and remembers each run's scores."""

    def __init__(self, out: Path, suite: str) -> None:
        self.out, self.file = out.absolute(), out / f"{suite}.jsonl"
        rows = map(json.loads, self.file.read_text().splitlines()) if self.file.exists() else ()
        self.done = {row["run"]: row for row in rows}

    def __call__(self, preset: str, seed: int, score, callback=None, **settings) -> dict:
        options = [f"--config={preset}", f"--seed_everything={seed}"]
        options += [f"--model.{name}={json.dumps(v) if isinstance(v, dict) else v}" for name, v in settings.items()]
        if (key := " ".join(options)) not in self.done:
            start = time.process_time()
            cli = self._fit([*options, f"--trainer.default_root_dir={self.out}"], [callback] if callback else [])
            row = {"run": key, "best": str(cli.folder.result), "steps": cli.model.num_timesteps}
            row |= {"cpu_seconds": time.process_time() - start, **getattr(callback, "scores", {})}
            self.done[key] = keep(self.file, row | score(cli))
        return self.done[key]

    @staticmethod
    def _fit(options: list[str], callbacks: list):
        from rl_lightning.cli import arguments, commands

        class CLI(commands.CLI):
            def _make_trainer(self, *extra, **overrides):
                return super()._make_trainer(*extra, *callbacks, **overrides)

        with contextlib.redirect_stdout(io.StringIO()):
            return CLI(arguments.prepare("fit", options))


def best(cli):
    from rl_lightning import load

    return load(cli.folder.result)


def listed(runs: list[dict], key: str, digits: int = 3) -> str:
    return ", ".join(f"{run[key]:,.{digits}f}" for run in runs)


def interval(values: list[float]) -> str:
    from rl_lightning.cli.report.statistics import Estimate

    return Estimate.of(values).text(3)


def add_parts(parser: argparse.ArgumentParser, parts: dict[str, Callable]) -> None:
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(parts)}")


def run_parts(options: argparse.Namespace, parts: dict[str, Callable], kind: type[Runs] = Runs) -> bool:
    if unknown := set(options.parts) - set(parts):
        raise SystemExit(f"No such part: {', '.join(unknown)}. There are: {', '.join(parts)}.")
    import lightning  # noqa: F401 (it sets the level of its loggers when imported)
    import torch

    import rl_lightning  # noqa: F401 (it registers the environments)

    torch.set_num_threads(1)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    runs, passed = kind(options.out, options.suite), True
    for name in options.parts or parts:
        met = parts[name](runs)
        print(f"{name}: {'done' if met else 'below its bar'}\n", flush=True)
        passed &= met
    return passed
