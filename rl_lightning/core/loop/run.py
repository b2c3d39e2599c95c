"""A run: everything about an agent's training that is not a weight, and how it is saved and resumed."""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import ClassVar, Protocol

import numpy as np
import torch

from rl_lightning import trust
from rl_lightning.batch import Batch
from rl_lightning.core.collect import Collector, EnvSource
from rl_lightning.core.collect.device_vector import DeviceVectorEnv
from rl_lightning.core.collect.idle import IdleCollector
from rl_lightning.core.collect.streams import random_state, set_random_state
from rl_lightning.core.collect.tensor_collector import TensorCollector
from rl_lightning.core.loop.curriculum import Curriculum
from rl_lightning.core.loop.signals import StopRequests
from rl_lightning.core.loop.statistics import Statistics, episode_sums
from rl_lightning.devices import CPU, Reader, read_together
from rl_lightning.errors import CheckpointError, TrainingError, warn
from rl_lightning.memory import Memory
from rl_lightning.networks import Policy
from rl_lightning.ranks import Ranks
from rl_lightning.settings import Settings
from rl_lightning.state import Shared, State, Stateful

_COUNTERS = ("seed", "rounds", "epochs", "episodes", "memory_since", "num_timesteps", "best_was_wrapped")


class Learner(Protocol):
    """What the loop needs of an agent. `Agent` describes each member."""

    memory_lasts: ClassVar[bool]
    env_edits: ClassVar[tuple[str, ...]]
    source: EnvSource
    n_envs: int
    policy: Policy
    total_timesteps: int
    max_episodes: int | None

    @property
    def device(self) -> torch.device: ...
    @property
    def finished(self) -> bool: ...
    def start_run(self, collector: Collector, opened: ExitStack) -> None: ...
    def experience(self) -> Iterator[Batch]: ...
    def end_cycle(self) -> None: ...
    def device_readers(self) -> Sequence[Reader]: ...
    def check_eval_copies(self) -> None: ...
    def write_statistics(self) -> None: ...
    def shared_state(self) -> State: ...
    def load_shared_state(self, state: State) -> None: ...


def _other_ranks(saved: int, now: int) -> str:
    what, fate = "the memory, episodes and random streams", "were not restored" if saved > now else "start afresh"
    return f"it had {saved} rank(s) and has {now}, so {what} of {abs(saved - now)} {fate}"


