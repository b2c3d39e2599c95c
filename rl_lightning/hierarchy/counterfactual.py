"""The counterfactual agent deletes objects from training boards, so that play on them teaches the teleporter more."""

from contextlib import ExitStack
from typing import Any, Literal

import numpy as np
from lightning.pytorch import Trainer

from rl_lightning import checks
from rl_lightning.batch import Batch, Mask, Observation, only_leaf
from rl_lightning.core.collect import Collector
from rl_lightning.hierarchy import protocol
from rl_lightning.hierarchy.policy import values_of
from rl_lightning.hierarchy.teleporter import Teleporter
from rl_lightning.hierarchy.tiers import BoardArrays, Decisions
from rl_lightning.settings import Count, EnvChoice

EditScore = Literal["easy", "balanced", "easy_relevant", "balanced_relevant", "relevant", "random"]
_RATE_WINDOW = 10_000  # steps of the vector environment


def edit_scores(kind: EditScore, edit_values: np.ndarray, target_values: np.ndarray) -> np.ndarray:
    """How much each deletion is preferred, from the editor's and the teleporter's values [boards, cells]."""
    easy = np.clip((edit_values + 1) / 2, 0, 1)
    relevant = np.exp(5 * (target_values - target_values.max(-1, keepdims=True)))
    factors = {"easy": easy, "balanced": 1 - abs(easy - 0.75), "relevant": relevant / relevant.sum(-1, keepdims=True)}
    return np.prod([factors[word] for word in kind.split("_")], 0)


def among_best(scores: np.ndarray, legal: np.ndarray, top_n: int, rng: np.random.Generator) -> np.ndarray:
    """For each board its own uniform draw among the `top_n` best legal cells."""
    ranked = np.lexsort((-scores, ~legal))
    rank = (rng.random(len(scores)) * np.minimum(legal.sum(-1), top_n)).astype(np.int64)
    return ranked[np.arange(len(scores)), rank]


class Games(BoardArrays):
    """What editing remembers of the games."""

    def __init__(self, n: int) -> None:
        self.starting, self.edited = np.ones(n, bool), np.zeros(n, bool)
        self.ended = np.zeros(_RATE_WINDOW, np.float32)  # the share of boards, for each recent step


class Counterfactual(Teleporter):
    """A teleporter, and an editor that learns how likely a win is after each deletion. Evaluation never edits."""

    env_edits = ("delete",)

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        edits: int | tuple[int, int] = (0, 3),
        edit_score: EditScore = "balanced_relevant",
        edit_timing: Literal["episode_start", "random"] = "episode_start",
        top_n: Count = 3,
        editor_delay: Count = 8,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            edits: Deletions for each game: a number, or [fewest, most] to draw from.
            edit_score: Prefer deletions after which a win is most likely (easy) or half likely (balanced), cells
                that the teleporter values (relevant), or both. "random" deletes uniformly.
            edit_timing: All at a game's start, or one on every board at random steps, equally often on average.
            top_n: A deletion is drawn among this many of the best.
            editor_delay: The editor learns once for this many updates of the mover.
        """
        super().__init__(env, **kwargs)
        span = checks.interval("edits", edits) if isinstance(edits, list | tuple) else (edits, edits)
        self.edits = [checks.whole(0)("edits", end) for end in span]
        self.edit_score, self.edit_timing, self.top_n, self.editor_delay = edit_score, edit_timing, top_n, editor_delay

    def build(self) -> None:
        super().build()
        self.editor_network = self.make_tier_network(with_plane=False)
        self.editor = self.make_tier("editor", self.editor_network, self.editor_delay, among_targets=False)
        self.deletions = Decisions(max(self.edits[1], 1), self.n_envs, self.observation_space)
        self.games = Games(self.n_envs)

    def check_fit(self, trainer: Trainer) -> None:
        super().check_fit(trainer)
        protocol.deletable_planes(self.source, self.deletions.board.shape[2])

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        super().start_run(collector, opened)
        self._deletable = protocol.deletable_planes(self.source, self.deletions.board.shape[2])
        new = collector.lengths == 0
        self.deletions.cell[:, new], self.games.edited[new] = -1, False

    def _legal(self, boards: np.ndarray) -> np.ndarray:
        occupied = boards[:, self._deletable].any(1) & (boards[:, 0] == 0)
        return occupied.reshape(len(boards), self.policy.cells.numel()) & self.policy.cells.numpy(force=True)

    def select_action(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        collector, games = self.run.open(), self.games
        if self.edit_timing == "episode_start":
            counts = self.rng.integers(self.edits[0], self.edits[1] + 1, self.n_envs) * games.starting
            for turn in range(counts.max()):
                self._edit(collector, turn, (counts > turn).nonzero()[0])
        elif self.edits[1]:
            steps = min(self._vector_steps, _RATE_WINDOW)
            if not steps or self.rng.random() < np.mean(self.edits) * games.ended[:steps].mean():
                self._edit(collector, 0, np.arange(self.n_envs))
        return self.explore(collector.observation, action_mask)

    @property
    def _vector_steps(self) -> int:
        return self.num_timesteps // (self.n_envs * self.run.ranks.size)

    def _edit(self, collector: Collector, turn: int, rows: np.ndarray) -> None:
        all_boards = only_leaf(collector.observation)
        legal = self._legal(all_boards[rows])
        rows, legal = rows[legal.any(1)], legal[legal.any(1)]
        if not len(rows):
            return
        boards, cells = all_boards[rows], np.full(self.n_envs, -1)
        if self.edit_score == "random":
            cells[rows] = among_best(self.rng.random(legal.shape), legal, 1, self.rng)
        else:
            target_values = values_of(self.policy.tiers[0], boards)
            target_values = np.where(self.policy.cells.numpy(force=True), target_values, -np.inf)
            scores = edit_scores(self.edit_score, values_of(self.editor_network, boards), target_values)
            cells[rows] = among_best(scores, legal, self.top_n, self.rng)
        self._settle(turn, cells >= 0, all_boards, won=None)
        self.deletions.begin(turn, rows, all_boards)
        self.deletions.cell[turn, rows], self.games.edited[rows] = cells[rows], True
        protocol.delete(collector, self.source, cells)

    def _settle(self, turn: int, due: np.ndarray, boards: np.ndarray, won: np.ndarray | None) -> None:
        """Store the waiting deletions of some boards: at the end of their games, or without `won` at the next edit."""
        deletions = self.deletions
        if len(rows := (due & (deletions.cell[turn] >= 0)).nonzero()[0]):
            self.editor.store(
                observation=deletions.board[turn, rows],
                action=deletions.cell[turn, rows],
                reward=np.zeros(len(rows)) if won is None else won[rows],
                next_observation=boards[rows],
                next_action_mask=self._legal(boards[rows]),
                terminated=np.full(len(rows), won is not None),
            )
            self.record("train/editor/steps", deletions.steps[turn, rows].sum(), len(rows))
            deletions.cell[turn, rows] = -1

    def remember(self, step: Batch) -> None:
        super().remember(step)
        games, over = self.games, step.terminated | step.truncated
        won = step.terminated & (step.reward > 0)
        self.deletions.wait(step.reward)
        for turn in range(len(self.deletions.cell)):  # every edit of a game gets its outcome
            self._settle(turn, over, step.next_observation, won)
        for name, ended in (("edited", over & games.edited), ("unedited", over & ~games.edited)):
            self.record(f"train/success_{name}", won[ended].sum(), ended.sum())
        games.ended[self._vector_steps % _RATE_WINDOW] = over.mean()
        games.starting, games.edited = ~step.valid if "valid" in step else over, games.edited & ~over
