"""Groups runs by their settings, and names each group by what sets it apart."""

import hashlib
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rl_lightning.cli import config_files
from rl_lightning.cli.report import logs
from rl_lightning.cli.report.statistics import Estimate, steps_to
from rl_lightning.errors import SettingError, suggest
from rl_lightning.files import Location, is_url, reason

# The Trainer's settings that change what is learned, with their defaults, and the agent's that do not.
_OF_THE_TRAINER = {"precision": "32-true", "devices": 1, "num_nodes": 1}
_WITHOUT_EFFECT = ("save_memory", "round_timesteps", "eval_video_interval")


@dataclass
class Run:
    folder: Location
    seed: int | None
    curve: logs.Curve


@dataclass
class Group:
    task: str
    label: str
    settings: dict[str, str]
    runs: list[Run]
    sign: int = 1  # -1 where a lower score is better

    @cached_property
    def final(self) -> Estimate[float]:
        return Estimate.of([run.curve[-1][1] for run in self.runs])

    @cached_property
    def best(self) -> Estimate[float]:
        return Estimate.of([self.sign * max(self.sign * value for _, value in run.curve) for run in self.runs])

    @property
    def steps(self) -> tuple[int, int]:
        """Of its shortest and its longest run."""
        ends = [run.curve[-1][0] for run in self.runs]
        return min(ends), max(ends)

    def reaching(self, threshold: float) -> tuple[int, float]:
        """How many runs reach the threshold, and the median steps, in which the others count as never."""
        steps = [steps_to([(step, self.sign * y) for step, y in run.curve], self.sign * threshold) for run in self.runs]
        return sum(map(math.isfinite, steps)), statistics.median(steps)


@dataclass
class Comparison:
    metric: str
    threshold: float | None
    groups: list[Group]  # by task, the best first
    notes: list[str]


