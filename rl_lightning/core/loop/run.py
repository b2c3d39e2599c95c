"""A run: everything about an agent's training that is not a weight, and how it is saved and resumed."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rl_lightning import parts
from rl_lightning.batch import Batch
from rl_lightning.core.collect.collector import Collector
from rl_lightning.core.collect.evaluation import random_state, require_same_spaces, set_random_state
from rl_lightning.core.collect.spaces import describe_space
from rl_lightning.core.loop.statistics import Statistics
from rl_lightning.core.store import checkpoints
from rl_lightning.core.store.loading import require_same_activation, require_same_weights, saved_facts
from rl_lightning.errors import CheckpointError, SettingError, TrainingError, warn
from rl_lightning.memory import Memory
from rl_lightning.ranks import Ranks
from rl_lightning.state import Shared, State

if TYPE_CHECKING:
    from rl_lightning.core.bases.agent import Agent

_COUNTERS = ("seed", "rounds", "epochs", "episodes", "memory_since")


def _other_ranks(saved: int, now: int) -> str:
    what, fate = "the memory, episodes and random streams", "were not restored" if saved > now else "start afresh"
    return f"it had {saved} rank(s) and has {now}, so {what} of {abs(saved - now)} {fate}"


class Run:
    """Opens and closes the training environments, turns the agent's cycles into a stream, and keeps the state.

    Each attribute of the agent that has `state_dict` and `load_state_dict` and is no module, such as a memory or a
    noise process, is saved for each rank.
    """

    def __init__(self, agent: "Agent") -> None:
        self.agent = agent
        self.seed = int(torch.randint(2**31, ()))
        self.rounds = self.epochs = self.episodes = 0
        self._counted = 0  # of the collector's finished episodes
        self.trusted = False  # whether the checkpoints that its settings name may name code
        self.ranks = Ranks()
        self.statistics = Statistics()
        self.collector: Collector | None = None
        self.config: dict[str, Any] | None = None  # of the command line
        self.memory_since = 0  # the timestep from which the memories have been filling
        self._saved: dict[str, Any] | None = None  # what the next `open` goes on from
        self._opened: ExitStack | None = None
        self._in_round = False

    def __getstate__(self) -> State:
        return vars(self) | {"collector": None, "_opened": None}  # a copy of the agent gets no live environments

    def stateful(self) -> dict[str, Any]:
        """The agent's parts that have a state of their own on each rank."""
        return {
            name: part
            for name, part in vars(self.agent).items()
            if hasattr(part, "load_state_dict") and not isinstance(part, torch.nn.Module | type | Shared)
        }

    @property
    def saved_shared_state(self) -> dict[str, Any]:
        """The `shared_state` that the next `open` goes on from, if any."""
        return self._saved or {}

    @property
    def masked(self) -> bool:
        """Whether the training environment gave action masks."""
        if self.collector is not None:
            return self.collector.action_mask is not None
        return self._saved is not None and self._saved["ranks"][0]["collector"]["action_mask"] is not None

    def memories(self) -> list[Memory]:
        """The agent's memories."""
        return [part for part in self.stateful().values() if isinstance(part, Memory)]

    def cycles(self, until: int) -> Iterator[Batch]:
        """The batches of whole cycles, until the agent has taken `until` environment steps."""
        self.open()
        self._in_round = True
        agent, limit = self.agent, self.agent.max_episodes
        while agent.num_timesteps < until and (limit is None or self.episodes < limit):
            yield from agent.experience()
            agent.end_cycle()
            if limit is not None:
                self.count_episodes()
        self._in_round = False

    def count_episodes(self) -> int:
        """The training episodes that have ended on all ranks. Every rank must call it."""
        if self.collector is not None:
            new, self._counted = len(self.collector.finished) - self._counted, len(self.collector.finished)
            self.episodes += int(self.ranks.total(np.array([new]))[0])
        return self.episodes

    def flush_statistics(self) -> dict[str, float]:
        """The scalars since the last call, if there were steps. Every rank must call it."""
        if self.collector is None or self.agent.num_timesteps <= self.statistics.flushed_at:
            return {}
        self.count_episodes()
        self._counted = 0
        return self.statistics.flush(self.agent.num_timesteps, self.collector.finished)

    def open(self) -> Collector:
        """Make the environments, and start the run or go on with it. Does nothing if they are open."""
        if self.collector is not None:
            return self.collector
        agent, saved, self._opened = self.agent, self._saved, ExitStack()
        self.seed = self.ranks.gather(self.seed)[0]
        env = agent.source.make_vector(agent.n_envs, record=True)
        if not agent.source.ready:
            self._opened.enter_context(closing(env))
        self._opened.enter_context(agent.policy.acting())
        self.collector = Collector(env, agent.policy)
        agent.rng = np.random.default_rng([self.seed, self.ranks.rank, agent.num_timesteps])
        env_seed, global_seed = agent.rng.integers(2**30, size=2).tolist()
        states = saved["ranks"] if saved else []
        if self.ranks.rank < len(states):
            notes, refill = self._resume(self.collector, states[self.ranks.rank], env_seed)
        else:
            notes, refill = [], agent.num_timesteps > 0
            if self.ranks.rank:  # seed_everything gives every rank the same streams
                torch.manual_seed(global_seed)
                np.random.seed(global_seed)
                random.seed(global_seed)
            self.collector.reset(env_seed)
        if saved:
            agent.load_shared_state(saved)
            if len(states) != self.ranks.size:
                notes.append(_other_ranks(len(states), self.ranks.size))
            if saved["in_round"]:
                notes.append("it was saved in the middle of a round")
        if self.ranks.any(refill):
            self.memory_since = agent.num_timesteps
        notes = list(dict.fromkeys(note for some in self.ranks.gather(notes) for note in some))
        if notes and self.ranks.rank == 0:
            warn(f"The run goes on, but not exactly as an unbroken one would: {'; '.join(notes)}.")
        self._saved, self._counted = None, 0
        agent.start_run(self.collector, self._opened)
        self.statistics.start(agent.num_timesteps, agent.device, distributed=self.ranks.size > 1)
        return self.collector

    def _resume(self, collector: Collector, state: State, env_seed: int) -> tuple[list[str], bool]:
        notes, refill = [], False
        for name, part in self.stateful().items():
            if name in state["parts"]:
                part.load_state_dict(state["parts"][name])
            elif isinstance(part, Memory) and self.agent.memory_lasts and not part.count:
                notes.append("the checkpoint holds no memory, so it is filled again")
                refill = True
        resumed = collector.resume(state["collector"], env_seed, self.agent.source.recorded)
        if not resumed.all():
            notes.append(f"{(~resumed).sum()} environment(s) could not be restored, and start a new episode")
            for memory in self.memories():
                memory.cut(~resumed)
        self.agent.rng.bit_generator.state = state["rng"]
        set_random_state(state["random"], self.agent.device)
        return notes, refill

    def close(self, keep: bool) -> None:
        """Close the environments. With `keep`, a later `open` goes on from here."""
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
        return {
            "parts": {name: part.state_dict() for name, part in kept.items()},
            "collector": collector.state_dict(self.agent.source.recorded),
            "rng": self.agent.rng.bit_generator.state,
            "random": random_state(self.agent.device),
        }

    def _shared_state(self) -> State:
        return {**self.agent.shared_state(), "in_round": self._in_round}

    def save(self, checkpoint: State) -> None:
        """Add the run to a checkpoint. Every rank must call it."""
        agent = self.agent
        for name, weight in agent.named_parameters():
            if not weight.isfinite().all():
                raise TrainingError(f"The weight {name} is not finite at step {agent.num_timesteps}; nothing is saved.")
        training = None
        self.count_episodes()
        if "optimizer_states" in checkpoint:  # Lightning leaves them out when asked for weights only
            checkpoint["optimizer_states"] = checkpoints.encode(checkpoint["optimizer_states"])  # a rate may be NumPy's
            training = self._training_state(agent.save_memory and agent.memory_lasts)
        try:
            class_path = parts.path_of(type(agent))
        except parts.NotStorable:
            class_path = None
        record = {
            "format_version": checkpoints.FORMAT_VERSION,
            "algorithm": type(agent).__name__,
            "class_path": class_path,
            "settings": dict(agent.hparams)
            | {
                name: agent.total_timesteps
                for name in agent.hparams
                if name == "total_timesteps" and agent.hparams[name]
            },
            "policy_settings": agent.policy_settings(),
            "config": self.config,
            "observation_space": describe_space(agent.observation_space),
            "action_space": describe_space(agent.action_space),
            "time_limit": agent.facts.time_limit,
            "frame_stack": agent.facts.frame_stack,
            "layout": agent.facts.layout,
            "structure": agent.structure(),
            **{name: getattr(self, name) for name in _COUNTERS},
            "num_timesteps": agent.num_timesteps,
            "training": training,
        }
        checkpoint[checkpoints.KEY] = checkpoints.encode(record)
        checkpoint[agent.CHECKPOINT_HYPER_PARAMS_KEY] = checkpoint[checkpoints.KEY]["settings"]

    def _training_state(self, memory: bool) -> dict[str, Any] | None:
        if self.collector is not None:
            state, shared = self._rank_state(self.collector, memory), self._shared_state()
        elif self._saved is not None and self.ranks.rank < len(self._saved["ranks"]):
            state, shared = self._saved["ranks"][self.ranks.rank], self._saved
            held = {name: part for name, part in self.stateful().items() if isinstance(part, Memory) and part.count}
            if memory:
                state = {**state, "parts": state["parts"] | {name: part.state_dict() for name, part in held.items()}}
        else:
            return self._saved
        return {**shared, "ranks": self.ranks.gather(state, everywhere=False)}

    def adopt(self, checkpoint: State) -> None:
        """Check that a checkpoint fits the agent, and make it the point from which the next `open` goes on."""
        agent, record = self.agent, checkpoints.record_of(checkpoint)
        if record["algorithm"] not in [base.__name__ for base in type(agent).__mro__]:
            raise CheckpointError(
                f"The checkpoint holds a {record['algorithm']}, not a {type(agent).__name__}. "
                "To start another algorithm from its weights, use init_from."
            )
        try:
            require_same_spaces(agent.policy, saved_facts(record), "the checkpoint")
        except SettingError as error:
            raise CheckpointError(str(error)) from None
        require_same_weights(agent.state_dict(), checkpoint["state_dict"], "the checkpoint")
        require_same_activation(agent.policy_settings(), record["policy_settings"], "the checkpoint")
        self.close(keep=False)
        for memory in self.memories():
            memory.clear()
        for name in _COUNTERS:
            setattr(self, name, record[name])
        self.config = self.config or record["config"]
        agent.num_timesteps, self._saved = record["num_timesteps"], record["training"]

    def require_resumable(self) -> None:
        """Refuse to go on from a checkpoint that has only weights, or whose memory does not fit."""
        if self._saved is None and self.collector is None and self.agent.num_timesteps:
            raise CheckpointError(
                f"The agent has the weights of step {self.agent.num_timesteps} without the rest of that run, as after "
                "a weights-only checkpoint, a failed fit or spawned processes. "
                "Resume from a full checkpoint, or start a new run from these weights with init_from."
            )
        for name, part in self.stateful().items():
            if isinstance(part, Memory) and self._saved and name in self._saved["ranks"][0]["parts"]:
                part.require_same_layout(self._saved["ranks"][0]["parts"][name])
