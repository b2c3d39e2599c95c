"""`+=` on top of a checkpoint's saved config. The same command given again must not add its entries a second time."""

from collections.abc import Iterator
from typing import Any

from rl_lightning import parts
from rl_lightning.cli import config_files
from rl_lightning.settings import Settings

Appended = dict[str, list[str]]  # for each list that `+=` adds to, the names of the entries


def name_of(entry: Any) -> str:
    entry = entry["class_path"] if parts.is_spec(entry) else entry
    return entry.rpartition(".")[2] if isinstance(entry, str) else str(entry)


def found_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """The list and the entry's name, for each entry that a config or an option adds."""
    if key.endswith("+"):
        for entry in value if isinstance(value, list) else [value]:
            yield config_files.without_init_args(key.strip(".+")), name_of(entry)
    elif isinstance(value, dict):
        for inner, item in value.items():
            yield from found_in(item, f"{key}.{inner}")


def undo(config: Settings, earlier: Appended, now: Appended) -> Appended:
    """Take out of a saved config what the run's commands have added, and this one adds again. Returns both kinds."""
    left = {key: list(names) for key, names in earlier.items()}
    for key, names in now.items():
        entries: Any = config
        for word in key.split("."):
            entries = entries.get("init_args", entries).get(word) if isinstance(entries, dict) else None
        for name in names if isinstance(entries, list) else ():
            places = [i for i, entry in enumerate(entries) if name_of(entry) == name]
            if places and name in left.get(key, ()):
                left[key].remove(name)
                del entries[places[-1]]
    return {key: left.get(key, []) + now.get(key, []) for key in left | now}
