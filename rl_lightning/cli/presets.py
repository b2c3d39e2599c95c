"""Presets: the YAML files of `configs/`, by name. Each one's first line is a comment that describes it."""

from pathlib import Path

from rl_lightning.errors import SettingError, suggest


def presets() -> dict[str, Path]:
    """Each preset's file, by its name ALGORITHM/TASK."""
    here = Path(__file__).parent
    folder = here / "configs" if (here / "configs").is_dir() else here.parents[1] / "configs"  # a wheel, a checkout
    return {f"{file.parent.name}/{file.stem}": file for file in sorted(folder.glob("*/*.yaml"))}


def find(name: str) -> Path:
    """The file that `--config` means: a path if there is one, or else a preset."""
    path, known = Path(name).expanduser(), presets()
    if path.exists() and not path.is_dir():
        return path
    if (preset := name.lower().removesuffix(".yaml")) in known:
        return known[preset]
    raise SettingError(f"{name} is neither a file nor a preset.{suggest(name, known)} `rl-lightning list` shows them.")


def table() -> str:
    known = presets()
    width = max(map(len, known))
    summaries = (file.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for file in known.values())
    return "\n".join(f"{name:{width}}  {summary}" for name, summary in zip(known, summaries, strict=True))
