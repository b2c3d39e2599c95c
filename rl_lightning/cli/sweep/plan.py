"""What a sweep's options ask for: its runs or its search space, its name, and whether it can work."""

import argparse
import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import psutil
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from rl_lightning import checks, settings
from rl_lightning.cli import arguments, commands, config_files, presets
from rl_lightning.cli.parser import algorithms
from rl_lightning.cli.run_folder import folder_name
from rl_lightning.cli.sweep.runner import ON_A_GPU
from rl_lightning.cli.sweep.snapshot import Fixed, digest, fix, stem_of
from rl_lightning.errors import Error, SettingError
from rl_lightning.files import is_url, locate

Point = dict[str, str]  # options of `fit` without their dashes, and their values as typed

_TOP_LEVEL = ("config", "model", "trainer", "threads", "monitor")
_REFUSED = {
    "seed_everything": "Give --seeds or --n_seeds.",
    "ckpt_path": "To start every run from its weights, give --model.init_from.",
    "run_folder": "Give --name, or --trainer.default_root_dir.",
    "print_config": "Try it with fit.",
}
_POINTS_TRIED = 6
_NO_DIFFERENCE = ("--config", "--trainer.default_root_dir", "--trust")  # of a config, the contents count


def _split(text: str) -> list[str]:
    """At the commas outside brackets."""
    values, depth = [""], 0
    for letter in text:
        depth += (letter in "[{") - (letter in "]}")
        if letter == "," and not depth:
            values.append("")
        else:
            values[-1] += letter
    return list(dict.fromkeys(value.strip() for value in values if value.strip()))


def _by_name(option: str, entries: list[str]) -> dict[str, str]:
    found = {}
    for entry in entries:
        name, _, text = entry.partition("=")
        name = name.strip().replace(".init_args.", ".")
        if name in _REFUSED:
            raise SettingError(f"A sweep cannot vary {name}. {_REFUSED[name]}")
        name = name if name.partition(".")[0] in _TOP_LEVEL else f"model.{name}"
        if not _split(text) or name in found:
            raise checks.refuse(option, entry, "a new name with its values, such as model.gamma=0.9,0.99")
        found[name] = text
    return found


def _is_whole(name: str) -> bool:
    """Whether the algorithms' signatures make a setting a whole number."""
    found = [setting for cls in algorithms() if (setting := settings.parameters(cls.__mro__).get(name))]
    kinds = [kind for setting in found for kind in settings.options(setting.parameter.annotation)]
    return any(getattr(kind, "__origin__", None) is int for kind in kinds)


