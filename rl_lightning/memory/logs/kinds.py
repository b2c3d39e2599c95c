"""What a log can be, and how a user says what it means."""

import os
import re
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

ActionType = Literal["discrete", "continuous"]
PARQUET = (".parquet", ".pq")
TRUTH = dict.fromkeys(("true", "yes", "t", "y"), 1.0) | dict.fromkeys(("false", "no", "f", "n"), 0.0)
MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "-")
# The parts of a layout that a log gives.
OBSERVATION_COLUMNS, ACTION_COLUMNS, ACTION_NAMES = "observation_columns", "action_columns", "actions"


class Reading(NamedTuple):
    """The settings `columns`, `action_type` and `action_names`."""

    columns: Mapping[str, Any] | None = None
    action_type: ActionType | None = None
    action_names: Sequence[str] | None = None


def folded(word: object) -> str:
    """An action's word as it is compared: whatever its case, spacing, form of letters or full stop."""
    return " ".join(unicodedata.normalize("NFKC", str(word)).casefold().split()).removesuffix(".")


def is_table(source: Any) -> bool:
    """Whether it is a DataFrame, or the path of a CSV or Parquet file."""
    if isinstance(source, str | os.PathLike):
        return bool(re.search(r"\.((csv|tsv|txt)(\.(gz|bz2|xz))?|parquet|pq)$", str(source), re.IGNORECASE))
    return "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)  # it is slow to import
