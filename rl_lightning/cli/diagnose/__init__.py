"""`rl-lightning diagnose`: the likely reasons why a run does not learn, from its logs alone. It imports no torch."""

import textwrap
from typing import TYPE_CHECKING

from rl_lightning.cli.plain_parser import PlainParser
from rl_lightning.errors import SettingError, say
from rl_lightning.files import FilePath, Location, locate, reason, shown

if TYPE_CHECKING:
    from rl_lightning.cli.diagnose.causes import Hint
    from rl_lightning.cli.diagnose.history import History


def _history(folder: Location) -> "History":
    from rl_lightning.cli.diagnose.history import History
    from rl_lightning.cli.report import logs

    try:
        return History(logs.curves_of(folder), logs.config_of(folder))
    except SettingError:
        raise
    except logs.UNREADABLE as error:
        raise SettingError(f"Cannot read the run in {shown(folder)}: {reason(error):.200}.") from None


def _folders(path: FilePath) -> list[Location]:
    from rl_lightning.cli.report.folders import run_folders

    found = locate(path)
    return run_folders([str(found.parent.parent) if found.suffix == ".ckpt" and found.is_file() else path])


def diagnose(run: FilePath) -> list["Hint"]:
    """The likely reasons why a run does not learn, each with what to try. A healthy run has none.

    Args:
        run: The path or URL of one run's folder, such as `trainer.log_dir`.
    """
    from rl_lightning.cli.diagnose.causes import hints_for

    first, *others = _folders(run)
    if others:
        raise SettingError(f"{run} holds {1 + len(others)} runs. Give one of them, such as {shown(first)}.")
    return hints_for(_history(first))


def in_words(hints: list["Hint"]) -> str:
    paragraphs = (f"{hint.finding} {hint.advice}" for hint in hints)
    how = {"initial_indent": "- ", "subsequent_indent": "  ", "break_on_hyphens": False, "break_long_words": False}
    return "\n".join(textwrap.fill(text, 100, **how) for text in paragraphs)  # type: ignore[arg-type]


def run(options: list[str]) -> None:
    parser = PlainParser("rl-lightning diagnose", description="Say why a run may not be learning, and what to try.")
    parser.add_argument("runs", nargs="*", help="paths or URLs of runs, or of folders that hold some (lightning_logs)")
    paths = parser.parse_args(options).runs or ["lightning_logs"]

    from rl_lightning.cli.diagnose.causes import hints_for

    for i, folder in enumerate(dict.fromkeys(folder for path in paths for folder in _folders(path))):
        history = _history(folder)
        say("\n" * bool(i) + f"{shown(folder)}: {history.overview()}")
        say(in_words(hints_for(history)) or history.all_clear())
