"""Finds or makes the study that a plan belongs to, and brings one of an earlier format up to date.

Beside its version, a study holds the plan's `fingerprint`, and for each value of a grid that names a file, what that
file first held. In format 1 the fingerprint took in all configs of a grid, and no other file.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import optuna

from rl_lightning.cli.sweep.plan import Plan, Point
from rl_lightning.cli.sweep.snapshot import Fixed, digest
from rl_lightning.cli.sweep.storage import Storage, url_of
from rl_lightning.errors import SettingError, warn
from rl_lightning.files import reason

FORMAT_VERSION = 2
_MOST_GUESSES = 1024


def _of_format_1(plan: Plan) -> Iterator[tuple[str, list[Fixed]]]:
    """The plan's fingerprint in that format, with its varied configs; then those from before some were added."""
    varied, description = list(plan.values.get("config", {}).values()), plan.description("plain")
    sizes = range(len(varied), 0, -1) if "config" in plan.grid else [len(varied)]
    for some in itertools.islice((each for n in sizes for each in itertools.combinations(varied, n)), _MOST_GUESSES):
        yield digest([[each.plain for each in (*plan.configs, *some)], *description]), list(some)


def _is_the_plans(attributes: dict[str, Any], plan: Plan, earlier: dict[str, list[Fixed]]) -> bool:
    found = attributes.get("fingerprint", plan.fingerprint)
    return found == plan.fingerprint or (found in earlier and attributes.get("format_version", 1) == 1)


def _earlier_name(plan: Plan, shared: Storage | None, earlier: dict[str, list[Fixed]]) -> str | None:
    """A sweep keeps the name that format 1 gave it."""
    known = optuna.get_all_study_names(shared.rdb) if shared else []
    for fingerprint, varied in earlier.items():
        name = plan.default_name([*plan.configs, *varied], fingerprint)
        file = plan.folder_of(name) / "sweep.db"
        if name != plan.name and (name in known if shared else file.is_file()):
            storage = shared or Storage(url_of(file))
            study = optuna.create_study(storage=storage.rdb, study_name=name, direction="maximize", load_if_exists=True)
            if _is_the_plans(study.user_attrs, plan, earlier):
                return name
    return None


def _attribute(name: str, value: str) -> str:
    return f"contents of {Plan.label({name: value})}"


def _migrate(study: optuna.Study, plan: Plan, varied: list[Fixed]) -> None:
    """The old fingerprint vouches for the configs that it took in, in the order in which their trials began."""
    begun = dict.fromkeys(trial.user_attrs.get("point", {}).get("config") for trial in study.trials)
    vouched = {each.typed: each for each, name in zip(varied, filter(None, begun), strict=False) if each.typed == name}
    for name in filter(None, begun if plan.grid else ()):
        study.set_user_attr(_attribute("config", name), digest(vouched[name].contents) if name in vouched else "")
    everything = [each for point in plan.points() for _, each in plan.fixed(point)]
    if any(each.names_further_files for each in everything):
        warn(f"The sweep {plan.name} has no record of the files that its settings name. They count as unchanged.")


def open_study(plan: Plan) -> tuple[Storage, optuna.Study]:
    """This makes the sweep's folder, and gives the plan the name under which its study was found."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    shared, earlier = Storage(plan.given.storage) if plan.given.storage else None, dict(_of_format_1(plan))
    plan.name = plan.given.name or _earlier_name(plan, shared, earlier) or plan.name
    try:
        plan.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingError(f"Cannot write to {plan.folder}: {reason(error)}.") from None
    storage, pruner = shared or Storage(url_of(plan.folder / "sweep.db")), optuna.pruners.MedianPruner(5)
    with storage.reaching(), storage.alone():
        study = optuna.create_study(
            storage=storage.rdb, study_name=plan.name, direction=plan.direction, pruner=pruner, load_if_exists=True
        )
        found = study.user_attrs
        if found.get("format_version", 1) not in range(1, FORMAT_VERSION + 1):
            raise SettingError(f"The sweep {plan.name} has format {found['format_version']}. Upgrade rl_lightning.")
        if not _is_the_plans(found, plan, earlier):
            raise SettingError(
                f"The sweep {plan.name} has other settings, or one of its config files has changed. "
                "Choose another --name, or leave it out."
            )
        if found.get("format_version") == 1 and found.get("fingerprint") in earlier:
            _migrate(study, plan, earlier[found["fingerprint"]])
        held = {_attribute(name, value): contents for (name, value), contents in _files_of_grid(plan).items()}
        found, wanted = study.user_attrs, {"fingerprint": plan.fingerprint, "format_version": FORMAT_VERSION}
        for name, value in (held | found | wanted).items():
            if found.get(name) != value:
                study.set_user_attr(name, value)
    return storage, study


def _files_of_grid(plan: Plan) -> dict[tuple[str, str], str]:
    """A digest of the contents, for each name and value that lead to a file."""
    values = {(name, text): each for name in plan.grid for text, each in plan.values[name].items()}
    return {key: digest(each.contents) for key, each in values.items() if each.is_file or each.names_further_files}


def labelled_points(study: optuna.Study, plan: Plan) -> dict[str, Point]:
    """A grid's points by their folders' names. A value whose files have changed counts as a new one."""
    found, changed = study.user_attrs, {}
    for (name, text), contents in _files_of_grid(plan).items():
        if found[_attribute(name, text)] != contents:
            changed[name, text] = new = f"{text}+{contents[:6]}"
            warn(f"{text} has changed since this sweep first read it, so it counts as a new value, {new}.")
    return {plan.label({key[0]: changed.get(key, key[1]) for key in each.items()}): each for each in plan.points()}
