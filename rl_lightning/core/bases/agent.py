"""The base of every algorithm."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar, Literal, NoReturn, Self

import lightning.pytorch as pl
import numpy as np
import torch
from gymnasium import spaces
from lightning.pytorch.loggers import TensorBoardLogger
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader

from rl_lightning import checks, parts, settings, trust
from rl_lightning.batch import Batch, Mask, Observation
from rl_lightning.core.bases.construction import AgentMeta
from rl_lightning.core.bases.extensions import Remember, SelectAction
from rl_lightning.core.collect import Collector, EnvFacts, Episode, evaluation, simulators
from rl_lightning.core.collect.commands import Command
from rl_lightning.core.collect.environments import EnvSource, Wrapper
from rl_lightning.core.collect.streams import isolated_randomness
from rl_lightning.core.data.sources import DataContext
from rl_lightning.core.diagnostics import Diagnostics, ValueUnits
from rl_lightning.core.loop import best_scores, lifecycle, lightning_internals, statistics, trainer_checks
from rl_lightning.core.loop.dataset import ExperienceDataset, Round
from rl_lightning.core.loop.run import Run
from rl_lightning.core.output import video
from rl_lightning.core.store import checkpoints, loading, records
from rl_lightning.devices import Reader
from rl_lightning.errors import SettingError, TrainingError, warn
from rl_lightning.files import FilePath
from rl_lightning.functional import Schedule, scheduled
from rl_lightning.networks import Policy
from rl_lightning.networks.layouts import Layout, finding_channels
from rl_lightning.networks.observations import Observations
from rl_lightning.settings import Count, EnvChoice, Keywords, Settings, Whole
from rl_lightning.state import State

# Small cycles share a round, up to these sizes, but only while the run keeps this many rounds.
_MOST_UPDATES_PER_ROUND = 64
_MOST_STEPS_PER_ROUND = 256
_TENSOR_ROUND_SCALE = 8  # times those, since a tensor environment's steps cost less and each round waits for the device
_FEWEST_ROUNDS = 250
_LOGS_PER_EPOCH = 10
# Training's own evaluations take seeds from here up, so that the small seeds users pick give fresh episodes.
_FIRST_VALIDATION_SEED = 2**30


class Agent(pl.LightningModule, metaclass=AgentMeta):
    """An algorithm that alternates collecting and learning, in cycles.

    A subclass writes `build`, `experience` and `learn_from`. Most start from `OnPolicyAgent` or `OffPolicyAgent`, which
    supply `experience`.
    """

    action_spaces: ClassVar[tuple[type, ...]] = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box)
    memory_lasts: ClassVar[bool] = True  # whether the memories matter beyond one cycle, and so belong in checkpoints
    env_edits: ClassVar[tuple[str, ...]] = ()  # methods of the environment that it calls through `Collector.edit`
    steps_environments: ClassVar[bool] = True  # or else it learns from fixed data, or from a simulation of its own
    needs_env: ClassVar[bool] = True  # or else `find_facts` has another way to the spaces

    policy: Policy
    facts: EnvFacts
    cycle_steps = 1  # steps of the vector environment in one cycle
    cycle_updates = 1
    epsilon: Schedule  # of an agent that calls `current_epsilon`
    exploration_fraction: float = 1.0
    behave: Callable[[Observation, Mask], np.ndarray]
    saved_structure: State | None = None  # while it is built from a checkpoint: what `structure` gave
    test_options: Settings = {}
    main_score: str | None = "eval/return"  # what the command line's best checkpoint is highest in, by default
    draws_in_test = False  # whether `test` has figures for TensorBoard
    finds_channels = True  # false where the weights come from a checkpoint of format 1
    _round_scale = 1
    _numbers_in_a_step = 2  # besides observations and action: its reward and flags
    _device_bytes = 0  # of its memories, once full
    _prepared = False  # for the coming `fit`

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        env_kwargs: Keywords | None = None,
        wrappers: list[Wrapper] | None = None,
        n_envs: Count | None = None,
        vectorization_mode: Literal["sync", "async", "vector_entry_point"] = "sync",
        total_timesteps: Count = 100_000,
        max_episodes: Count | None = None,
        epoch_timesteps: Count | None = None,
        round_timesteps: Count | None = None,
        eval_episodes: Whole = 10,
        eval_env: EnvChoice | None = None,
        eval_env_kwargs: Keywords | None = None,
        eval_wrappers: list[Wrapper] | None = None,
        eval_n_envs: Count | None = None,
        eval_max_steps: Count | None = None,
        eval_deterministic: bool = True,
        eval_video_interval: Whole = 0,
        init_from: str | None = None,
        save_memory: bool = True,
        compile: bool | Literal["auto"] = "auto",
    ) -> None:
        """
        Args:
            env: A Gymnasium id ("module:Id" too), a class or function that makes an Env, the import path of one of
                those or of a PettingZoo module, or a ready VectorEnv.
            env_kwargs: Arguments for making the environment.
            wrappers: Applied to each environment, innermost first.
            n_envs: Environments on each rank. Default: 1, or those of a ready VectorEnv.
            vectorization_mode: In this process, in worker processes, or the environment's own vector version.
            total_timesteps: The budget, in environment steps over all environments and ranks.
            max_episodes: Also stop once this many training episodes have ended.
            epoch_timesteps: Environment steps between evaluations and checkpoints. Default: a hundredth of the
                budget, and at least 10,000.
            round_timesteps: Environment steps in one batch of the Trainer; changes speed, never the result.
            eval_episodes: Episodes in each evaluation; 0 turns evaluation off.
            eval_env: Evaluate on this instead of env.
            eval_env_kwargs: Arguments for eval_env; without eval_env, they are laid over env_kwargs.
            eval_wrappers: Applied to evaluation environments in place of wrappers; [] for none.
            eval_n_envs: Environments that an evaluation has open at once. Default: 10, or n_envs if that is more.
            eval_max_steps: Cuts evaluation episodes. Default: the environment's time limit, or else 10,000.
            eval_deterministic: Evaluations during training take the best action; false samples.
            eval_video_interval: Film an episode for TensorBoard at every Nth evaluation, and at the last; 0 never.
            init_from: A checkpoint whose weights, and network settings, this new run starts from.
            save_memory: Keep the replay memory in checkpoints, as exact resume needs.
            compile: Compile the update; "auto" does so where the planned number of updates repays it.
        """
        super().__init__()
        self.automatic_optimization = False
        self.source = EnvSource(
            env,
            env_kwargs or {},
            wrappers or (),
            vectorization_mode,
            eval_n_envs=eval_n_envs,
            optional=not self.needs_env,
        )
        self.n_envs: int = self.source.env.num_envs if self.source.ready else n_envs or 1
        if n_envs not in (None, self.n_envs):
            raise SettingError(f"n_envs is {n_envs}, but the ready VectorEnv has {self.n_envs}. Leave n_envs out.")
        self.total_timesteps, self.max_episodes = total_timesteps, max_episodes
        self.epoch_timesteps = epoch_timesteps or max(total_timesteps // 100, 10_000)
        self.round_timesteps = round_timesteps
        self.eval_episodes, self.eval_max_steps = eval_episodes, eval_max_steps
        self.eval_deterministic, self.eval_video_interval = eval_deterministic, eval_video_interval
        self._eval_choice = simulators.as_vector(eval_env, "evaluation"), eval_env_kwargs, eval_wrappers
        if isinstance(eval_env, str):
            trust.env_id(eval_env)
        trust.require(*eval_wrappers if isinstance(eval_wrappers, list) else ())
        self.init_from, self.save_memory, self.compile_mode = init_from, save_memory, compile
        self.run = Run(self)

    @classmethod
    def _construct(cls, given: Settings, record: State | None = None) -> Self:
        """Run the constructors on checked settings, record those, and build. `record` is that of a checkpoint."""
        if given.get("init_from") is not None and record is None:
            inheritable = settings.parameters(cls.__mro__).keys() - settings.parameters([Agent]).keys()
            given = given | loading.inherited_settings(given, inheritable)
        agent, structure = cls.__new__(cls), record and record.get("structure", {})
        vars(agent).update(_passed_on=set(), saved_structure=structure)
        cls.__init__(agent, **given)
        # Defaults are recorded too, so that a later default changes no old run.
        passed_on = vars(agent).pop("_passed_on")
        defaults = {name: value for name, value in settings.defaults(cls).items() if name not in passed_on}
        agent.save_hyperparameters(parts.describe_all(defaults | given))
        if record is not None:
            agent.finds_channels = record["finds_channels"]
        elif agent.init_from is not None:
            agent.finds_channels = loading.finds_channels(agent.init_from)
        facts = agent.find_facts() if record is None else records.saved_facts(record)
        if agent.init_from is not None and record is None:
            facts = loading.with_logged_actions(facts, agent.init_from)
        agent._build_for(facts)
        if agent.init_from is not None and record is None:
            agent.start_from(agent.init_from)
        return agent

    def _build_for(self, facts: EnvFacts) -> None:
        self.facts = facts
        self.observation_space, self.action_space = self.facts.observation_space, self.facts.action_space
        name = type(self).__name__
        if not isinstance(self.action_space, self.action_spaces):
            supported = ", ".join(kind.__name__ for kind in self.action_spaces)
            raise SettingError(f"{name} cannot take actions in {self.action_space}. It supports: {supported}.")
        try:
            Observations(self.observation_space)
        except SettingError as error:
            raise SettingError(f"{name}: {error}") from None
        with finding_channels(self.finds_channels):
            self.build()
        vars(self)["policy"] = self.policy  # nn.Module finds a child ten times slower than a plain attribute
        self.policy.layout, self.policy.inferred = self.facts.layout, self.facts.inferred
        self.after_build()
        if not any(parameter.requires_grad for parameter in self.parameters()):
            self.placeholder = torch.nn.Parameter(torch.zeros(()))  # DDP refuses a module that has none

    def _lay_out(self, finds_channels: bool) -> None:
        """Build the networks again, if those of a checkpoint read a grid in another way."""
        layouts = (getattr(module, "layout", None) for module in self.modules())
        affected = any(isinstance(each, Layout) and (each.channels_last or finds_channels) for each in layouts)
        changed, self.finds_channels = finds_channels != self.finds_channels, finds_channels
        if changed and affected:
            self._build_again()

    def _build_again(self) -> None:
        """Call `build` again."""
        self._build_for(self.facts)

    # What an algorithm writes.

    def build(self) -> None:
        """Create `self.policy` and the other networks. The settings and both spaces are known by now."""
        raise NotImplementedError

    def experience(self) -> Iterator[Batch]:
        """One cycle: call `collect`, then yield the batches to learn from, equally many on every rank."""
        raise NotImplementedError

    def learn_from(self, batch: Batch) -> torch.Tensor | None:
        """Learn from one batch."""
        raise NotImplementedError

    def explore(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        """The actions to take during training. By default, samples of the policy."""
        return self.policy.choose(observation, action_mask, self.rng)

    def remember(self, step: Batch) -> None:
        """Store one step of the vector environment. An override may add fields, or change rewards."""
        raise NotImplementedError

    # What an algorithm uses.

    def collect(self, steps: int) -> None:
        """Step the vector environment with `explore`, and pass each step to `remember`."""
        run, policy = self.run, self.policy
        collector, stride = run.open(), self.n_envs * run.ranks.size
        run.settle()
        select_action, remember = self._step_functions(collector)
        stateful = type(policy).begin is not Policy.begin
        # Reading the losses first refuses a broken one before its weights act.
        fixed = policy.with_fixed_weights(self.n_envs, *self.device_readers())
        start = time.perf_counter()  # after that wait for the updates. A context manager would slow every step.
        try:
            with fixed, evaluation.Recalling(policy, collector):
                for _ in range(steps):
                    if stateful:
                        policy.begin(collector.lengths == 0)
                    remember(collector.step(select_action(collector.observation, collector.action_mask)))
                    run.num_timesteps += stride
        except TrainingError as error:
            raise TrainingError(f"At step {run.num_timesteps}: {error}") from None
        run.statistics.seconds["collecting"] += time.perf_counter() - start

    def _step_functions(self, collector: Collector) -> tuple[SelectAction, Remember]:
        return self.behave, self.remember  # by its alias, since a subclass may have a helper called select_action

    @property
    def num_timesteps(self) -> int:
        """The environment steps so far, over all environments and ranks."""
        return self.run.num_timesteps

    @num_timesteps.setter
    def num_timesteps(self, steps: int) -> None:
        self.run.num_timesteps = steps

    @property
    def rng(self) -> np.random.Generator:
        """This rank's own stream, for exploring and sampling."""
        return self.run.rng

    @rng.setter
    def rng(self, stream: np.random.Generator) -> None:
        self.run.rng = stream

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        return min(self.run.num_timesteps / self.total_timesteps, 1.0)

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

    def current_epsilon(self) -> float:
        """The current value of the agent's attribute `epsilon`, a number or (start, end). It is logged.

        It moves over the share `exploration_fraction` of the budget if the agent has that attribute, or else over all.
        """
        epsilon = scheduled(self.epsilon, self.progress, self.exploration_fraction)
        self.record("train/epsilon", epsilon)
        return epsilon

    def record(self, name: str, value: float, count: int = 1) -> None:
        """Log a number, or the sum of `count` of them, as the mean since the last time that logs were written."""
        self.run.statistics.record(name, value, count)

    # What users call.

    def act(
        self,
        observation: Any,
        *,
        action_mask: ArrayLike | None = None,
        episode_start: ArrayLike = False,
        deterministic: bool = True,
    ) -> Any:
        """The action for a raw observation, or the actions for a batch of them. See `Policy.act`."""
        act = self.policy.act
        return act(observation, action_mask=action_mask, episode_start=episode_start, deterministic=deterministic)

    def evaluate(self, episodes: int = 10, seed: int = 0, deterministic: bool = True, trace: bool = False) -> State:
        """Means of "return", "length" and "success" (if reported), and each episode's return in "returns".

        Episode i starts from `reset(seed=seed + i)`. Nothing is stored or learned. With `trace`, "actions" has
        each episode's actions.
        """
        episodes, seed = checks.count("episodes", episodes), checks.whole(0)("seed", seed)
        played = self.play(episodes, seed, deterministic, trace)
        actions = [self.policy.actions.to_env(each.steps.action) for each in played if each.steps is not None]
        return evaluation.summarize(played) | ({"actions": actions} if trace else {})

    def env_call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each of this rank's training environments, and return the results.

        A checkpoint keeps the call, and a resume makes it again. Outside `fit` it waits for the environments to open,
        and the result is that of one new environment.
        """
        return self._give_to_envs(Command("call", name, args, kwargs))

    def set_env_attr(self, name: str, value: Any) -> None:
        """Set an attribute that the training environments, or their wrappers, have. It is kept as `env_call` is."""
        self._give_to_envs(Command("set", name, (value,)))

    def get_env_attr(self, name: str) -> list[Any]:
        """An attribute of each of this rank's training environments."""
        return self._give_to_envs(Command("get", name))

    def _give_to_envs(self, command: Command) -> list[Any]:
        if command.kind != "get" and not self.steps_environments:
            raise SettingError(f"{type(self).__name__} steps no training environment, so changing one has no effect.")
        return self.run.curriculum.give(command, self.run.collector, self.source)

    def save(self, path: FilePath) -> None:
        """Write a checkpoint: before, during or after `fit`. With several ranks, every one must call it.

        Args:
            path: A file, or its fsspec URL. `rl_lightning.load` opens it, and a run resumes from it.
        """
        lifecycle.save(self, path)

    def predict(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Stable-Baselines3's way to act, answered with this library's."""
        raise SettingError(
            "Call agent.act(observation). It returns the action alone, and is deterministic unless you pass "
            "deterministic=False. A recurrent policy keeps its own state: pass episode_start=True to clear it."
        )

    def learn(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Stable-Baselines3's way to train, answered with this library's."""
        raise SettingError("Give total_timesteps to the agent, and train it with lightning.Trainer().fit(agent).")

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: FilePath,
        map_location: str | torch.device = "cpu",
        *,
        trust: bool = False,
        **overrides: Any,
    ) -> Self:
        """`rl_lightning.load`, as this class."""
        agent = loading.load(checkpoint_path, map_location, trust, overrides, cls)
        assert isinstance(agent, cls)
        return agent

    @classmethod
    def restore_agent(cls, checkpoint: State, chosen: Settings, trusted: bool = False) -> Self:
        """An agent with these settings and the checkpoint's state. No environment is made, nor `init_from` read."""
        record = checkpoints.record_of(checkpoint)
        given = {name: settings.Unsaved(name) if settings.is_unsaved(each) else each for name, each in chosen.items()}
        if chosen.get("init_from") not in (None, record["settings"].get("init_from")):
            raise SettingError("init_from starts a new run, and a checkpoint resumes its own. Give only one of them.")
        with torch.random.fork_rng(devices=[]):  # loading an agent in the middle of a run must not change that run
            agent = cls._construct(cls.checked_settings((), given), record)
        if agent.has_simulator and record["settings"].get("env") is None:
            loading.note_numbering(agent.facts)
        agent.run.trusted = trusted
        agent.run.adopt(records.adopt(checkpoint, agent))
        agent.load_state_dict(checkpoint["state_dict"])
        return agent

    # What the core's own subclasses extend.

    def find_facts(self) -> EnvFacts:
        """The spaces of a new agent."""
        return self.source.inspect()

    def eval_source(self) -> EnvSource:
        return self.source.for_evaluation(*self._eval_choice)

    @property
    def has_simulator(self) -> bool:
        """Whether evaluation can play episodes."""
        return self.source.env is not None or self._eval_choice[0] is not None

    @property
    def data_context(self) -> DataContext:
        return DataContext(self.source, self.facts, self.run.seed, self.run.trusted)

    @property
    def saw_action_masks(self) -> bool:
        return self.run.masked

    def play(
        self, episodes: int, seed: int, deterministic: bool, keep_steps: bool = False, source: EnvSource | None = None
    ) -> list[Episode]:
        with isolated_randomness(self.device):
            source, limit = source or self.eval_source(), self.eval_max_steps
            how = episodes, seed, deterministic, limit, keep_steps, self.n_envs
            return evaluation.play(self.policy, source, *how, gamma=self._value_units and self._value_units.gamma)

    @property
    def _value_units(self) -> ValueUnits | None:
        """What its critic estimates, if that is a return of the environment's rewards."""
        return None

    @property
    def timesteps_per_cycle(self) -> int:
        return self.cycle_steps * self.n_envs * self.run.ranks.size

    @property
    def timesteps_per_round(self) -> int:
        cycle = self.timesteps_per_cycle
        if self.round_timesteps is not None:
            return -(-self.round_timesteps // cycle) * cycle
        updates, steps = (each * self._round_scale for each in (_MOST_UPDATES_PER_ROUND, _MOST_STEPS_PER_ROUND))
        most = min(updates // max(self.cycle_updates, 1), steps // self.cycle_steps)
        return cycle * max(min(most, self.total_timesteps // cycle // _FEWEST_ROUNDS), 1)

    def select_action(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        """The actions that are taken: those of `explore`, unless a warm-up replaces them."""
        return self.explore(observation, action_mask)

    def after_build(self) -> None:
        """Set up what depends on the policy."""

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        """Called once the environments are open and any saved state is restored. `opened` closes with them."""

    def policy_settings(self) -> Settings:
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

    def device_readers(self) -> Sequence[Reader]:
        """The parts whose results are read before the agent acts in NumPy, and at the end of each round."""
        return ()

    def end_cycle(self) -> None:
        """Called after each cycle's last batch."""

    def end_round(self) -> None:
        """Called after each round, before anything is evaluated or saved."""

    def shared_state(self) -> State:
        """What a resume needs that is equal on all ranks and not in `state_dict`."""
        return {}

    def load_shared_state(self, state: State) -> None:
        """Restore `shared_state`."""

    def check_fit(self, trainer: pl.Trainer) -> None:
        """Refuse what would fail later, before a step is taken or a folder made."""
        trainer_checks.check_trainer(trainer)
        trainer_checks.check_callbacks(trainer, self.hparams)
        facts = self.facts if self.source.env is None else self.source.check()
        evaluation.require_same_spaces(self.policy, facts, "env")
        self._round_scale = _TENSOR_ROUND_SCALE if facts.in_tensors else 1
        if self.eval_episodes and self.has_simulator:
            evaluation.require_same_spaces(self.policy, self.eval_source().check(), "eval_env")
        if self.eval_video_interval:
            if not self.eval_episodes:
                raise SettingError("eval_video_interval films evaluations, so it needs eval_episodes above 0.")
            with isolated_randomness(self.device):
                video.check_camera(self.eval_source())
        in_tensors = facts.in_tensors and self.can_act_in_torch()
        held = self.run.memories(), self.policy, self.n_envs
        self._device_bytes = trainer_checks.check_memories(*held, trainer, in_tensors, self._numbers_in_a_step)
        if not in_tensors:
            size = getattr(self, "batch_size", 0)  # which may be a word, as cloning's "episode" is
            rows = size if isinstance(size, int) and size else self.cycle_steps * self.n_envs
            trainer_checks.advise_on_device(self, rows, trainer)

    def can_act_in_torch(self) -> bool:
        """Whether collecting from a tensor environment can do without NumPy, and leave out nothing by that."""
        return False

    def check_eval_copies(self) -> None:
        """Refuse a simulator that cannot open evaluation's copies. Those of training are open by now."""
        episodes = len(self.run.ranks.share_of(self.eval_episodes))
        if episodes and self.has_simulator and not (source := self.eval_source()).ready:
            evaluation.require_copies(source, self.policy, evaluation.copies_for(source, episodes, self.n_envs))

    @property
    def boards(self) -> list[TensorBoardLogger]:
        """The loggers that take pictures and text: TensorBoard's, on rank 0."""
        loggers = self.trainer.loggers if self.trainer.is_global_zero else ()
        return [logger for logger in loggers if isinstance(logger, TensorBoardLogger)]

    def write_statistics(self) -> None:
        """Log the means since the last call. Every rank must call it."""
        if scalars := self.run.flush_statistics():
            self._write_scalars(scalars)

    def _write_scalars(self, scalars: dict[str, float]) -> None:
        if self.run.best_was_wrapped and best_scores.differ(scalars):
            self.run.best_was_wrapped = False
            best_scores.forget_wrapped(self.trainer)
        statistics.write(self.trainer, scalars, self.num_timesteps)

    def log_evaluation(self, scores: dict[str, float]) -> None:
        """Log scores as `eval/NAME`, for curves and for monitors. Every rank must call it, with the same ones."""
        scalars = {f"eval/{name}": value for name, value in scores.items()}
        if fitting := self.trainer.state.fn == "fit":
            self._write_scalars(scalars)
        else:  # `test` and `validate` return only what Lightning itself passes to the loggers
            lightning_internals.set_logging_step(self.trainer, self.num_timesteps)
        self.log_dict(scalars, logger=False if fitting else None, batch_size=1, sync_dist=True, reduce_fx="max")

    def test_report(self) -> str:
        """The latest test, in words."""
        return evaluation.report(self.last_evaluation, self.test_options.get("seed", 0), self.num_timesteps)

    # What the Trainer calls, in this order. An algorithm overrides none of it.

    @pl.LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: pl.Trainer | None) -> None:
        # No hook runs as early as this.
        pl.LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            lifecycle.attach(trainer)

    def prepare_fit(self, trainer: pl.Trainer) -> None:
        """Call `check_fit`, once for each `fit`. The command line does so before it writes anything."""
        if not self._prepared:
            self.check_fit(trainer)
        self._prepared = True

    def configure_callbacks(self) -> list[pl.Callback]:
        if self.trainer.state.fn == "fit":
            self.prepare_fit(self.trainer)
            self._prepared = False
        lifecycle.prepare_trainer(self.trainer, evaluates=self.eval_episodes > 0)
        if self.trainer.state.fn == "fit":
            Diagnostics.join(self.trainer)
        return []

    def setup(self, stage: str) -> None:
        self.run.ranks.join(self.trainer.global_rank, self.trainer.world_size, self.trainer.strategy.root_device)
        if stage == "fit":
            self.run.close(keep=True)

    def on_load_checkpoint(self, checkpoint: State) -> None:
        self._lay_out(checkpoints.record_of(checkpoint)["finds_channels"])
        self.run.adopt(records.adopt(checkpoint, self))
        lightning_internals.take_over_restart(checkpoint)

    def configure_optimizers(self) -> list[torch.optim.Optimizer] | None:
        return None

    def on_fit_start(self) -> None:
        self.run.require_resumable()
        trainer_checks.check_device_memory(self._device_bytes, self.run.ranks)
        statistics.name_algorithm(self.trainer, type(self).__name__)
        lightning_internals.set_progress(self.trainer, self.run.rounds, self.run.epochs)
        lightning_internals.plan_logging(self.trainer, self.num_timesteps, due=True)
        if self.finished and self.trainer.is_global_zero:
            warn(f"The budget is spent after {self.num_timesteps:,} steps. Raise {self.budget_setting} to train on.")

    def train_dataloader(self) -> DataLoader[Round]:
        start = self.num_timesteps
        end = min((start // self.epoch_timesteps + 1) * self.epoch_timesteps, self.total_timesteps)
        starts = range(start, start if self.finished else end, self.timesteps_per_round)
        return ExperienceDataset(self.run.cycles, starts, self.at_precision).loader()

    def transfer_batch_to_device(self, batch: Round, device: torch.device, dataloader_idx: int) -> Round:
        return batch  # a round moves each of its batches as it makes it

    @contextmanager
    def at_precision(self) -> Iterator[None]:
        """The Trainer's autocast, without the cache that would keep low-precision copies of weights across updates."""
        kind = self.device.type
        with (
            self.trainer.precision_plugin.forward_context() if self._trainer is not None else nullcontext(),
            torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False),
        ):
            yield

    def training_step(self, batch: Round, batch_idx: int) -> None:
        run, trainer = self.run, self.trainer
        try:
            with self.at_precision():
                for experience in batch:
                    self.train_on(experience)
        except TrainingError:
            run.settle()  # a broken loss may come from a fault of the environment that is still unread
            raise
        self.end_round()
        run.confer()
        lightning_internals.count_round(trainer)
        run.rounds += 1
        run.epochs += trainer.is_last_batch
        if self.finished:
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1
        spacing = max(min(self.epoch_timesteps, self.total_timesteps) // _LOGS_PER_EPOCH, 1)
        due = trainer.is_last_batch or run.num_timesteps // spacing > run.statistics.flushed_at // spacing
        lightning_internals.plan_logging(trainer, run.num_timesteps, due)
        if due:
            self.write_statistics()

    def val_dataloader(self) -> list[int]:
        return [0]

    def validation_step(self, batch: int, batch_idx: int) -> None:
        seed, interval = _FIRST_VALIDATION_SEED + self.run.seed % 2**29, self.eval_video_interval
        self._evaluate_together(None, seed, self.eval_deterministic)
        if interval and self.boards and (self.finished or self.run.epochs % interval == 0):
            film = video.render(self, 1, seed, self.eval_deterministic)
            for board in self.boards:
                film.log(board, "eval/video", self.num_timesteps)

    def _evaluate_together(self, episodes: int | None = None, seed: int = 0, deterministic: bool = True) -> None:
        own = self.run.ranks.share_of(episodes or self.eval_episodes or 10)
        self.run.statistics.evaluated = self.play(len(own), seed + own.start, deterministic)
        played = self.run.ranks.gather([each._replace(start=None) for each in self.run.statistics.evaluated])
        self.last_evaluation = evaluation.summarize([episode for share in played for episode in share])
        self.log_evaluation({name: value for name, value in self.last_evaluation.items() if name != "returns"})

    def on_save_checkpoint(self, checkpoint: State) -> None:
        with self.run.statistics.timing("saving"):
            records.require_finite(self, self.num_timesteps)
            # Lightning leaves the optimisers out when it is asked for weights only.
            run = self.run.record(resumable="optimizer_states" in checkpoint, memory=self.save_memory)
            budget = {"total_timesteps": self.total_timesteps} if self.hparams.get("total_timesteps") else {}
            records.save(checkpoint, self, dict(self.hparams) | budget, run)
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = checkpoint[checkpoints.KEY]["settings"]

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.num_timesteps)  # so that it returns from spawned processes with the weights

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.num_timesteps = int(state)

    def on_train_end(self) -> None:
        self.write_statistics()

    def test_dataloader(self) -> list[int]:
        return [0]

    def test_step(self, batch: int, batch_idx: int) -> None:
        self._evaluate_together(**self.test_options)


def load(path: FilePath, *, device: str | torch.device = "cpu", trust: bool = False, **overrides: Any) -> Agent:
    """The agent in a checkpoint. It acts without an environment, and `Trainer.fit` resumes its run.

    Args:
        path: A checkpoint file, or its fsspec URL.
        device: Where the networks go.
        trust: Allow the file to name code outside this package, torch and Gymnasium, which is imported and run.
        **overrides: Settings that replace saved ones, or that a file cannot hold, such as an `env` function.
    """
    agent = loading.load(path, device, trust, overrides)
    assert isinstance(agent, Agent)
    return agent
