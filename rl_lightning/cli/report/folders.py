"""Finds run folders, through links and at URLs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rl_lightning.cli.report.logs import EVENTS
from rl_lightning.errors import SettingError, warn
from rl_lightning.files import FilePath, Location, is_url, locate, reason


def _real(path: Location) -> Location:
    return path.resolve() if isinstance(path, Path) else path


def _runs(folder: Location, seen: set[Location]) -> Iterator[Location]:
    """What lies inside a run is no run, nor is what a run or a sweep trained first."""
    if (real := _real(folder)) in seen:
        return
    seen.add(real)
    entries: list[Location] = [folder / name for name in sorted(entry.name for entry in folder.iterdir())]
    if any(each.name.startswith(EVENTS) or (each.name == "metrics.csv" and each.is_file()) for each in entries):
        yield folder
        return
    is_sweep = real.parent.name == "sweeps" and folder / "configs" in entries
    for entry in entries:
        try:
            if not entry.is_dir():
                if isinstance(entry, Path) and entry.is_symlink() and not entry.exists():
                    warn(f"{entry} is a link that leads nowhere.")
            # A link to a folder further up would bring in runs that were not asked for.
            elif _real(entry) not in real.parents and not (is_sweep and entry.name == "first"):
                yield from _runs(entry, seen)
        except OSError as error:
            warn(f"Cannot read {entry}: {reason(error)}.")


def run_folders(paths: Sequence[FilePath]) -> list[Location]:
    """The runs at or under some paths or URLs, each once."""
    found: dict[Location, Location] = {}
    for given in paths:
        path = locate(given) if is_url(given) else Path(str(given).removeprefix("file://")).expanduser()
        try:
            runs = list(_runs(path, set())) if path.is_dir() else None
        except Exception as error:  # each store has errors of its own
            raise SettingError(f"Cannot read {path}: {reason(error):.200}.") from None
        if runs is None:
            raise SettingError(f"{path} is no folder. Give run folders, such as lightning_logs/version_0.")
        if not runs:
            raise SettingError(f"{path} holds no run with TensorBoard's events or a CSVLogger's metrics.csv.")
        found |= {_real(run): run for run in runs}
    return list(found.values())
