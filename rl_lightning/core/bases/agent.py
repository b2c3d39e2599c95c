"""The base of every algorithm."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, ClassVar, Literal, NoReturn, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rl_lightning import checks, settings
from rl_lightning.batch import Batch
from rl_lightning.core.bases.trainer_hooks import TrainerHooks
from rl_lightning.core.collect import evaluation
from rl_lightning.core.collect.collector import Collector, Episode
from rl_lightning.core.collect.environments import EnvFacts, EnvSource
from rl_lightning.core.loop.run import Run
from rl_lightning.core.store import loading
from rl_lightning.errors import SettingError, TrainingError, warn
from rl_lightning.functional import Schedule, scheduled
from rl_lightning.networks.observations import Observations
from rl_lightning.networks.policy import Policy
from rl_lightning.state import State

EnvChoice = str | Callable[[], gym.Env] | gym.vector.VectorEnv

# Small cycles share a round, up to these sizes, but only while the run keeps this many rounds.
_MOST_UPDATES_PER_ROUND = 64
_MOST_STEPS_PER_ROUND = 256
_FEWEST_ROUNDS = 250


def _then_build(init: Callable[..., None]) -> Callable[..., None]:
    """Make a constructor check its settings. The outermost one also records them, and then builds the networks."""

    @functools.wraps(init)
    def construct(self: "Agent", *args: Any, **kwargs: Any) -> None:
        classes = type(self).__mro__
        own = next(i for i, cls in enumerate(classes) if vars(cls).get("__init__") is construct)
        given = settings.check(classes[own:], args, kwargs, type(self).__name__)
        if "_set_by_subclass" in vars(self):
            # What a subclass passes on without declaring it, that subclass will pass again when it is loaded.
            vars(self)["_set_by_subclass"] |= given.keys() - settings.parameters(classes[:own]).keys()
            init(self, **given)
            return
        vars(self)["_set_by_subclass"] = set()
        if given.get("init_from") is not None and "_saved_facts" not in vars(self):
            given |= loading.inherited_settings(given, settings.parameters(classes))
        init(self, **given)
        self.save_hyperparameters(settings.plain(classes, given, vars(self).pop("_set_by_subclass")))
        self._finish_construction()

    return construct


class Agent(TrainerHooks):
    """An algorithm that alternates collecting and learning, in cycles.

    A subclass writes `build`, `experience` and `learn_from`. Most start from `OnPolicyAgent` or `OffPolicyAgent`, which
    supply `experience`.
    """

    action_spaces: ClassVar[tuple[type, ...]] = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box)
    memory_lasts: ClassVar[bool] = True  # whether the memories matter beyond one cycle, and so belong in checkpoints

    policy: Policy
    facts: EnvFacts
    cycle_steps = 1  # steps of the vector environment in one cycle
    cycle_updates = 1
    saved_structure: dict[str, Any] | None = None  # while it is built from a checkpoint: what `structure` gave

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _then_build(cls.__init__)  # type: ignore[method-assign]

    @_then_build
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: list[Callable[[gym.Env], gym.Env]] | None = None,
        n_envs: int | None = None,
        vectorization_mode: Literal["sync", "async", "vector_entry_point"] = "sync",
        total_timesteps: int = 100_000,
        max_episodes: int | None = None,
        epoch_timesteps: int | None = None,
        round_timesteps: int | None = None,
        eval_episodes: int = 10,
        eval_env: EnvChoice | None = None,
        eval_env_kwargs: dict[str, Any] | None = None,
        eval_max_steps: int | None = None,
        eval_deterministic: bool = True,
        eval_video_interval: int = 0,
        init_from: str | None = None,
        save_memory: bool = True,
        compile: bool | Literal["auto"] = "auto",
    ) -> None:
        """
        Args:
            env: A Gymnasium id ("module:Id" too), a class or function that makes an Env, or a ready VectorEnv.
            env_kwargs: Arguments for making the environment.
            wrappers: Applied to each environment, innermost first.
            n_envs: Environments on each rank. Default: 1, or those of a ready VectorEnv.
            vectorization_mode: In this process, in worker processes, or the environment's own vector version.
            total_timesteps: The budget, in environment steps over all environments and ranks.
            max_episodes: Also stop once so many training episodes have ended.
            epoch_timesteps: Environment steps between evaluations and checkpoints. Default: a hundredth of the
                budget, and at least 10,000.
            round_timesteps: Environment steps in one batch of the Trainer; changes speed, never the result.
            eval_episodes: Episodes in each evaluation; 0 turns evaluation off.
            eval_env: Evaluate on this instead of env. The wrappers apply to it too.
            eval_env_kwargs: Arguments for eval_env; without eval_env, they are laid over env_kwargs.
            eval_max_steps: Cuts evaluation episodes. Default: the environment's time limit, or else 10,000.
            eval_deterministic: Evaluations during training take the best action; false samples.
            eval_video_interval: Film an episode for TensorBoard at one evaluation in so many, and at the last; 0 never.
            init_from: A checkpoint whose weights, and network settings, this new run starts from.
            save_memory: Keep the replay memory in checkpoints, as exact resume needs.
            compile: Compile the update; "auto" does so where the planned number of updates repays it.
        """
        super().__init__()
        self.automatic_optimization = False
        self.source = EnvSource(env, env_kwargs or {}, wrappers or (), vectorization_mode)
        self.n_envs: int = getattr(env, "num_envs", n_envs or 1) if self.source.ready else n_envs or 1
        if n_envs not in (None, self.n_envs):
            raise SettingError(f"n_envs is {n_envs}, but the ready VectorEnv has {self.n_envs}. Leave n_envs out.")
        self.total_timesteps, self.max_episodes = total_timesteps, max_episodes
        self.epoch_timesteps = epoch_timesteps or max(total_timesteps // 100, 10_000)
        self.round_timesteps = round_timesteps
        self.eval_episodes, self.eval_max_steps = eval_episodes, eval_max_steps
        self.eval_deterministic, self.eval_video_interval = eval_deterministic, eval_video_interval
        self.eval_source = functools.partial(self.source.for_evaluation, eval_env, eval_env_kwargs)
        self.init_from, self.save_memory, self.compile_mode = init_from, save_memory, compile
        self.num_timesteps = 0
        self.run = Run(self)
        self.rng = np.random.default_rng(self.run.seed)  # this rank's own stream, for exploring and sampling

    def _finish_construction(self) -> None:
        restored = vars(self).pop("_saved_facts", None)
        self.facts = restored or self.source.inspect()
        self.observation_space, self.action_space = self.facts.observation_space, self.facts.action_space
        name = type(self).__name__
        if not isinstance(self.action_space, self.action_spaces):
            supported = ", ".join(kind.__name__ for kind in self.action_spaces)
            raise SettingError(f"{name} cannot take actions in {self.action_space}. It supports: {supported}.")
        try:
            Observations(self.observation_space)
        except SettingError as error:
            raise SettingError(f"{name}: {error}") from None
        self.build()
        vars(self)["policy"] = self.policy  # nn.Module finds a child ten times slower than a plain attribute
        self.policy.layout = self.facts.layout
        self.after_build()
        if not any(parameter.requires_grad for parameter in self.parameters()):
            self.placeholder = torch.nn.Parameter(torch.zeros(()))  # DDP refuses a module that has none
        if self.init_from is not None and restored is None:
            self.start_from(self.init_from)

    # What an algorithm writes.

    def build(self) -> None:
        """Create `self.policy` and the other networks. The settings and both spaces are known by now."""
        raise NotImplementedError

    def experience(self) -> Iterator[Batch]:
        """One cycle: call `collect`, then yield the batches to learn from, equally many on every rank."""
        raise NotImplementedError

    def learn_from(self, batch: Batch) -> Any:
        """Learn from one batch."""
        raise NotImplementedError

    def explore(self, observation: Any, action_mask: np.ndarray | None) -> np.ndarray:
        """The actions to take during training. By default, samples of the policy."""
        return self.policy.choose(observation, action_mask, self.rng)

    def remember(self, step: Batch) -> None:
        """Store one step of the vector environment. An override may add fields, or change rewards."""
        raise NotImplementedError

    # What an algorithm uses.

    def collect(self, steps: int) -> None:
        """Step the vector environment with `explore`, and pass each step to `remember`."""
        collector, stride = self.run.open(), self.n_envs * self.run.ranks.size
        behave, remember, counters = self.behave, self.remember, vars(self)
        try:
            for _ in range(steps):
                remember(collector.step(behave(collector.observation, collector.action_mask)))
                counters["num_timesteps"] += stride  # nn.Module's setattr would cost a tenth of a step
        except TrainingError as error:
            raise TrainingError(f"At step {self.num_timesteps}: {error}") from None

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        return min(self.num_timesteps / self.total_timesteps, 1.0)

    @property
    def finished(self) -> bool:
        """Whether the budget is spent."""
        return self.num_timesteps >= self.total_timesteps or self.run.episodes >= (self.max_episodes or math.inf)

    @property
    def budget_setting(self) -> str:
        """What to raise in order to train on."""
        return "total_timesteps" if self.num_timesteps >= self.total_timesteps else "max_episodes"

    def scheduled(self, setting: Schedule) -> float:
        """The current value of a number, or of `[start, end]` over the budget."""
        return scheduled(setting, self.progress)

    def record(self, name: str, value: float, count: int = 1) -> None:
        """Log a number, or the sum of `count` of them, as the mean since the last time that logs were written."""
        self.run.statistics.record(name, value, count)

    # What users call.

    def act(
        self, observation: Any, *, action_mask: Any = None, episode_start: Any = False, deterministic: bool = True
    ) -> Any:
        """The action for a raw observation, or the actions for a batch of them. See `Policy.act`."""
        return self.policy.act(
            observation, action_mask=action_mask, episode_start=episode_start, deterministic=deterministic
        )

    def evaluate(
        self, episodes: int = 10, seed: int = 0, deterministic: bool = True, trace: bool = False
    ) -> dict[str, Any]:
        """Means of "return", "length" and "success" (if reported), and each episode's return in "returns".

        Episode i starts from `reset(seed=seed + i)`. Nothing is stored or learned. With `trace`, "actions" has
        each episode's actions.
        """
        episodes, seed = checks.count("episodes", episodes), checks.whole(0)("seed", seed)
        played: Any = self.play(episodes, seed, deterministic, trace)
        actions = {"actions": [self.policy.actions.to_env(each.steps.action) for each in played]} if trace else {}
        return evaluation.summarize(played) | actions

    def learn(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Stable-Baselines3's way to train, answered with this library's."""
        raise SettingError("Give total_timesteps to the agent, and train it with lightning.Trainer().fit(agent).")

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: Any = "cpu",
        *,
        trust: bool = False,
        **overrides: Any,
    ) -> Self:
        """`rl_lightning.load`, as this class."""
        return loading.load_as(cls, checkpoint_path, map_location, trust, overrides)  # type: ignore[return-value]

    # What the core's own subclasses extend.

    def play(
        self, episodes: int, seed: int, deterministic: bool, keep_steps: bool = False, source: EnvSource | None = None
    ) -> list[Episode]:
        with evaluation.isolated_randomness(self.device):
            source, limit = source or self.eval_source(), self.eval_max_steps
            return evaluation.play(self.policy, source, episodes, seed, deterministic, limit, keep_steps, self.n_envs)

    @property
    def timesteps_per_cycle(self) -> int:
        return self.cycle_steps * self.n_envs * self.run.ranks.size

    @property
    def timesteps_per_round(self) -> int:
        cycle = self.timesteps_per_cycle
        if self.round_timesteps is not None:
            return -(-self.round_timesteps // cycle) * cycle
        most = min(_MOST_UPDATES_PER_ROUND // max(self.cycle_updates, 1), _MOST_STEPS_PER_ROUND // self.cycle_steps)
        return cycle * max(min(most, self.total_timesteps // cycle // _FEWEST_ROUNDS), 1)

    def behave(self, observation: Any, action_mask: np.ndarray | None) -> np.ndarray:
        """The actions that are taken: those of `explore`, unless a warm-up replaces them."""
        return self.explore(observation, action_mask)

    def after_build(self) -> None:
        """Set up what depends on the policy."""

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        """Called once the environments are open and any saved state is restored. `opened` closes with them."""

    def policy_settings(self) -> dict[str, Any]:
        """The settings that give the policy's weights their meaning, which a run that starts from them takes over."""
        return {}

    def structure(self) -> State:
        """What `build` learned from a file or the environment, so that loading needs neither."""
        return {}

    def start_from(self, path: str) -> None:
        networks = {name for name, child in self.named_children() if any(p.requires_grad for p in child.parameters())}
        if fresh := [name for name in loading.start_from(self, path) if name in networks]:
            warn(f"{path} has no weights that fit {', '.join(fresh)}, which start afresh.")

    def train_on(self, batch: Batch) -> None:
        self.learn_from(batch)

    def end_cycle(self) -> None:
        """Called after each cycle's last batch."""

    def end_round(self) -> None:
        """Called after each round, before anything is evaluated or saved."""

    def shared_state(self) -> State:
        """What a resume needs that is equal on all ranks and not in `state_dict`."""
        return {}

    def load_shared_state(self, state: State) -> None:
        """Restore `shared_state`."""

    def configure_optimizers(self) -> Any:
        return None

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.num_timesteps)  # so that it returns from spawned processes with the weights

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.num_timesteps = int(state)