class Run:
    """Opens and closes the training environments, turns the agent's cycles into a stream, and keeps the state.

    Each `Stateful` attribute of the agent, such as a memory or a noise process, is saved for each rank.
    """

    def __init__(self, agent: Learner) -> None:
        self.agent = agent
        self.seed = int(torch.randint(2**31, ()))
        self.rng = np.random.default_rng(self.seed)
        self.num_timesteps = self.rounds = self.epochs = self.episodes = 0
        self._counted = 0  # of the collector's finished episodes
        self._conferred_at = -1
        self.requests = StopRequests()
        self.signals: list[int] = []  # what each rank had received when they last conferred, or 0
        self.device = CPU  # that it trains on. Lightning has moved the agent away by the time that the run is closed.
        self.trusted = False  # whether the checkpoints that its settings name may name code
        self.ranks = Ranks()
        self.statistics = Statistics()
        self.collector: Collector | None = None
        self.curriculum = Curriculum()
        self.best_was_wrapped = False  # whether callbacks may hold a best score that counts wrapped rewards
        self.config: Settings | None = None  # of the command line
        self.folder: str | None = None  # its own, where the command line has given it one
        self.memory_since = 0  # the timestep from which the memories have been filling
        self._saved: State | None = None  # what the next `open` resumes from
        self._opened: ExitStack | None = None
        self._in_round = False

    def __getstate__(self) -> State:
        # A copy of the agent gets no live environments, and hears no signals.
        return vars(self) | {"collector": None, "_opened": None, "requests": StopRequests()}

    def stateful(self) -> dict[str, Stateful]:
        """The agent's parts that have a state of their own on each rank."""
        found = {name: part for name, part in vars(self.agent).items() if isinstance(part, Stateful)}
        return {name: part for name, part in found.items() if not isinstance(part, torch.nn.Module | type | Shared)}

    @property
    def saved_shared_state(self) -> State:
        """The `shared_state` that the next `open` resumes from, if any."""
        return self._saved or {}

    @property
    def masked(self) -> bool:
        if self.collector is not None:
            return self.collector.action_mask is not None
        return self._saved is not None and self._saved["ranks"][0]["collector"]["action_mask"] is not None

    def memories(self) -> list[Memory]:
        return [part for part in self.stateful().values() if isinstance(part, Memory)]

    def cycles(self, until: int) -> Iterator[Batch]:
        """The batches of whole cycles, until the agent has taken `until` environment steps."""
        self.open()
        self._in_round = True
        agent, limit = self.agent, self.agent.max_episodes
        with self.statistics.timing("rounds"):
            while self.num_timesteps < until and (limit is None or self.episodes < limit):
                yield from agent.experience()
                agent.end_cycle()
                if limit is not None:
                    self.count_episodes()
            self.settle(*agent.device_readers())
        self._in_round = False

    def settle(self, *others: Reader) -> None:
        """Catch up with steps that were collected on the device. The `others` are read along with them."""
        if self.collector is not None:
            read_together(self, *others)

    def unread(self) -> list[torch.Tensor]:
        return [] if self.collector is None else self.collector.unread()

    def take_in(self, arrived: list[torch.Tensor]) -> None:
        try:
            self.open().take_in(arrived)
        except TrainingError as error:
            raise TrainingError(f"By step {self.num_timesteps}: {error}") from None

    def confer(self) -> None:
        """Tell the other ranks, in one message, of the episodes that have ended here and of any signal."""
        if self.collector is None:
            return
        self.settle()
        ranks, finished = self.ranks, self.collector.finished
        sums, self._counted = episode_sums(finished[self._counted :]), len(finished)
        own = [self.requests.received * (rank == ranks.rank) for rank in range(ranks.size)]
        message = ranks.total(np.array(own + sums, np.float64))
        self.signals, self._conferred_at = message[: ranks.size].astype(int).tolist(), self.num_timesteps
        self.statistics.episode_sums += message[ranks.size :]
        self.episodes += int(message[ranks.size])

    def count_episodes(self) -> int:
        """The training episodes that have ended on all ranks. Every rank must call it."""
        if self._conferred_at != self.num_timesteps:
            self.confer()
        return self.episodes

    def flush_statistics(self) -> dict[str, float]:
        """The scalars since the last call, if there were steps. Every rank must call it."""
        if self.collector is None or self.num_timesteps <= self.statistics.flushed_at:
            return {}
        self.count_episodes()
        self._counted = 0
        return self.statistics.flush(self.num_timesteps, self.collector.finished)

    def open(self) -> Collector:
        """Make the environments, and start or resume the run. Does nothing if they are open."""
        if self.collector is not None:
            return self.collector
        agent, saved, self._opened, self.device = self.agent, self._saved, ExitStack(), self.agent.device
        seeds, steps = zip(*self.ranks.gather((self.seed, self.num_timesteps)), strict=True)
        if len(set(steps)) > 1:
            raise CheckpointError(f"The ranks would start from the steps {steps}. All must read the same checkpoint.")
        self.seed = seeds[0]
        self.collector = self._open_collector(self._opened)
        for memory in self.memories():
            memory.move_to(self.device if memory.on_device else None)
            if self.device != CPU:
                self._opened.callback(memory.move_to, None)
        self.rng = np.random.default_rng([self.seed, self.ranks.rank, self.num_timesteps])
        env_seed, global_seed = self.rng.integers(2**30, size=2).tolist()
        states = saved["ranks"] if saved else []
        self._opened.callback(self.curriculum.close)
        if self.ranks.rank < len(states):
            notes, refill = self._resume(self.collector, states[self.ranks.rank], env_seed)
        else:
            notes, refill = [], self.num_timesteps > 0
            if self.ranks.rank:  # seed_everything gives every rank the same streams
                torch.manual_seed(global_seed)
                np.random.seed(global_seed)
                random.seed(global_seed)
            self.curriculum.take_waiting()
            self.collector.begin(env_seed, self.curriculum.missed(self.curriculum.done, agent.source))
        if saved:
            agent.load_shared_state(saved)
            if len(states) != self.ranks.size:
                notes.append(_other_ranks(len(states), self.ranks.size))
            if saved.get("averaged"):
                notes.append("it has the averaged weights, unless it is given ckpt_path and the averaging callback")
            if saved["in_round"]:
                notes.append("it was saved in the middle of a round")
        if self.ranks.any(refill):
            self.memory_since = self.num_timesteps
        notes = list(dict.fromkeys(note for some in self.ranks.gather(notes) for note in some))
        if notes and self.ranks.rank == 0:
            warn(f"The run resumes, but not exactly as an unbroken one would: {'; '.join(notes)}.")
        self._saved, self._counted, self._conferred_at = None, 0, -1
        agent.start_run(self.collector, self._opened)
        self.statistics.start(self.num_timesteps)
        return self.collector

    def _open_collector(self, opened: ExitStack) -> Collector:
        agent = self.agent
        if agent.source.env is None:
            return IdleCollector()
        env = agent.source.make_vector(agent.n_envs, True, agent.env_edits, [self.seed, self.ranks.rank])
        opened.enter_context(agent.source.owning(env))
        opened.enter_context(agent.policy.acting())
        if isinstance(env, DeviceVectorEnv):
            return TensorCollector(env, agent.policy, agent.device)
        return Collector(env, agent.policy)

    def _resume(self, collector: Collector, state: State, env_seed: int) -> tuple[list[str], bool]:
        notes, refill = [], False
        # A memory copies what it is given. Any other part might keep it, and with it the file's mapping.
        saved, state = state["parts"], copy.deepcopy({**state, "parts": None})
        for name, part in self.stateful().items():
            if name in saved:
                part.load_state_dict(saved[name] if isinstance(part, Memory) else copy.deepcopy(saved[name]))
            elif isinstance(part, Memory) and self.agent.memory_lasts and not part.count:
                notes.append("the checkpoint holds no memory, so it is filled again")
                refill = True
        curriculum, source = self.curriculum, self.agent.source
        self._load_curriculum(state, keep_waiting=True)
        if lacking := sorted(
            name for name in {each.name for each in curriculum.done} if not collector.copies.has(name)
        ):
            notes.append(f"the environment has no {' or '.join(lacking)}, which the run had changed")
            curriculum.done = [each for each in curriculum.done if each.name not in lacking]
        resumed = collector.resume(
            state["collector"], env_seed, source.recorded, curriculum.missed(curriculum.done, source)
        )
        for command in curriculum.missed(curriculum.take_waiting(), source):
            collector.carry_out(command)
        if not resumed.all():
            notes.append(f"{(~resumed).sum()} environment(s) could not be restored, and start a new episode")
            for memory in self.memories():
                memory.cut(~resumed)
        if isinstance(collector, TensorCollector) and (unrestored := collector.env.unrestored):
            notes.append(f"the environment's attribute {unrestored[0]} is not as it was (its state_dict could keep it)")
        self.rng.bit_generator.state = state["rng"]
        set_random_state(state["random"], self.device)
        return notes, refill

    def _load_curriculum(self, state: State, keep_waiting: bool) -> None:
        saved = copy.deepcopy(state.get("commands", []))
        self.curriculum.load(saved if self.trusted else trust.mark(saved, "The checkpoint"), keep_waiting)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Call a function once, when the open run is closed."""
        assert self._opened is not None
        self._opened.callback(callback)

    def close(self, keep: bool) -> None:
        """Close the environments. With `keep`, a later `open` resumes from here."""
        try:
            if keep and self.collector is not None:
                state = self._rank_state(self.collector, memory=False)
                self._saved = {**self._shared_state(), "ranks": [state] * self.ranks.size}
        finally:
            if self._opened is not None:
                self._opened.close()
            self.collector = self._opened = None

    def _rank_state(self, collector: Collector, memory: bool) -> State:
        kept = {name: part for name, part in self.stateful().items() if memory or not isinstance(part, Memory)}
        streams = {"rng": self.rng.bit_generator.state, "random": random_state(self.device)}
        parts = {name: part.state_dict() for name, part in kept.items()}
        envs = collector.state_dict(self.agent.source.recorded)
        running = {number for episode in envs["episodes"] or () for number in episode["commands"]}
        return {"parts": parts, "collector": envs, "commands": self.curriculum.save(running), **streams}

    def _shared_state(self) -> State:
        return {**self.agent.shared_state(), "in_round": self._in_round}

    def record(self, resumable: bool, memory: bool) -> State:
        """The run's part of a checkpoint, with or without the memories. Every rank must call it."""
        self.count_episodes()
        training = self._training_state(memory and self.agent.memory_lasts) if resumable else None
        return {name: getattr(self, name) for name in _COUNTERS} | {"config": self.config, "training": training}

    def _training_state(self, memory: bool) -> State | None:
        """With this rank's state alone. The others' join it while the file is written."""
        if self.collector is not None:
            return {**self._shared_state(), "ranks": [self._rank_state(self.collector, memory)]}
        if self._saved is None:
            return None
        states = self._saved["ranks"][self.ranks.rank :][:1]  # none, if the saved run had fewer ranks
        held = {name: part for name, part in self.stateful().items() if isinstance(part, Memory) and part.count}
        parts = {name: part.state_dict() for name, part in held.items() if memory}
        return {**self._saved, "ranks": [{**state, "parts": state["parts"] | parts} for state in states]}

    def adopt(self, record: State) -> None:
        """Make a `record` the point from which the next `open` resumes."""
        self.close(keep=False)
        for memory in self.memories():
            memory.clear()
        for name in _COUNTERS:
            setattr(self, name, record[name])
        self.config, self._saved = self.config or record["config"], record["training"]
        self._load_curriculum(self._saved["ranks"][0] if self._saved else {}, keep_waiting=False)

    def drop_saved(self) -> None:
        """Let go of a checkpoint that the Trainer is about to load again."""
        self._saved = None

    def require_resumable(self) -> None:
        """Refuse to resume from a checkpoint that has only weights, or whose memory does not fit."""
        if self._saved is None and self.collector is None and self.num_timesteps:
            raise CheckpointError(
                f"The agent has the weights of step {self.num_timesteps} without the rest of that run, as after "
                "a weights-only checkpoint, a failed fit or spawned processes. "
                "Resume from a full checkpoint, or start a new run from these weights with init_from."
            )
        for name, part in self.stateful().items():
            if isinstance(part, Memory) and self._saved and name in self._saved["ranks"][0]["parts"]:
                part.require_same_layout(self._saved["ranks"][0]["parts"][name])


def run_of(module: torch.nn.Module) -> Run:
    """The run of the module that Lightning hands to a callback."""
    run = vars(module)["run"]
    assert isinstance(run, Run)
    return run
