"""Whether a release's checkpoints resume to the very weights that the release itself reaches.

Weights differ between processors, so the release is taken from git and run here, on its own conformance cases.
"""

import argparse
import io
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.common import print_table, python

RELEASE = "bd73a39"
ROOT = Path(__file__).parents[2]
# Each side runs this with its own package first on the path, and with the release's tests.
_RESUME = """
import pathlib, sys, torch
from tests.conformance.cases import CASES, make
from tests.helpers import fit, saved, weights
folder, side, compile = pathlib.Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "True"
as_released = {"LearnedSearch": {"n_weights": 0}} if side == "now" else {}  # where a default has changed the method
for name in (name for name in sys.argv[4:] or CASES if not compile or hasattr(make(name), "updaters")):
    if side == "release":
        saved(fit(make(name, compile=compile), max_epochs=1), folder / f"{name}.ckpt")
    settings = {"compile": compile, **as_released.get(name, {})}
    resumed, whole = fit(make(name, 1, **settings), folder / f"{name}.ckpt"), fit(make(name, **settings))
    torch.save({"resumed": weights(resumed), "whole": weights(whole)}, folder / f"{name}.{side}")
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", help="default: all of the release's conformance cases")
    parser.add_argument("--commit", default=RELEASE, help="the release")
    parser.add_argument("--compile", action="store_true", help="with compiled updates, for agents that have them")


@contextmanager
def checked_out(commit: str) -> Iterator[Path]:
    """A temporary folder with the files of a commit."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(scratch, filter="data")
        yield Path(scratch)


def run(options: argparse.Namespace) -> bool:
    import torch

    with checked_out(options.commit) as folder:
        python("-P", "-c", _RESUME, folder, "release", options.compile, *options.cases, env={"PYTHONPATH": str(folder)})
        (folder / "rl_lightning").rename(folder / "released")
        python(
            "-P", "-c", _RESUME, folder, "now", options.compile, *options.cases, env={"PYTHONPATH": f"{folder}:{ROOT}"}
        )
        rows = []
        for checkpoint in sorted(folder.glob("*.ckpt")):
            then, now = (torch.load(checkpoint.with_suffix(side)) for side in (".release", ".now"))
            rows.append([checkpoint.stem, *(_same(then[kind], now[kind]) for kind in ("resumed", "whole"))])
    print_table(["Case", "Equal when resumed", "Equal from the start"], rows)
    return all(resumed for _, resumed, _ in rows)


def _same(first: dict, second: dict) -> bool:
    import torch

    try:
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    except AssertionError:
        return False
    return True
