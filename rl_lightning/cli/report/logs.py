"""Finds run folders, and reads their settings and scalars."""

import csv
import math
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from rl_lightning.cli import config_files
from rl_lightning.errors import SettingError
from rl_lightning.files import read_text

Config = dict[str, Any]  # as in config.yaml
Curve = list[tuple[int, float]]  # environment steps, rising, and a scalar's value there

_EVENTS = "events.out.tfevents.*"


def run_folders(paths: list[Path]) -> list[Path]:
    """The runs at or under some paths. What lies inside a run, such as the runs that it needed first, is no run."""
    found: dict[Path, Path] = {}
    for path in map(Path.expanduser, paths):
        if not path.is_dir():
            raise SettingError(f"{path} is no folder. Give run folders, such as lightning_logs/version_0.")
        runs = []
        for folder, below, _ in os.walk(path):
            below.sort()
            if any(Path(folder).glob(_EVENTS)) or Path(folder, "metrics.csv").is_file():
                runs.append(Path(folder))
                below.clear()
        if not runs:
            raise SettingError(f"{path} holds no run with TensorBoard's events or a CSVLogger's metrics.csv.")
        found |= {run.resolve(): run for run in runs}
    return list(found.values())


class _HyperParameters(yaml.SafeLoader):
    """Reads the tuples of Lightning's hparams.yaml as lists, and builds no other Python object."""


_HyperParameters.add_constructor("tag:yaml.org,2002:python/tuple", lambda loader, node: loader.construct_sequence(node))  # type: ignore[arg-type]
_HyperParameters.add_multi_constructor("tag:yaml.org,2002:python/", lambda loader, suffix, node: suffix)


def config_of(folder: Path) -> Config | None:
    """A command's config, or of a run from Python its agent's settings in that form."""
    if (folder / "config.yaml").is_file():
        return config_files.read(folder / "config.yaml")
    with suppress(SettingError, yaml.YAMLError):
        if isinstance(settings := yaml.load(read_text(folder / "hparams.yaml"), _HyperParameters), dict) and settings:
            return {"model": {"class_path": settings.pop("algorithm", None), "init_args": settings}}
    return None


def _records(file: Path) -> Iterator[bytes]:
    """TensorBoard's own reader checks sums in Python, which takes seconds for each run. A cut record is dropped."""
    with file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        while len(header := stream.read(12)) == 12 and (length := struct.unpack_from("<Q", header)[0]) < size:
            if len(record := stream.read(length + 4)) == length + 4:
                yield record[:-4]


def _points(folder: Path, name: str | None) -> Iterator[tuple[str, int, float]]:
    files = sorted(folder.glob(_EVENTS), key=lambda file: (file.name.split(".")[3], file.stat().st_mtime_ns))
    for record in (record for file in files for record in _records(file)):
        if name is None or name.encode() in record:
            with suppress(DecodeError):
                event = Event.FromString(record)
                scalars = (each for each in event.summary.value if each.HasField("simple_value"))
                yield from ((each.tag, event.step, each.simple_value) for each in scalars)
    if not files and (folder / "metrics.csv").is_file():
        for row in csv.DictReader(read_text(folder / "metrics.csv").splitlines()):
            for key, text in row.items():
                with suppress(KeyError, TypeError, ValueError):
                    yield key, int(row["step"]), float(text)


def scalar_names(folder: Path) -> list[str]:
    return sorted({name for name, _, _ in _points(folder, None)})


def curve_of(folder: Path, name: str) -> Curve:
    """One scalar. Where a resumed run went back to its checkpoint, the later points replace the earlier."""
    curve: Curve = []
    for found, step, value in _points(folder, name):
        if found == name and math.isfinite(value):
            while curve and curve[-1][0] >= step:
                curve.pop()
            curve.append((step, float(f"{value:.7g}")))  # what float32 held, so that 0.9 reaches a threshold of 0.9
    return curve
