"""Where a run's answers come from, whether a function, a file or a person, and where it keeps them."""

import fnmatch
import inspect
import itertools
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

from rl_lightning import parts, trust
from rl_lightning.batch import Batch
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.collect import Collector
from rl_lightning.core.collect.reading import copied
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.core.output import camera
from rl_lightning.errors import SettingError, TrainingError, warn
from rl_lightning.files import Location, address_of, locate, shown
from rl_lightning.rewards.answers import LABELS, Answer, AnswerFile, question
from rl_lightning.rewards.page import Page, Question
from rl_lightning.rewards.segments import SegmentPool
from rl_lightning.state import State

Choose = Callable[[list[Batch], int], list[tuple[int, int]]]  # from segments, up to that many pairs


def _is_file(teacher: Any) -> bool:
    named = isinstance(teacher, str) and (teacher.lower().endswith((".jsonl", ".json")) or os.sep in teacher)
    return named or isinstance(teacher, os.PathLike)


def _caption(segment: Batch) -> str:
    steps = len(segment.reward)
    return f"{steps} step{'s' * (steps > 1)}{', and then the episode is over' * segment.terminated}"


class Asking:
    """Rank 0 asks, and writes the file."""

    def __init__(
        self, teacher: Any, earlier: str | None, n_queries: int, per_round: int, port: int, wait: bool
    ) -> None:
        self.asks_person = isinstance(teacher, str) and teacher == "person"
        if _is_file(teacher) and earlier is not None:
            raise SettingError("The teacher is a file of answers already. Leave answers out.", "answers")
        if (wait or port) and not self.asks_person:
            raise SettingError('wait and port are for teacher="person".', "wait" if wait else "port")
        self._teacher: Any = None if _is_file(teacher) else teacher
        self._earlier: Any = teacher if _is_file(teacher) else earlier
        if isinstance(self._teacher, str) and not self.asks_person:
            trust.require(teacher)
        self.n_queries, self.per_round, self._port, self._wait = n_queries, per_round, port, wait
        self.address: str | None = None  # of the run's own file
        self.page: Page | None = None
        self._file, self._camera_on = AnswerFile(), False

    def __getstate__(self) -> State:
        return vars(self) | {"page": None, "_function": None}

    def _open_teacher(self) -> Callable[[Batch, Batch], Any]:
        function = parts.factory("teacher", self._teacher)
        return function() if inspect.isclass(getattr(function, "func", function)) else function

    def check(self, agent: GradientAgent) -> None:
        if self._earlier is not None and not agent.num_timesteps:
            (file := AnswerFile()).read(locate(self._earlier), agent.policy)
            if self._teacher is None and all(LABELS[each.answer] is None for each in file.answers.values()):
                raise SettingError(f"{self._earlier} holds no answer to learn from.")
            if self._teacher is not None and len(file.answers) >= self.n_queries:
                warn(f"The {len(file.answers):,} earlier answers use up n_queries. To be asked more, raise it.")
        if self.asks_person:
            with isolated_randomness():
                agent.source = camera.with_snapshots(agent.source)
        elif self._teacher is not None:
            self._open_teacher()

    def start(self, agent: GradientAgent, answers: list[Answer], pool: SegmentPool) -> None:
        """Take up the checkpoint's answers, and those that were given after it. Every rank must call it."""
        folder = agent.run.folder or (agent.trainer.log_dir if agent._trainer else None)
        if agent.run.ranks.rank:
            return
        self._file, self._camera_on = AnswerFile(answers), False
        if self._earlier is not None and not agent.num_timesteps:
            self._file.read(locate(self._earlier), agent.policy, from_start=True)
        if folder is not None and self._teacher is not None:
            self._open_file(locate(folder), agent)
        if self.asks_person:
            self.page, pool.clips_wanted = Page(self._file, self.n_queries, self._port), 2 * self.per_round
            print(f"Compare the agent's clips at {self.page.url}", flush=True)
        elif self._teacher is not None:
            self._function = self._open_teacher()
        agent.run.on_close(lambda: self._close(agent, pool))

    def _open_file(self, folder: Location, agent: GradientAgent) -> None:
        """A Trainer's folder may hold the files of other runs, which a new one leaves alone. A run folder has one."""
        usual, saved, known = folder / "preferences.jsonl", locate(self.address or "."), len(self._file.answers)
        found = [saved] if fnmatch.fnmatch(saved.name, "preferences*.jsonl") and saved.exists() else []
        if agent.run.folder is not None:
            path, found = usual, [usual] if usual.exists() else found
        else:
            names = itertools.chain([usual], (folder / f"preferences-{number}.jsonl" for number in itertools.count(2)))
            path = found[0] if found else next(each for each in names if not each.exists())
        for each in found:
            self._file.read(each, agent.policy)
            if (later := len(self._file.answers) - known) > 0:
                warn(f"The run also takes up {later:,} answer(s) that only {shown(each)} holds.")
        self._file.keep_in(path)
        self.address = address_of(str(path))

    def _close(self, agent: GradientAgent, pool: SegmentPool) -> None:
        if self.page is not None:
            self.page.close()
        self.page, given = None, len(self._file.answers)
        if agent.finished and self._teacher is not None and given < self.n_queries:
            why = (
                f"A question needs two segments of {pool.length} steps. Raise total_timesteps, or lower segment_length."
            )
            if self.asks_person:
                why = "To give more, resume with a higher total_timesteps. With wait=True, training keeps your pace."
            warn(f"The run has ended with {given:,} of {self.n_queries:,} answers. {why}")

    def point_camera(self, collector: Collector, pool: SegmentPool) -> None:
        """Have the training environments draw themselves while clips are wanted."""
        if self.page is not None and pool.filming != self._camera_on:
            self._camera_on = pool.filming
            collector.env.set_attr("takes_snapshots", self._camera_on)  # type: ignore[attr-defined]

    def pictures(self, collector: Collector) -> list[tuple] | None:
        return list(collector.env.get_attr("snapshot_taken")) if self._camera_on else None  # type: ignore[attr-defined]

    def ask(self, agent: GradientAgent, number: int, pool: SegmentPool, choose: Choose) -> list[Answer]:
        """Hold the round with this number. Returns the answers to learn from."""
        step = agent.num_timesteps
        if self.page is not None:
            self._ask_person(self.page, agent, pool, choose)
        elif self._teacher is not None and len(pool.segments) > 1:
            known = self._given_by(step - 1)
            asked = sum(each.step > 0 for each in known)
            if (due := min(number * self.per_round - asked, self.n_queries - len(known))) > 0:
                for i, pair in enumerate(choose(segments := list(pool.segments), due), len(known)):
                    self._ask_function(f"{agent.run.seed:x}-{step}-{i}", *(segments[side] for side in pair), step=step)
        return self._given_by(step)

    def _given_by(self, step: int) -> list[Answer]:
        """A resumed run takes each later answer when it was first given, and so repeats itself."""
        return [each for each in list(self._file.answers.values()) if each.step <= step or self.asks_person]

    def _ask_function(self, name: str, *sides: Batch, step: int) -> None:
        if name in self._file.answers or len(self._file.answers) >= self.n_queries:  # asked before a crash
            return
        word = self._function(*(Batch(copied(dict(side))) for side in sides))
        if not (isinstance(word, str) and word in LABELS):
            raise TrainingError(f'The teacher must return "left", "right", "tie" or "skip", not {word!r:.80}.')
        self._file.add(question(name, sides[0], sides[1], step)._replace(answer=str(word)))

    def _ask_person(self, page: Page, agent: GradientAgent, pool: SegmentPool, choose: Choose) -> None:
        left_over, filmed = self.n_queries - len(self._file.answers), list(pool.filmed)
        if left_over > 0 and len(filmed) > 1:
            pairs = choose([segment for segment, _ in filmed], min(self.per_round, left_over))
            sides = [(*filmed[left], *filmed[right]) for left, right in pairs]
            step = agent.num_timesteps
            page.offer(
                [
                    Question(question(secrets.token_hex(8), a, b, step), x, y, (_caption(a), _caption(b)))
                    for a, x, b, y in sides
                ]
            )
        while self._wait and page.waiting and not agent.run.requests.received:
            time.sleep(0.05)
        pool.clips_wanted = self.per_round * (left_over > 0)
