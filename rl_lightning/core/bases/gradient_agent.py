"""The base of agents that train networks: their settings, and the helpers that build networks and updaters."""

import copy
import functools
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Annotated, Any, ClassVar, TypeVar, cast

import torch
from gymnasium import spaces
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning import checks, parts, settings
from rl_lightning.batch import Batch, Tree
from rl_lightning.core.bases import rollouts
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.bases.bonus import Bonus
from rl_lightning.core.bases.extensions import Extension, Remember, SelectAction
from rl_lightning.core.bases.learned_reward import LearnedReward
from rl_lightning.core.bases.normalization import ObservationTracker, RewardScaler
from rl_lightning.core.bases.stepping import CarriedStates, HeldNoise
from rl_lightning.core.collect import Collector
from rl_lightning.core.collect.tensor_collector import TensorCollector
from rl_lightning.core.diagnostics import ValueUnits
from rl_lightning.core.update.objective import Clipping, CompilePlan, Loss, Target, UpdateContext
from rl_lightning.core.update.optimizers import Optimization, OptimizerFactory, ParameterGroup, SchedulerFactory
from rl_lightning.core.update.updater import Updater
from rl_lightning.devices import Reader
from rl_lightning.errors import SettingError
from rl_lightning.memory import Memory
from rl_lightning.memory.replay import SPANNED
from rl_lightning.networks import Head, NetworkPolicy, SDEHead, StateDependentGaussianHead
from rl_lightning.networks.actions import Actions, actions_of
from rl_lightning.networks.designs import Design
from rl_lightning.networks.encoders import Activation, EncoderFactory
from rl_lightning.networks.layers import LayerStyle
from rl_lightning.networks.models import Features, Network, QCritics
from rl_lightning.networks.observations import Observations
from rl_lightning.networks.preprocessing import Preprocessor
from rl_lightning.settings import EnvChoice, Fraction, NonNegative, Positive, Rate, Settings, Widths
from rl_lightning.state import State

Trained = nn.Module | Iterable[nn.Parameter]
ModuleT = TypeVar("ModuleT", bound=nn.Module)