def _flat(value: Any, name: str, within: tuple[Location, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            inner = name if key in ("class_path", "init_args", "dict_kwargs") else f"{name}.{key}".lstrip(".")
            yield from _flat(item, inner, within)
    elif isinstance(value, str):
        yield name, _checkpoint_name(value, within) or value
    elif value is not None:
        yield name, json.dumps(config_files.tidy(value), default=str, ensure_ascii=False, separators=(",", ":"))


def _checkpoint_name(path: str, within: tuple[Location, ...]) -> str | None:
    """Each seed makes its own clone or reward model first. Those with equal settings count as the same."""
    run = within[0]
    if not path.endswith(".ckpt") or (is_url(path) and not path.startswith(f"{getattr(run, 'protocol', '')}://")):
        return None
    with suppress(*logs.UNREADABLE):
        folder = (run.with_segments(path) if is_url(path) and not isinstance(run, Path) else Path(path)).parent.parent
        if folder not in within[1:] and (folder / "config.yaml").is_file():
            settings = _settings(logs.config_of(folder) or {}, (*within, folder))
            fingerprint = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:6]
            return f"{Path(path).stem} of {settings['algorithm']} {fingerprint}"
    return None


def _settings(config: logs.Config, within: tuple[Location, ...]) -> dict[str, str]:
    """`within` has the run's folder, and then those of the checkpoints that led here."""
    trainer = {name: (config.get("trainer") or {}).get(name) or usual for name, usual in _OF_THE_TRAINER.items()}
    model = dict(_flat(config.get("model"), "", within))
    algorithm = model.pop("", "Agent").rpartition(".")[2]
    kept = {name: value for name, value in model.items() if name not in _WITHOUT_EFFECT}
    return {"algorithm": algorithm, **kept, **dict(_flat(trainer, "trainer", within))}


def _differing(all_settings: list[dict[str, str]]) -> list[str]:
    names = dict.fromkeys(name for settings in all_settings for name in settings)
    return [name for name in names if len({settings.get(name) for settings in all_settings}) > 1]


def _name_groups(groups: list[Group]) -> None:
    """A task is an environment with its arguments. A label has what differs within a task and an algorithm."""
    for group in groups:
        alike = [other.settings for other in groups if other.settings.get("env") == group.settings.get("env")]
        names = [name for name in _differing(alike) if name.startswith("env_kwargs.") and name in group.settings]
        arguments = [f"{name.removeprefix('env_kwargs.')}={group.settings[name]}" for name in names]
        group.task = ", ".join([group.settings.get("env", "Unknown environment"), *arguments])
    for group in groups:
        own = group.settings
        on_task = [other.settings for other in groups if other.task == group.task]
        alike = [settings for settings in on_task if settings["algorithm"] == own["algorithm"]]
        group.label = ", ".join([own["algorithm"], *(f"{name}={own.get(name, 'null')}" for name in _differing(alike))])


def _curves(folders: Sequence[Location], metric: str) -> dict[Location, logs.Curve | str]:
    """Or why a run has none."""
    curves: dict[Location, logs.Curve | str] = {}
    for folder in folders:
        try:
            curves[folder] = logs.curve_of(folder, metric) or f"{folder} has no {metric}."
        except logs.UNREADABLE as error:
            curves[folder] = f"Cannot read the logs of {folder}: {reason(error)}."
    return curves


def _usual_metric(configs: dict[Location, logs.Config]) -> str:
    monitors = {config.get("monitor") or "eval/return" for config in configs.values()}
    metric = str(monitors.pop()) if len(monitors) == 1 else "eval/return"
    return metric if any(isinstance(_curves([each], metric)[each], list) for each in configs) else "train/return"


def _scalar_names(folder: Location) -> list[str]:
    with suppress(*logs.UNREADABLE):
        return logs.scalar_names(folder)
    return []


def compare(folders: Sequence[Location], metric: str | None, threshold: float | None) -> Comparison:
    """Read the runs, and group them. A run that cannot be used is named in a note."""
    configs, all_settings, notes = {}, {}, []
    for folder in folders:
        try:
            if not (config := logs.config_of(folder)):
                config = {"model": {"init_args": {"folder": str(folder)}}}
                notes.append(f"{folder} has no settings that can be read as an agent's, so it is a group of its own.")
            all_settings[folder], configs[folder] = _settings(config, (folder,)), config
        except SettingError as error:
            notes.append(f"Left out: {error}")
        except logs.UNREADABLE as error:
            notes.append(f"Left out: Cannot read the settings of {folder}: {reason(error):.200}.")
    metric = metric or _usual_metric(configs)
    modes = {config.get("monitor_mode") for config in configs.values() if config.get("monitor") == metric}
    sign = -1 if modes == {"min"} else 1
    found: dict[str, Group] = {}
    for folder, curve in _curves(list(configs), metric).items():
        if isinstance(curve, str):
            notes.append(f"Left out: {curve}")
            continue
        settings, run = all_settings[folder], Run(folder, configs[folder].get("seed_everything"), curve)
        group = found.setdefault(json.dumps(settings, sort_keys=True), Group("", "", settings, [], sign))
        twins = [each for each in group.runs if (each.seed, each.curve) == (run.seed, run.curve)]
        if twins and run.seed is not None:
            notes.append(f"Left out: {folder} repeats {twins[0].folder}, with the same seed and result.")
        else:
            group.runs.append(run)
    if not (groups := list(found.values())):
        names = sorted({name for folder in configs for name in _scalar_names(folder)})
        hint = suggest(metric, names) or (f" They have {', '.join(names)}." if names else "")
        raise SettingError(f"No run has logged {metric}.{hint}" if configs else notes[0])
    _name_groups(groups)
    for group in groups:
        if group.steps[0] < 0.9 * group.steps[1]:
            notes.append(f"The runs of {group.label} differ in length. Each counts with its last value.")
    groups.sort(key=lambda each: (each.task, -sign * each.final.middle))
    return Comparison(metric, threshold, groups, notes)
