"""The parsed corpus, which all environments of a process share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from rl_lightning.envs.dialogue import files
from rl_lightning.envs.dialogue.acts import Exchange, exchanges
from rl_lightning.envs.dialogue.database import Database
from rl_lightning.envs.dialogue.goals import Goal, domains_of, usable_goal
from rl_lightning.envs.dialogue.vocabulary import Vocabulary
from rl_lightning.errors import warn

Split = Literal["train", "val", "test"]
SPLITS = get_args(Split)


class Dialogue(NamedTuple):
    """A recorded dialogue: its goal's domains, the goal if the simulator can use it, and its turns."""

    domains: tuple[str, ...]
    goal: Goal | None
    exchanges: tuple[Exchange, ...]


class Corpus:
    """The MultiWOZ files of one folder. Each is read once, when it is first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._splits: dict[str, list[Dialogue]] = {}

    def __reduce__(self) -> tuple[Callable[[Path], "Corpus"], tuple[Path]]:
        return _corpus_in, (self.folder,)  # a copied environment shares the corpus too

    @functools.cached_property
    def database(self) -> Database:
        return Database(self.folder / "db")

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """The actions, which always come from the training split or what stands in for it."""
        return Vocabulary(exchange.system for dialogue in self.dialogues("train") for exchange in dialogue.exchanges)

    def dialogues(self, split: str) -> list[Dialogue]:
        """A split's dialogues, in the order of its file. Without a training split, `train` means `val`."""
        if split not in self._splits:
            self._splits[split] = self._read(split)
        return self._splits[split]

    def _read(self, split: str) -> list[Dialogue]:
        path = self.folder / f"{split}.json"
        if split == "train" and not files.find(path) and files.find(self.folder / "val.json"):
            dialogues = self.dialogues("val")
            hint = "`rl-lightning data multiwoz` downloads it."
            warn(f"{self.folder} has no training split, so the validation split stands in for it. {hint}")
            return dialogues
        path, database = files.require(path), self.database
        with files.reading(path) as content:
            return convert(content, database)


def convert(content: files.JsonObject, database: Database) -> list[Dialogue]:
    """The dialogues in a split's JSON. For JSON of another shape, it raises one of `files.FAULTS`."""
    dialogues = []
    for written in content.values():
        turns = exchanges(written["log"])
        goal = usable_goal(written["goal"], turns, database)
        dialogues.append(Dialogue(tuple(domains_of(written["goal"])), goal, turns))
    if not any(dialogue.goal for dialogue in dialogues):
        raise ValueError("it holds no dialogue with a usable goal")
    if not any(exchange.user for dialogue in dialogues for exchange in dialogue.exchanges):
        raise ValueError("its users' turns have no acts, which only ConvLab-2's packaging adds")
    return dialogues


def load() -> Corpus:
    return _corpus_in(files.data_folder() / "multiwoz")


@functools.cache
def _corpus_in(folder: Path) -> Corpus:
    return Corpus(folder)