class GradientAgent(Agent):
    """An agent whose policy is a network, and which keeps its steps in `self.memory`."""

    default_net_arch: ClassVar[list[int]] = [64, 64]
    default_activation: ClassVar[Activation] = "relu"
    default_optimizer: ClassVar[OptimizerFactory] = torch.optim.Adam
    learns_from_rewards: ClassVar[bool] = True

    policy: NetworkPolicy
    memory: Memory
    carried_states: CarriedStates | None = None  # if a network carries a state
    held_noise: HeldNoise | None = None  # with use_sde
    _curiosity: Bonus | None = None  # private, since a subclass may have a `curiosity` of its own
    _added_extensions: tuple[str, ...] = ()
    _rolls_out = False  # whether it collects tensors

    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        learning_rate: Rate = 3e-4,
        gamma: Fraction = 0.99,
        max_grad_norm: Positive | None = None,
        clip_each_tensor: bool = False,
        network: EncoderFactory | None = None,
        net_arch: Widths | None = None,
        activation: Activation | None = None,
        layer_norm: bool = False,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
        normalize_observations: bool = False,
        clip_obs: Positive = 10.0,
        min_obs_std: NonNegative = 0.0,
        normalize_rewards: bool = False,
        reward: LearnedReward | None = None,
        curiosity: Bonus | None = None,
        cuda_graphs: bool = False,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            learning_rate: A number, or [start, end] over the budget.
            gamma: The discount of one step.
            max_grad_norm: Clips the norm of each update's gradient.
            clip_each_tensor: Apply max_grad_norm to each weight tensor by itself.
            network: The encoder, built as network(observation_space). Default: chosen from the space.
            net_arch: Widths of the hidden layers that follow the encoder. Default: the algorithm's own.
            activation: Follows each hidden layer. Default: the algorithm's own.
            layer_norm: Put a layer norm before each activation of the hidden layers, and of a default encoder.
            optimizer: Built as optimizer(parameters); its rate is learning_rate. Default: the algorithm's own.
            lr_scheduler: Built as lr_scheduler(optimizer), and stepped after every update.
            normalize_observations: Standardise Box observations by running statistics.
            clip_obs: The limit of standardised observations.
            min_obs_std: The least deviation that they are divided by.
            normalize_rewards: Scale rewards by the running deviation of the return. Logs stay raw.
            reward: A learned reward, such as GAIL, Preferences or FrozenReward. Default: the environment's alone.
            curiosity: A bonus for novelty that only training sees: RND or EpisodicCounts.
            cuda_graphs: Replay the compiled update as a CUDA graph.
        """
        super().__init__(env, **kwargs)
        self.gamma, self.max_grad_norm, self.cuda_graphs = gamma, max_grad_norm, cuda_graphs
        self.net_arch = self.default_net_arch if net_arch is None else net_arch
        self.activation = activation or self.default_activation
        self.layer_style = LayerStyle(layer_norm)
        self.optimization = Optimization(optimizer or type(self).default_optimizer, learning_rate, lr_scheduler)
        self.clip_each_tensor = clip_each_tensor
        self.normalize_observations, self.clip_obs, self.min_obs_std = normalize_observations, clip_obs, min_obs_std
        self.reward_scaler = RewardScaler(gamma, self.run.ranks) if normalize_rewards else None
        self.return_tracker = None if self.reward_scaler is None else self.reward_scaler.tracker
        self.observation_tracker: ObservationTracker | None = None
        self.updaters: list[Updater] = []
        self.targets: list[Target] = []
        timesteps, progress = (functools.partial(getattr, self, name) for name in ("num_timesteps", "progress"))
        self._update_context = UpdateContext(
            self, self.run.ranks, self.record, timesteps, progress, self._clipping, self._compile_plan
        )
        self.encoder_choices = {"network": network}  # in a dictionary, so that a ready module is no child
        if cuda_graphs and self.compile_mode is False:
            raise SettingError("cuda_graphs replays the compiled update, so compile cannot be False.")
        if reward is not None and not self.learns_from_rewards:
            raise SettingError(f"{type(self).__name__} learns from demonstrated actions, so a reward has no effect.")
        if isinstance(reward, str | os.PathLike) and str(reward).endswith(".ckpt"):
            raise SettingError(f"Give a reward model as reward=rl_lightning.FrozenReward({str(reward)!r}).")
        self.reward = None if reward is None else parts.instance("reward", reward, LearnedReward)
        if curiosity is not None:
            if not (self.learns_from_rewards and self.steps_environments):
                raise SettingError(f"{type(self).__name__} does not explore, so a bonus has no effect.", "curiosity")
            self.curiosity = self._curiosity = parts.instance("curiosity", curiosity, Bonus)
        self._unscored: list[Batch] = []

    def configure_critic(
        self,
        *,
        share_features_extractor: bool = False,
        critic_network: EncoderFactory | None = None,
        critic_net_arch: Widths | None = None,
        critic_activation: Activation | None = None,
        critic_learning_rate: Rate | None = None,
        critic_optimizer: OptimizerFactory | None = None,
        critic_lr_scheduler: SchedulerFactory | None = None,
    ) -> None:
        """The settings of a critic, each of which follows the actor's unless it is given.

        Args:
            share_features_extractor: Actor and critic use one encoder.
            critic_network: The critic's encoder. Default: one like the actor's.
            critic_net_arch: The critic's hidden layers. Default: net_arch.
            critic_activation: Default: activation.
            critic_learning_rate: Default: learning_rate.
            critic_optimizer: Default: optimizer.
            critic_lr_scheduler: Default: lr_scheduler.
        """
        if share_features_extractor and critic_network is not None:
            raise SettingError("With share_features_extractor, the critic uses network. Leave critic_network out.")
        self.share_features_extractor = share_features_extractor
        encoders = self.encoder_choices
        encoders["critic_network"] = encoders["network"] if critic_network is None else critic_network
        self.critic_net_arch = self.net_arch if critic_net_arch is None else critic_net_arch
        self.critic_activation = critic_activation or self.activation
        actor = self.optimization
        rate = actor.learning_rate if critic_learning_rate is None else critic_learning_rate
        optimizer, scheduler = critic_optimizer or actor.optimizer, critic_lr_scheduler or actor.lr_scheduler
        apart = critic_optimizer or critic_lr_scheduler or critic_learning_rate is not None
        self.critic_optimization = Optimization(optimizer, rate, scheduler, "critic_") if apart else actor

    def configure_sde(self, *, use_sde: bool = False, sde_sample_freq: Annotated[int, checks.whole(-1)] = -1) -> None:
        """The settings of generalised state-dependent exploration.

        Args:
            use_sde: Explore smoothly, with noise that is a function of the state and changes only now and then (gSDE).
            sde_sample_freq: Steps between those changes; -1 for once in each cycle of collecting and learning.
        """
        if sde_sample_freq == 0 or (sde_sample_freq != -1 and not use_sde):
            raise checks.refuse("sde_sample_freq", sde_sample_freq, "-1, or with use_sde a number of steps")
        self.held_noise = HeldNoise(sde_sample_freq) if use_sde else None

    def _clipping(self) -> Clipping:
        return Clipping(self.max_grad_norm, self.clip_each_tensor)

    def _compile_plan(self) -> CompilePlan:
        cycles = (self.total_timesteps - self.num_timesteps) / self.timesteps_per_cycle
        return CompilePlan(self.compile_mode, self.cuda_graphs, cycles * self.cycle_updates)

    @property
    def actions(self) -> Actions:
        """The action space in the library's own form, from which heads are built."""
        return actions_of(self.action_space)

    def require_bounded_actions(self) -> None:
        """Refuse a Box with an infinite bound, which a squashed policy cannot span."""
        if isinstance(self.action_space, spaces.Box) and not self.actions.continuous.bounded:
            raise SettingError(f"{type(self).__name__} needs finite action bounds, not {self.action_space}.")

    def make_policy(self, head: Head, dueling: bool = False) -> NetworkPolicy:
        """A policy that follows the settings `network`, `net_arch`, `activation` and `normalize_observations`."""
        design = Design(self.encoder_choices["network"], self.net_arch, self.activation, self.layer_style)
        preprocess = self._make_preprocessor(Observations(self.observation_space))
        policy = design.policy(self.observation_space, self.action_space, preprocess, head, dueling)
        self._register_carried(policy.network.features)
        return policy

    def _make_preprocessor(self, observations: Observations) -> Preprocessor:
        return Preprocessor(observations, self.normalize_observations, self.clip_obs, self.min_obs_std)

    def _register_carried(self, features: Features) -> None:
        if features.state_size:
            self.carried_states = self.carried_states or CarriedStates()
            self.carried_states.join(features)

    def _require_carried_state(self, **given: int | None) -> None:
        for name, value in given.items():
            if value is not None and self.carried_states is None:
                raise SettingError(
                    f"{name} needs a network that carries a state, such as rl_lightning.networks.GRU.", name
                )

    def _critic_design(self) -> Design:
        chosen = self.encoder_choices["critic_network"], self.critic_net_arch, self.critic_activation
        return Design(*chosen, self.layer_style, self.share_features_extractor)

    def make_value_critic(self) -> Network:
        """V(s), as [batch, 1]."""
        critic = self._critic_design().value_critic(self.policy)
        self._register_carried(critic.features)
        return critic

    def make_q_critics(self, n: int, outputs: int | None = None) -> QCritics:
        """`n` estimates of Q(s, a). Each gives that many `outputs`, or for Discrete actions one value for each."""
        critics = self._critic_design().q_critics(self.policy, n, outputs)
        self._register_carried(critics.features)
        return critics

    def actor_parameters(self) -> list[nn.Parameter]:
        """The policy's parameters, less a shared encoder: only the Q-critic trains that (Yarats et al., 2021)."""
        shared = set(map(id, self.policy.network.features.parameters())) if self.share_features_extractor else set()
        return [parameter for parameter in self.policy.parameters() if id(parameter) not in shared]

    def make_target(self, source: ModuleT, tau: float = 1.0) -> ModuleT:
        """A frozen copy of a network, which `update_target` or an updater moves `tau` of the way towards it."""
        self.targets.append(Target(source, frozen := copy.deepcopy(source).requires_grad_(False).eval(), tau))
        return frozen

    def update_target(self, target: nn.Module, times: int = 1) -> None:
        found = self._target(target)
        found.update(1 - (1 - found.tau) ** times)

    def _target(self, module: nn.Module) -> Target:
        return next(target for target in self.targets if target.copy is module)

    def make_updater(
        self,
        name: str,
        loss: Loss,
        *trained: Trained | tuple[Trained, Optimization],
        targets: Iterable[nn.Module] = (),
        every: float = 1,
        clipping: Clipping | None = None,
    ) -> Updater:
        """What takes a gradient step on `loss` when called with a batch.

        Args:
            name: The loss is logged as `loss/NAME`.
            loss: A function of the batch without side effects. It returns a scalar, or a dictionary with one
                under "loss" beside other outputs.
            *trained: Modules or parameters, each with optimiser settings of its own if given as a pair.
            targets: Target networks that move after each step.
            every: It is called once in this many of the cycle's updates, which `compile="auto"` takes into account.
            clipping: Of its gradients. Default: by the agent's `max_grad_norm`.
        """
        if any(updater.name == name for updater in self.updaters):
            raise SettingError(f"There is already an updater named {name!r}, and a checkpoint holds one of each name.")
        groups: dict[int, ParameterGroup] = {}
        seen: set[int] = set()
        for entry in trained:
            part, chosen = entry if isinstance(entry, tuple) else (entry, self.optimization)
            for parameter in part.parameters() if isinstance(part, nn.Module) else part:
                if parameter.requires_grad and id(parameter) not in seen:
                    seen.add(id(parameter))
                    groups.setdefault(id(chosen), ParameterGroup([], chosen)).parameters.append(parameter)
        updater = Updater(name, loss, list(groups.values()), list(map(self._target, targets)), self._update_context)
        updater.every, updater.own_clipping = every, clipping
        self.updaters.append(updater)
        return updater

    def _build_again(self) -> None:
        self.updaters, self.targets, self.carried_states = [], [], None
        vars(self).pop("_extensions", None)
        super()._build_again()

    def after_build(self) -> None:
        if self.carried_states is not None:
            self._numbers_in_a_step = Agent._numbers_in_a_step + self.carried_states.size + 2  # and the step's number
        if self.normalize_observations:
            self.observation_tracker = ObservationTracker(self.policy, self.run.ranks)
        if self.reward is not None:
            self.reward_model = self.reward.attach(self)
        if self._curiosity is not None:
            self.curiosity_model = self._curiosity.attach(self)

    def add_extension(self, name: str, extension: Extension) -> None:
        """From a constructor: make it the attribute `name`, and call its hooks before those of the core's own."""
        setattr(self, name, extension)
        self._added_extensions = (*self._added_extensions, name)

    @functools.cached_property
    def _extensions(self) -> dict[str, Extension]:
        """By the names under which their shared state is saved. The first is the innermost `around` the policy."""
        own = "held_noise", "carried_states", "reward", "observation_tracker", "reward_scaler", "_curiosity"
        return {name: each for name in (*self._added_extensions, *own) if (each := getattr(self, name)) is not None}

    def structure(self) -> State:
        return {key: value for each in self._extensions.values() for key, value in each.structure().items()}

    def reserve_memory(self, capacity: int) -> None:
        self.memory.reserve(capacity, self.n_envs, self.policy.history or self.facts.frame_stack)

    def policy_settings(self) -> Settings:
        names = ("net_arch", "activation", "normalize_observations", "clip_obs", "min_obs_std")
        stated = {name: self.hparams[name] for name in ("network", "dueling") if name in self.hparams}
        head = getattr(self.policy, "head", None)
        options = {"layer_norm": self.layer_style.layer_norm, "noisy": self.layer_style.noisy}
        options["use_sde"] = isinstance(head, SDEHead)
        options["state_dependent_std"] = any(
            isinstance(each, StateDependentGaussianHead) for each in self.policy.modules()
        )
        stated |= {name: True for name in options if options[name]}
        for extension in self._extensions.values():
            stated |= extension.policy_settings()
        return (
            {name: getattr(self, name) for name in names} | stated | {"squash_output": getattr(head, "squash", False)}
        )

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        for extension in self._extensions.values():
            extension.start_run()
        self._rolls_out = isinstance(collector, TensorCollector) and self.can_act_in_torch()
        if self._rolls_out:
            self.memory.expect_tensors(self.device)

    def start_from(self, path: str) -> None:
        super().start_from(path)
        for target in self.targets:
            target.update(1.0)

    def remember(self, step: Batch) -> None:
        for extension in self._extensions.values():
            step = extension.on_step(step)
        if self._extensions and any(each.rewrites_steps for each in self._extensions.values()):
            self._unscored.append(step)
        else:
            self._keep(step)

    def store_scored_steps(self) -> None:
        """Store the steps that wait for a learned reward. Scoring them together costs little more than one does."""
        if steps := self._unscored:
            self._unscored = []
            for extension in self._extensions.values():
                steps = extension.on_steps(steps)
            for step in steps:
                self._keep(step)

    def _keep(self, step: Batch) -> None:
        self.memory.add(step)
        self._report_stored(step)

    def _report_stored(self, step: Batch) -> None:
        for extension in self._extensions.values():
            extension.on_stored(step)

    def explore_tensors(self, observation: Tree[Tensor], action_mask: Tensor | None, **scheduled: Tensor) -> Tensor:
        """`explore` in torch, for tensor environments. It has no side effects, and gets `exploration_schedule`."""
        return self.policy.head.sample(self.policy.outputs(observation), action_mask)

    def exploration_schedule(self) -> dict[str, float]:
        """The numbers for `explore_tensors` that change during a run, as they are now."""
        return {}

    def remember_tensors(self, steps: Batch) -> None:
        """`remember` for consecutive steps of a tensor environment, [steps × n_envs, ...]."""
        self.memory.extend(steps)
        if self._extensions:
            for step in rollouts.each_step(steps, self.n_envs):
                self._report_stored(step)

    def can_act_in_torch(self) -> bool:
        policy, stands_for = self.policy, rollouts.stands_for
        plain = type(policy) is NetworkPolicy and policy.history is None
        plain = plain and all(each.follows_tensors for each in self._extensions.values())
        heads = [head for head in policy.modules() if isinstance(head, Head)]
        return (
            plain
            and hasattr(self, "memory")  # which an agent on fixed data lacks
            and all(stands_for(head, "sample", "choose") for head in heads)
            and stands_for(self, "explore_tensors", "explore")
            and stands_for(self, "warming_up", "select_action", "behave")
            and stands_for(self, "remember_tensors", "remember")
            and stands_for(self.memory, "extend", "add")
        )

    def _step_functions(self, collector: Collector) -> tuple[SelectAction, Remember]:
        functions: tuple[SelectAction, Remember] = (self.behave, self.remember)
        for extension in self._extensions.values():
            functions = extension.around(*functions, collector, self.policy)
        return functions

    def warming_up(self) -> bool:
        """Whether `select_action` differs from `explore` at present."""
        return False

    def _roll_out(self, collector: TensorCollector, steps: int) -> None:
        run, stride, schedule = self.run, self.n_envs * self.run.ranks.size, []
        for _ in range(steps):
            schedule.append(self.exploration_schedule())
            run.num_timesteps += stride
        planned = self.total_timesteps / stride
        self.remember_tensors(rollouts.roll_out(collector, self.explore_tensors, schedule, self.updaters[0], planned))

    def collect(self, steps: int) -> None:
        collector = self.run.open()
        if self._rolls_out and steps and not collector.reads_info and not self.warming_up():
            with self.run.statistics.timing("collecting"):
                self._roll_out(cast(TensorCollector, collector), steps)
        else:
            super().collect(steps)
        if self._extensions:  # most agents skip this, at every step
            self.store_scored_steps()
            for extension in self._extensions.values():
                extension.end_collect()

    def for_learning(self, batch: Batch) -> Batch:
        """Stored transitions as tensors on the device, with their rewards scaled."""
        batch = batch.to(self.device)
        for extension in self._extensions.values():
            batch = extension.on_batch(batch)
        batch.pop(SPANNED, None)
        return batch

    @property
    def _value_units(self) -> ValueUnits | None:
        if self.reward is not None or not self.learns_from_rewards:
            return None
        return ValueUnits(self.gamma, 1.0 if self.reward_scaler is None else self.reward_scaler.returns.scale)

    def device_readers(self) -> Sequence[Reader]:
        return self.updaters

    def end_cycle(self) -> None:
        for extension in self._extensions.values():
            extension.end_cycle()

    def end_round(self) -> None:
        for updater in self.updaters:
            updater.end_round()
        self.record("train/learning_rate", self.updaters[0].groups[0].optimizer.param_groups[0]["lr"])
        if self.run.ranks.size > 1:
            for module in self.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):  # each rank saw other batches
                    for buffer in module.buffers():
                        self.run.ranks.share_(buffer)

    def check_fit(self, trainer: Trainer) -> None:
        super().check_fit(trainer)
        for extension in self._extensions.values():
            extension.check_fit()
        if self.cuda_graphs and trainer.strategy.root_device.type != "cuda":
            raise SettingError(f"cuda_graphs needs a CUDA device, not {trainer.strategy.root_device}.")
        for updater in self.updaters:
            for group in updater.groups:
                ParameterGroup([nn.Parameter(torch.zeros_like(p)) for p in group.parameters], group.settings).start()

    def configure_optimizers(self) -> list[Optimizer]:
        trainer, hook = self.trainer, "on_before_optimizer_step"
        callbacks = [c for c in trainer.callbacks if is_overridden(hook, c, Callback)]

        def before_step(optimizer: Optimizer) -> None:
            for callback in callbacks:
                callback.on_before_optimizer_step(trainer, self, optimizer)
            self.on_before_optimizer_step(optimizer)

        hooked = callbacks or is_overridden(hook, self, LightningModule)
        for updater in self.updaters:
            updater.start(getattr(trainer.precision_plugin, "scaler", None), before_step if hooked else None)
        return [group.optimizer for updater in self.updaters for group in updater.groups]

    def shared_state(self) -> State:
        updaters = {updater.name: updater.state_dict() for updater in self.updaters if updater.started}
        shared = {name: state for name, each in self._extensions.items() if (state := each.shared_state())}
        return {"updaters": updaters, "plan": [self.compile_mode, self.total_timesteps], **shared}

    def load_shared_state(self, state: State) -> None:
        for name, extension in self._extensions.items():
            extension.load_shared_state(state.get(name, {}))
        # Whether to compile is decided anew if the budget or `compile` has changed.
        anew = {} if state["plan"] == [self.compile_mode, self.total_timesteps] else {"compiled": None}
        for updater in self.updaters:
            if updater.started and updater.name in state["updaters"]:
                updater.load_state_dict(state["updaters"][updater.name] | anew)


class ActorCritic(GradientAgent):
    """Gives the critic's settings to an algorithm of one's own, as in `class Mine(ActorCritic, OffPolicyAgent)`."""

    @settings.including(GradientAgent.configure_critic)
    def __init__(self, env: EnvChoice | None = None, **kwargs: Any) -> None:
        super().__init__(env, **kwargs)
