"""People's clicks on Mouselab trees, and how close they come to the optimum."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from rl_lightning.envs.deliberation.env import belief_env
from rl_lightning.errors import SettingError, warn
from rl_lightning.files import FilePath
from rl_lightning.metareasoning.solver import solve
from rl_lightning.metareasoning.summaries import is_label, may_be_label
from rl_lightning.metareasoning.tables import Cell, Record, read_records


class Trial(NamedTuple):
    """One person on one tree. Stopping follows the last click."""

    participant: str
    condition: str
    clicks: list[int]
    revealed: list[float]
    score: float | None
    place: str  # its file and line

    def pairs(self, env: gym.Env) -> list[tuple[str, int]]:
        """The text of each belief that the person held, with the action taken there."""
        env, seen = belief_env(env), list(zip(self.clicks, self.revealed, strict=False))
        try:
            beliefs = [env.encode(dict(seen[:i])) for i in range(len(self.clicks) + 1)]
        except SettingError as error:
            raise SettingError(f"{self.place}: {error} Is it the right tree?") from None
        return list(zip(beliefs, [*self.clicks, env.problem.stop], strict=True))


def _numbers(name: str, cell: Cell) -> list[float]:
    text = "" if cell is None else str(cell).replace("\u2212", "-").strip()
    if ";" in text or name == "score":  # where a comma separates nothing, it is a decimal one
        text = text.replace(",", ".")
    if name != "clicks":  # a spreadsheet's negative number; a tuple of one would have a comma
        text = re.sub(r"^\(([\d.]+)\)$", r"-\1", text)
    words = re.findall(r"""[^\s,;|\[\]()'"]+""", "" if text.lower() in ("na", "n/a", "nan", "null", "none") else text)
    with suppress(ValueError):
        if all(map(math.isfinite, numbers := [float(word) for word in words])):
            return numbers
    raise SettingError(f"{name} must hold numbers, not {cell!r:.80}")


def _trial(record: dict[str, Cell], place: str) -> Trial:
    clicks, revealed, score = (_numbers(name, record.get(name)) for name in ("clicks", "revealed", "score"))
    if len(clicks) != len(revealed):
        raise SettingError(f"there are {len(clicks)} clicks, but {len(revealed)} revealed rewards")
    if any(click < 1 or click % 1 for click in clicks) or len(set(clicks)) < len(clicks):
        raise SettingError(f"clicks must be different nodes, from 1 up, not {record['clicks']!r:.80}")
    if len(score) > 1:
        raise SettingError(f"score must be one number, not {record['score']!r:.80}")
    participant, condition = (
        "" if record.get(name) is None else str(record[name]).strip() for name in ("participant", "condition")
    )
    return Trial(participant, condition.lower(), list(map(int, clicks)), revealed, score[0] if score else None, place)


def _lists(record: dict[str, Cell]) -> bool:
    """Whether its clicks are written as a list, which no spreadsheet's formula gives."""
    return bool(re.search(r"\[|\d[\s;|]+\d|\d,\s|,.*,", str(record["clicks"])))


def _labels(record: dict[str, Cell]) -> set[str]:
    """Where a summary has its label: in the first cell that is filled, or in place of the participant."""
    return {str(next((cell for cell in record.values() if cell), "")), str(record.get("participant", ""))}


def _doubt(place: str) -> SettingError:
    remedy = "Delete it, or write its clicks in brackets, such as [] or [9]."
    return SettingError(f"{place}: this row may be a summary or a note, or else a trial. {remedy}")


def _without_summaries(records: list[Record], path: FilePath) -> Iterator[Record]:
    names = {label for _, record in records if _lists(record) for label in _labels(record)}  # as a condition "low mean"
    beneath = False  # a summary, where Max and SD are no people
    for line, record in records:
        beneath = any(is_label(label) or (beneath and may_be_label(label)) for label in _labels(record) - names)
        if not beneath:
            yield line, record
        elif _has_clicks(record):
            raise _doubt(f"{path}, line {line}")
        else:
            warn(f"{path}, line {line} is a summary, and is left out.")


def _has_clicks(record: dict[str, Cell]) -> bool:
    with suppress(SettingError):
        return bool(_trial(record, "").clicks)
    return False


def _require_trials(trials: list[Trial], records: list[Record]) -> None:
    """Refuse a row without clicks or a known label, if it stands apart from the others as a summary or a note would."""
    counts, scores = Counter(trial.participant for trial in trials), list[float]()
    named, scored = len(trials) - counts[""], any(trial.score is not None for trial in trials)
    for trial, (_, record) in zip(trials, records, strict=True):
        nameless = not trial.participant and named > len(trials) / 2
        alone = nameless or counts[trial.participant] == 1 or (not named and trial is trials[-1])
        if alone and not trial.clicks and not _lists(record):
            note = (scored and trial.score is None) or any(map(may_be_label, _labels(record)))
            if nameless or note or _sums_up(trial.score, scores):
                raise _doubt(trial.place)
        scores += [] if trial.score is None else [trial.score]


def _sums_up(score: float | None, above: list[float]) -> bool:
    if score is None or len(above) < 2:
        return False
    return min(abs(score - sum(above)), abs(score - sum(above) / len(above))) <= 0.005


def read_clicks(path: FilePath, condition: str | None = None) -> list[Trial]:
    """The trials in a file of JSON Lines or CSV, or only those of one condition. `path` may be an fsspec URL.

    A record has the lists `clicks` and `revealed`, and may have `participant`, `condition` and `score`.
    """
    trials, records = [], list(_without_summaries(read_records(path, ("clicks", "revealed")), path))
    for line, record in records:
        try:
            trials.append(_trial(record, f"{path}, line {line}"))
        except SettingError as error:
            raise SettingError(f"{path}, line {line}: {error}.") from None
    if not trials:
        raise SettingError(f"{path} holds only summaries, and no trial.")
    _require_trials(trials, records)
    chosen = [trial for trial in trials if condition is None or trial.condition == condition.strip().lower()]
    if not chosen:
        raise SettingError(f"{path} has the conditions {sorted({t.condition for t in trials})}, not {condition!r}.")
    return chosen


def compare_people(env: gym.Env, trials: Sequence[Trial]) -> dict[str, float]:
    """The "optimal" value beside people's mean "score", their "expected" return, and their "optimal_choices" share.

    The expected return is the optimum less the value that each choice gave up. It has the score's mean if people walk
    the best known path, but none of the luck of the trees that they met.
    """
    if not trials:
        raise SettingError("There are no trials to compare.")
    solution, pairs = solve(env), [pair for trial in trials for pair in trial.pairs(env)]
    q = {belief: solution.q(belief) for belief in dict(pairs)}
    regret = np.array([max(q[belief].values()) - q[belief][action] for belief, action in pairs])
    scores = [trial.score for trial in trials if trial.score is not None]
    score, expected = float(np.mean(scores)) if scores else math.nan, solution.value - float(regret.sum()) / len(trials)
    share = float((regret < 1e-9).mean())
    return {"optimal": solution.value, "score": score, "expected": expected, "optimal_choices": share}
