"""A teacher's answers, and the JSON Lines file that holds each from the moment it is given."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rl_lightning.batch import Batch, batch_size, map_leaves, named_leaves
from rl_lightning.errors import SettingError, warn
from rl_lightning.files import Location, explaining, read_text, replacing, shown
from rl_lightning.networks import Policy
from rl_lightning.state import State

FORMAT_VERSION = 1
LABELS = {"left": 1.0, "right": 0.0, "tie": 0.5, "skip": None}


class Answer(NamedTuple):
    """Two segments, with `observation`, and with `action` as the environment takes it; and one of `LABELS`."""

    id: str
    left: State
    right: State
    answer: str
    step: int = 0  # from which the run learns from it


def question(name: str, left: Batch, right: Batch, step: int) -> Answer:
    """An answer that is yet to be given. The environment's rewards are no part of it."""
    sides = ({key: side[key] for key in ("observation", "action")} for side in (left, right))
    return Answer(name, next(sides), next(sides), "skip", step)


class AnswerFile:
    """The answers so far, by their ids. Once it has a `path`, each change is on the disk before it counts."""

    def __init__(self, answers: Iterable[Answer] = ()) -> None:
        self.answers = {each.id: each for each in answers}
        self.path: Location | None = None
        self._read = set[str]()  # the ids of the file that is being read

    def read(self, path: Location, policy: Policy, from_start: bool = False) -> None:
        """Add a file's answers, which must fit the policy's spaces. With `from_start`, their steps do not count."""
        lines, found, self._read = read_text(path).splitlines(keepends=True), False, set()
        for number, line in enumerate(lines, 1):
            if not (line := line.strip(" \t\ufeff")).strip():
                continue
            try:
                entry = json.loads(line)
            except (json.JSONDecodeError, RecursionError):
                if number < len(lines) or line.endswith("\n") or not (found or line.startswith('{"format_version"')):
                    raise SettingError(f"{shown(path)}, line {number}: each line must be one JSON object.") from None
                warn(f"{shown(path)}, line {number}, was cut off while it was written. That answer is left out.")
                continue
            try:
                self._take(entry, f"line {number}", policy, from_start)
            except SettingError as error:
                raise SettingError(f"{shown(path)}, line {number}: {error}") from None
            found = True

    def _take(self, entry: Any, place: str, policy: Policy, from_start: bool) -> None:
        if not isinstance(entry, dict) or not ("undo" in entry or {"left", "right", "answer"} <= entry.keys()):
            raise SettingError("an answer has the entries left, right and answer.")
        if (version := entry.get("format_version", 1)) != FORMAT_VERSION:
            raise SettingError(f"it has format {version!r:.20}, and this release reads 1. Upgrade rl_lightning.")
        if "undo" in entry:
            self.answers.pop(str(entry["undo"]), None)
            return
        if (word := str(entry["answer"]).strip().lower()) not in LABELS:
            raise SettingError(f"the answer must be one of {', '.join(LABELS)}, not {entry['answer']!r:.40}.")
        name, step = str(entry.get("id", place)), 0 if from_start else entry.get("step", 0)
        sides = [_segment(entry[side], side, policy) for side in ("left", "right")]
        name = f"{name}, {place}" if name in self._read and name in self.answers else name  # as in joined files
        self._read.add(name)
        if name in self.answers:
            step = self.answers[name].step
        self.answers[name] = Answer(name, sides[0], sides[1], word, step if isinstance(step, int) else 0)

    def keep_in(self, path: Location) -> None:
        """Write all answers there, and later ones as they come."""
        with replacing(path) as file:
            file.writelines(_line(each._asdict()) for each in self.answers.values())
        self.path = path

    def add(self, answer: Answer) -> None:
        self._append(answer._asdict())
        self.answers[answer.id] = answer

    def undo(self, name: str) -> None:
        self._append({"undo": name})
        del self.answers[name]

    def _append(self, entry: State) -> None:
        if self.path is not None:
            with explaining(f"write {self.path}"), self.path.open("ab") as file:
                file.write(_line(entry))
                if isinstance(self.path, Path):
                    file.flush()
                    os.fsync(file.fileno())


def _line(entry: State) -> bytes:
    first = {"format_version": FORMAT_VERSION} | {key: entry[key] for key in ("id", "step", "answer") if key in entry}
    return json.dumps(first | entry, default=np.ndarray.tolist, separators=(",", ":")).encode() + b"\n"


def _segment(given: Any, side: str, policy: Policy) -> State:
    try:
        observation, action = (
            map_leaves(lambda x: np.array(x, float), given[key]) for key in ("observation", "action")
        )
        arrays = [*named_leaves(observation).values(), np.asarray(action, float)]
        sound = {len(each) for each in arrays} == {batch_size(action)} != {0} and all(
            np.isfinite(x).all() for x in arrays
        )
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound:
        raise SettingError(f"{side} needs an observation and an action for each of its steps, in finite numbers.")
    policy.actions.from_env(action, f"The {side} action")
    observation = policy.observations.checked(observation, f"The {side} observation")
    return {"observation": observation, "action": np.asarray(action, policy.actions.space.dtype)}
