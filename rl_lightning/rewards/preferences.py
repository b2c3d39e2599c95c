"""A reward that is learned from comparisons (Christiano et al., 2017), also with replay (Lee et al., 2021)."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning import settings
from rl_lightning.batch import Batch, Observation, Tree, map_leaves
from rl_lightning.core.bases.extensions import Remember, SelectAction
from rl_lightning.core.bases.gradient_agent import GradientAgent
from rl_lightning.core.bases.learned_reward import LearnedReward
from rl_lightning.core.collect import Collector
from rl_lightning.core.update.objective import Clipping
from rl_lightning.core.update.optimizers import Optimization
from rl_lightning.errors import SettingError
from rl_lightning.networks import NetworkPolicy
from rl_lightning.networks.encoders import build_encoder
from rl_lightning.networks.models import Features, QCritics
from rl_lightning.networks.preprocessing import Preprocessor
from rl_lightning.rewards import formulas
from rl_lightning.rewards.answers import LABELS, Answer
from rl_lightning.rewards.asking import Asking
from rl_lightning.rewards.inputs import ActionCode
from rl_lightning.rewards.segments import SegmentPool
from rl_lightning.settings import Count, Fraction, Rate, Whole, Widths
from rl_lightning.state import State

_SEGMENT_LENGTH = 50
_CANDIDATES = 10  # pairs for each question


class RewardEnsemble(nn.Module):
    """Rewards from −1 to 1, [members, batch]. They start at 0."""

    def __init__(self, policy: NetworkPolicy, net_arch: list[int], members: int) -> None:
        super().__init__()
        self.preprocess, self.code = Preprocessor(policy.observations, normalize=True), ActionCode(policy.actions)
        space = self.preprocess.space
        encoders = (Features(build_encoder(None, space), space, None) for _ in range(members))
        networks = [QCritics(each, net_arch, "relu", self.code.size, 1) for each in encoders]
        for weight in (weight for each in networks for weight in each.last_layers()[0].parameters()):
            nn.init.zeros_(weight)
        self.members = nn.ModuleList(networks)

    def forward(self, observation: Tree[Tensor], action: Tensor) -> Tensor:
        inputs = self.preprocess(observation), self.code(action)
        return torch.cat([member(*inputs) for member in self.members]).tanh()

    def sums(self, segments: Batch) -> Tensor:
        """[members, segments], from fields [segments, steps, ...]. A step that is not `present` adds nothing."""
        rows = segments.map(lambda field: field.flatten(0, 1))
        return (self(rows.observation, rows.action) * rows.present).unflatten(1, segments.present.shape).sum(-1)


class Preferences(LearnedReward):
    """Asks a teacher which of two segments is better, and learns the reward that explains the answers."""

    keeps_learning = True
    agent: GradientAgent

    @settings.with_defaults(LearnedReward, env_weight=0.0)
    def __init__(
        self,
        teacher: Any = "person",
        *,
        answers: str | None = None,
        n_queries: Count = 200,
        queries_per_round: Count = 10,
        query_timesteps: Count | None = None,
        segment_length: Count | None = None,
        pool_size: Count = 200,
        port: Whole = 0,
        wait: bool = False,
        n_members: Count = 3,
        net_arch: Widths | None = None,
        learning_rate: Rate = 1e-3,
        batch_size: Count = 32,
        n_epochs: Count = 30,
        error_rate: Fraction = 0.1,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            teacher: "person"; a .jsonl file of earlier answers; or a function of two segments that returns "left",
                "right", "tie" or "skip", or its import path.
            answers: A file of earlier answers to begin with. They count towards n_queries.
            n_queries: The budget of questions.
            queries_per_round: How many are asked before the reward is fitted again.
            query_timesteps: Environment steps between rounds. Default: so that the last ends half of the run.
            segment_length: Steps in a segment. Default: 50, or the time limit if that is less.
            pool_size: Questions are about this many of the latest segments.
            port: Of a person's page on 127.0.0.1; 0 takes a free one.
            wait: Training pauses in each round until the person has answered.
            n_members: Reward networks. The agent gets their mean, and the teacher the pairs they disagree on most.
            net_arch: Their hidden layers. Default: [64, 64].
            learning_rate: Theirs: a number, or [start, end] over the budget.
            batch_size: Answers in each rank's update.
            n_epochs: Passes over all answers in each round that has new ones.
            error_rate: The share of answers that are taken to be random.
        """
        super().__init__(**kwargs)
        if error_rate == 1:
            raise SettingError("With an error_rate of 1, no answer would count. Lower it.", "error_rate")
        self.asking = Asking(teacher, answers, n_queries, queries_per_round, port, wait)
        self.query_timesteps, self.segment_length, self.pool_size = query_timesteps, segment_length, max(pool_size, 2)
        self.n_members, self.net_arch = n_members, [64, 64] if net_arch is None else net_arch
        self.learning_rate, self.batch_size, self.n_epochs = learning_rate, batch_size, n_epochs
        self.error_rate = error_rate
        self.answers: list[Answer] = []  # those that the networks were last fitted to
        self._round = -1

    def build(self) -> nn.Module:
        agent, rounds = self.agent, -(-self.asking.n_queries // self.asking.per_round)
        length = self.segment_length or min(_SEGMENT_LENGTH, agent.facts.time_limit or _SEGMENT_LENGTH)
        self.pool, self.model = (
            SegmentPool(length, self.pool_size),
            RewardEnsemble(agent.policy, self.net_arch, self.n_members),
        )
        self.query_timesteps = self.query_timesteps or max(agent.total_timesteps // (2 * rounds), 1)

        trained = self.model, Optimization(torch.optim.Adam, self.learning_rate, prefix="reward.")
        updates = self.n_epochs * max(self.asking.n_queries // (2 * self.batch_size), 1) * rounds
        every = agent.cycle_updates * agent.total_timesteps / agent.timesteps_per_cycle / updates
        self.update = agent.make_updater("preferences", self.loss, trained, every=every, clipping=Clipping())
        if not self.env_weight:
            agent.main_score = None  # the reward that the agent does without must not choose its best checkpoint
        return self.model

    def score(self, steps: Batch) -> Tensor:
        return self.model(self.newest(steps.observation), steps.action).mean(0)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """The batch's first half has the left segments, and the second the right ones."""
        label = batch.label.chunk(2)[0]
        left, right = self.model.sums(Batch({name: batch[name] for name in batch if name != "label"})).chunk(2, 1)
        decided = (label != 0.5).float()
        accuracy = (((left > right).float() == label).float().mean(0) * decided).sum() / decided.sum().clamp(min=1)
        loss = self.n_members * formulas.preference_loss(left, right, label, self.error_rate)
        return {"loss": loss, "train/preference_accuracy": accuracy}

    # Collecting segments.

    def check_fit(self) -> None:
        self.asking.check(self.agent)

    def start_run(self) -> None:
        self.asking.start(self.agent, self.answers, self.pool)

    def around(
        self, select_action: SelectAction, remember: Remember, collector: Collector, policy: NetworkPolicy
    ) -> tuple[SelectAction, Remember]:
        def keep(step: Batch) -> None:
            if not self.agent.run.ranks.rank:
                seen = Batch(step, observation=self.newest(step.observation), action=policy.actions.to_env(step.action))
                self.pool.add(seen, self.asking.pictures(collector))
            remember(step)

        self.asking.point_camera(collector, self.pool)
        return select_action, keep

    # Asking, and fitting.

    def learn(self) -> None:
        agent = self.agent
        assert self.query_timesteps is not None
        if (number := agent.num_timesteps // self.query_timesteps) != self._round:
            self._round = number
            known = [] if agent.run.ranks.rank else self.asking.ask(agent, number, self.pool, self._most_disputed)
            answers, before = agent.run.ranks.gather(known)[0], self.answers
            self.answers = answers
            if [(each.id, each.answer) for each in answers] != [(each.id, each.answer) for each in before]:
                self._fit([each for each in answers if LABELS[each.answer] is not None])
        agent.record("train/answers", len(self.answers))

    def _padded(self, segments: list[Any]) -> Batch:
        """Segments as arrays [segments, steps, ...], in the library's own form."""
        lengths = np.array([len(each["action"]) for each in segments])
        time = np.arange(max(lengths.max(), self.pool.length))
        rows = Batch.join([Batch(observation=each["observation"], action=each["action"]) for each in segments])
        rows.action = self.agent.policy.actions.from_env(rows.action, "A segment's action")
        index = (lengths.cumsum() - lengths)[:, None] + time % lengths[:, None]
        return Batch(rows.take(index), present=(time < lengths[:, None]).astype(np.float32))

    def _most_disputed(self, segments: list[Batch], n: int) -> list[tuple[int, int]]:
        """Up to `n` different pairs, by their places in the list."""
        agent, count = self.agent, len(segments)
        rng = np.random.default_rng([agent.run.seed, self._round, 2])  # a resumed run may skip this
        first = rng.integers(count, size=n * _CANDIDATES)
        second = (first + rng.integers(1, count, size=len(first))) % count
        pairs = np.array(list({frozenset(pair): pair for pair in zip(first, second, strict=True)}.values()))
        with torch.no_grad(), torch.autocast(agent.device.type, enabled=False):
            pieces = (self._padded(segments[i : i + 32]).to(agent.device) for i in range(0, count, 32))
            sums = torch.cat([self.model.sums(piece) for piece in pieces], 1).cpu()
        spread = formulas.preference(sums[:, pairs[:, 0]], sums[:, pairs[:, 1]]).std(0, correction=0).numpy()
        return [(left, right) for left, right in pairs[np.argsort(-spread, kind="stable")[:n]].tolist()]

    def _fit(self, answers: list[Answer]) -> None:
        if not (n := len(answers)):
            return
        agent, segments = self.agent, self._padded([*(x.left for x in answers), *(x.right for x in answers)])
        seen: Observation = map_leaves(lambda array: array[segments.present > 0], segments.observation)
        self.model.preprocess.update(seen, lambda sums: sums)  # every rank has them all
        segments.label = np.tile(np.array([LABELS[each.answer] for each in answers], np.float32), 2)
        for _ in range(self.n_epochs):
            order = np.resize(agent.rng.permutation(n), (-(-n // self.batch_size), self.batch_size))
            self.update.many(segments.take(np.concatenate([rows, rows + n])).to(agent.device) for rows in order)
        if self.replayed:
            agent.memory.rewrite_rewards(self._present_rewards)

    def _present_rewards(self, rows: Batch) -> np.ndarray:
        return self.env_weight * rows.env_reward + self.weight * self.learned(rows, np.ones(len(rows.reward), bool))

    def state_dict(self) -> State:
        return super().state_dict() | {"pool": self.pool.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.pool.load_state_dict(state["pool"])

    def shared_state(self) -> State:
        schedule = {"round": self._round, "query_timesteps": self.query_timesteps}
        return {"answers": [each._asdict() for each in self.answers], "file": self.asking.address, **schedule}

    def load_shared_state(self, state: State) -> None:
        if state:
            self.answers, self.asking.address = (
                [Answer(**copy.deepcopy(each)) for each in state["answers"]],
                state["file"],
            )
            self.query_timesteps, self._round = (
                self.init_args["query_timesteps"] or state["query_timesteps"],
                state["round"],
            )
