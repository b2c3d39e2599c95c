"""Reads a run's settings and scalars."""

import csv
import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from rl_lightning.cli import config_files
from rl_lightning.files import Location, read_text

Config = dict[str, Any]  # as in config.yaml
Curve = list[tuple[int, float]]  # environment steps, rising, and a scalar's value there

UNREADABLE = (OSError, ValueError, TypeError, RecursionError, csv.Error)  # what reading a damaged run raises
EVENTS = "events.out.tfevents."


class _HyperParameters(config_files.Loader):
    """Reads Lightning's hparams.yaml within a config's limits, with tuples as lists and no other Python object."""


_HyperParameters.add_constructor("tag:yaml.org,2002:python/tuple", lambda loader, node: loader.construct_sequence(node))  # type: ignore[arg-type]
_HyperParameters.add_multi_constructor("tag:yaml.org,2002:python/", lambda loader, suffix, node: suffix)


def config_of(folder: Location) -> Config | None:
    """A command's config, or of a run from Python its agent's settings in that form."""
    if (file := folder / "config.yaml").is_file():
        config = config_files.read(file)
        kinds = {"trainer": dict | None, "monitor": str | None, "seed_everything": int | None, "model": dict}
        if all(isinstance(config.get(name), kind) for name, kind in kinds.items()):
            return config
    with suppress(OSError, ValueError, yaml.YAMLError):
        settings = yaml.load(config_files.text_of(folder / "hparams.yaml"), _HyperParameters)
        if isinstance(settings, dict) and settings:
            return {"model": {"class_path": settings.pop("algorithm", None), "init_args": settings}}
    return None


def _records(file: Location) -> Iterator[bytes]:
    """TensorBoard's own reader checks sums in Python, which takes seconds for each run. A cut record is dropped."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        while len(header := stream.read(12)) == 12 and (length := struct.unpack_from("<Q", header)[0]) < size:
            if len(record := stream.read(length + 4)) == length + 4:
                yield record[:-4]


def _points(folder: Location, name: str | None) -> Iterator[tuple[str, int, float]]:
    files = [file for file in folder.iterdir() if file.name.startswith(EVENTS)] if folder.is_dir() else []
    files.sort(key=lambda file: (file.name.split(".")[3], file.stat().st_mtime, file.name))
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


def scalar_names(folder: Location) -> list[str]:
    return sorted({name for name, _, _ in _points(folder, None)})


def _curves(folder: Location, name: str | None) -> dict[str, Curve]:
    """Where a resumed run went back to its checkpoint, the later points replace the earlier."""
    curves: dict[str, Curve] = {}
    for found, step, value in _points(folder, name):
        if math.isfinite(value):
            curve = curves.setdefault(found, [])
            while curve and curve[-1][0] >= step:
                curve.pop()
            curve.append((step, float(f"{value:.7g}")))  # what float32 held, so that 0.9 reaches a threshold of 0.9
    return curves


def curve_of(folder: Location, name: str) -> Curve:
    return _curves(folder, name).get(name, [])


def curves_of(folder: Location) -> dict[str, Curve]:
    """Every scalar, by its name."""
    return _curves(folder, None)