def _distribution(name: str, text: str) -> BaseDistribution:
    if len(values := _split(text)) > 1:
        return CategoricalDistribution(values)
    try:
        low, high, *words = text.split(":")
        ends, log = (float(low), float(high)), "log" in words
        if set(words) - {"log", "int"} or not ends[0] < ends[1] < float("inf"):
            raise ValueError
        if "int" in words or _is_whole(name.rpartition(".")[2]):
            return IntDistribution(int(ends[0]), int(ends[1]), log=log)
        return FloatDistribution(*ends, log=log)
    except (ValueError, OverflowError):
        wanted = "LOW:HIGH, LOW:HIGH:log with LOW above 0, LOW:HIGH:int, or choices A,B"
        raise checks.refuse(f"The range of {name}", text, wanted) from None


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(allowed, psutil.virtual_memory().available // 2**30), 1)  # a run takes most of a gigabyte


class _NeedsAnotherRun(Exception):
    """The rest cannot be checked before a prerequisite is trained."""


class _Rehearsal(commands.CLI):
    """Checks what `fit` checks, and trains nothing."""

    def _train_first(self, preset: str) -> str:
        presets.find(preset)
        raise _NeedsAnotherRun

    def fit(self) -> None:
        self.prepare_fit()

    def prepare_fit(self) -> None:
        super().prepare_fit()
        if self.trainer_options["logger"] is False or not self.folder.saving:
            raise SettingError("A sweep reads its runs' logs and resumes their checkpoints, so leave both on.")


class Plan:
    def __init__(self, given: argparse.Namespace, for_fit: list[str]) -> None:
        self.given = given
        self.grid = {name: _split(text) for name, text in _by_name("--grid", given.grid).items()}
        self.space = {name: _distribution(name, text) for name, text in _by_name("--search", given.search).items()}
        if (given.n_trials is not None or given.no_pruning) and not self.space:
            raise SettingError("--n_trials and --no_pruning belong to a --search. For seeds, give --n_seeds.")
        self.n_trials = checks.count("--n_trials", 20 if given.n_trials is None else given.n_trials)
        self.jobs = checks.count("--jobs", (len(given.gpus) or _cores()) if given.jobs is None else given.jobs)
        self.seeds = self._seeds()
        pairs = arguments.pairs_of(for_fit)
        for name in (name.lstrip("-") for name, _ in pairs if name.lstrip("-") in _REFUSED):
            raise SettingError(f"A sweep takes no --{name}. {_REFUSED[name]}")
        asked = [
            value for name, value in pairs if name == "--trainer.accelerator" and value not in ("gpu", "cuda", "auto")
        ]
        if given.gpus and (asked or "trainer.accelerator" in {*self.grid, *self.space}):
            raise SettingError("--gpus trains every run on a GPU, so leave trainer.accelerator out.")
        self._common = [(name, fix(name.lstrip("-"), value)) for name, value in pairs]
        choices = self.grid or {name: getattr(each, "choices", []) for name, each in self.space.items()}
        self.values = {name: {value: fix(name, value) for value in values} for name, values in choices.items()}
        self.configs = [each for name, each in self._common if name == "--config" and each.is_file]
        self._identify()
        self._homes = [Path(str(locate(root)), "lightning_logs/sweeps") for root in self._roots()]

    def _seeds(self) -> list[int]:
        given = self.given
        if given.seeds is None:
            return list(range(checks.count("--n_seeds", 1 if given.n_seeds is None else given.n_seeds)))
        words = _split(",".join(given.seeds))
        if not words or not all(word.isdecimal() and int(word) < 2**32 for word in words):
            raise checks.refuse("--seeds", " ".join(given.seeds), "whole numbers from 0 to 4294967295")
        return list(dict.fromkeys(map(int, words)))

    def _identify(self) -> None:
        """More seeds, trials or values of a grid extend a sweep. Any other change makes another one."""
        choices = {} if self.grid else self.values
        configs = [*self.configs, *choices.get("config", {}).values()]
        files = [each.contents for values in choices.values() for each in values.values() if each.names_further_files]
        appended = [(name, each.contents) for name, each in self._common if name.endswith("+")]
        further = [*files, *appended[:-1]]  # which the description lacks
        self.fingerprint = digest([[each.contents for each in configs], *self.description("contents"), *further])
        self.name = self.given.name or self.default_name(configs, self.fingerprint)
        if self.given.name and self.name != folder_name(self.name):
            raise checks.refuse("--name", self.name, "letters, digits, and - _ . between them")

    def _roots(self) -> list[str]:
        """Where a new sweep goes; then where it may lie from before a config was added to its grid."""

        def of(configs: Iterable[Fixed]) -> list[str]:
            trainers = [trainer for each in configs if isinstance(trainer := each.plain.get("trainer"), dict)]
            return [str(root) for each in reversed(trainers) if (root := each.get("default_root_dir"))]

        typed = [each.typed for name, each in self._common if name == "--trainer.default_root_dir" and each.typed]
        roots = typed[-1:] or [*of(self.values.get("config", {}).values()), [*of(self.configs), "."][0]]
        if is_url(roots[0]):
            raise SettingError(
                f"A sweep's default_root_dir must be a local or mounted folder, not a URL of {roots[0].split(':')[0]}. "
                "Copy the sweep there afterwards, where `report` can read it."
            )
        return [root for root in roots if not is_url(root)]

    def description(self, form: str) -> list[Any]:
        """What counts beside the configs. `form` is the attribute of a `Fixed` value that stands for it."""
        typed = {name: config_files.tidy(getattr(each, form)) for name, each in self._common}
        search = {"space": {k: repr(v) for k, v in self.space.items()}, "seeds": self.seeds} if self.space else None
        return [sorted(item for item in typed.items() if item[0] not in _NO_DIFFERENCE), sorted(self.grid), search]

    def default_name(self, configs: list[Fixed], fingerprint: str) -> str:
        models = ["sweep", *(each.plain for name, each in self._common if name == "--model")]
        stem = stem_of(str(configs[0].typed)) if configs else folder_name(str(config_files.tidy(models[-1])))
        return f"{stem}-{fingerprint[:6]}"

    @property
    def direction(self) -> Literal["maximize", "minimize"]:
        """Optuna's word for the runs' `monitor_mode`."""
        files = [each for each in (*self.configs, *self.values.get("config", {}).values()) if each.is_file]
        typed = [each.typed for name, each in self._common if name == "--monitor_mode"]
        stated = ["max", *(each.plain["monitor_mode"] for each in files if "monitor_mode" in each.plain), *typed]
        return "minimize" if stated[-1] == "min" else "maximize"

    @property
    def folder(self) -> Path:
        return self.folder_of(self.name)

    def folder_of(self, name: str) -> Path:
        return next((home / name for home in self._homes if (home / name).is_dir()), self._homes[0] / name)

    def points(self) -> list[Point]:
        return [dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())]

    @staticmethod
    def label(point: Point) -> str:
        """A folder's name that tells a point from all others."""
        text = ",".join(f"{name.removeprefix('model.')}={value}" for name, value in sorted(point.items()))
        plain = folder_name(text)
        return text if plain == text or not text else f"{plain}-{digest(text)[:6]}"

    def fixed(self, point: Point) -> list[tuple[str, Fixed]]:
        """The options of a point's runs. A number that a search drew names no file."""
        varied = {name: self.values[name].get(text) or Fixed(text, text, text, False) for name, text in point.items()}
        return [*self._common, *((f"--{name}", each) for name, each in varied.items())]

    def options(self, point: Point, seed: int, copies: bool = False) -> list[str]:
        """Those of one run's `fit`, with the user's files or with the sweep's copies of them."""
        fixed = self.fixed(point)
        pairs = [(name, each.for_run(self.folder) if copies else each.typed) for name, each in fixed]
        options = [name if value is None else f"{name}={value}" for name, value in pairs]
        has_threads = any(name == "--config" and each.is_file and "threads" in each.plain for name, each in fixed)
        options += [ON_A_GPU] if self.given.gpus else []  # whatever the config says
        return [*([] if has_threads else ["--threads=1"]), *options, f"--seed_everything={seed}"]

    def check(self) -> None:
        """Refuse a sweep none of whose runs would start. One that has some bad values only loses those runs."""
        choices: Any = self.grid or {
            name: getattr(each, "choices", None) or (each.low, each.high)  # type: ignore[attr-defined]
            for name, each in self.space.items()
        }
        points = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
        errors = []
        for point in [points[0], *points[: 0 : -max(len(points) // _POINTS_TRIED, 1)]]:
            try:
                commands.run("fit", self.options(point, self.seeds[0]), _Rehearsal)
                return
            except _NeedsAnotherRun:
                return
            except Error as error:
                errors.append(error)
        raise errors[0]
