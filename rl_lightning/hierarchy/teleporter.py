"""The teleporter learns where the player should be, and its mover how to walk there. Nothing really teleports."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from torch import nn

from rl_lightning import settings
from rl_lightning.batch import Batch, Mask, Observation, only_leaf
from rl_lightning.core.bases.off_policy import OffPolicyAgent
from rl_lightning.core.collect import Collector
from rl_lightning.errors import SettingError
from rl_lightning.functional import scheduled
from rl_lightning.hierarchy import protocol
from rl_lightning.hierarchy.evidence import MOST_PLANES, Evidence
from rl_lightning.hierarchy.graph import CausalGraph, plane_names
from rl_lightning.hierarchy.policy import HierarchicalPolicy, arrivals, seen_by, values_of, with_target
from rl_lightning.hierarchy.tiers import Decisions, Tier
from rl_lightning.hierarchy.value_map import value_map
from rl_lightning.memory import ReplayMemory
from rl_lightning.networks.encoders import EncoderFactory, build_encoder, is_recurrent
from rl_lightning.networks.grids import CellValues, CenteredView, board_shape
from rl_lightning.networks.models import Features, Network
from rl_lightning.settings import Count, EnvChoice, Fraction, FractionSchedule, Positive, Settings, Widths

_ARRIVED, _NOT_ARRIVED = -0.05, -0.15  # what a decision costs
_DIGEST_TIMESTEPS = 2048


class Teleporter(OffPolicyAgent):
    """A tier that picks a target cell, over a mover that is rewarded only for reaching it. Both learn by Q-learning."""

    action_spaces = (spaces.Discrete,)
    default_net_arch = [96, 64]
    tier_patience: ClassVar[dict[str, int]] = {"teleporter": 1}  # from the top; each divides abandon_probability
    fixed_settings: tuple[str, ...] = (
        "memory",
        "demonstrations",
        "expert",
        "warmup_policy",
        "warmup_episodes",
        "warmup_max_steps",
    )
    fixed_settings += ("demonstration_share", "expert_episodes", "sequence_length", "burn_in")

    policy: HierarchicalPolicy  # type: ignore[assignment]

    @settings.with_defaults(
        OffPolicyAgent, learning_rate=1e-3, buffer_size=50_000, learning_starts=1000, batch_size=128
    )
    def __init__(
        self,
        env: EnvChoice | None = None,
        *,
        gamma: Fraction = 0.9,
        mover_gamma: Fraction = 0.9,
        tier_batch_size: Count = 64,
        tier_delay: Count = 2,
        target_update_interval: Count = 50,
        exploration_fraction: Fraction = 0.15,
        exploration_initial_eps: Fraction = 1.0,
        exploration_final_eps: Fraction = 0.1,
        temperature_fraction: Fraction = 0.4,
        initial_temperature: Positive = 0.2,
        final_temperature: Positive = 0.02,
        abandon_probability: Fraction = 0.05,
        abandon_decay_timesteps: Count | None = None,
        graph_probability: FractionSchedule = 0.0,
        tier_network: EncoderFactory | None = None,
        tier_net_arch: Widths | None = None,
        tier_iterations: Count | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            gamma: The tiers' discount of one decision.
            mover_gamma: The mover's discount of one step.
            tier_batch_size: Decisions in each rank's update of a tier.
            tier_delay: Each tier learns once for this many updates of the mover.
            target_update_interval: A network's own updates between copies to its target network.
            exploration_fraction: The share of the budget over which the mover's epsilon falls.
            exploration_initial_eps: The first probability of a random move.
            exploration_final_eps: The last one.
            temperature_fraction: The share of the budget over which the tiers' temperature falls, geometrically.
            initial_temperature: Targets are drawn from softmax(Q / temperature).
            final_temperature: The last one.
            abandon_probability: Of giving a target up, after each step.
            abandon_decay_timesteps: In training it falls along a line that reaches 0 here, but stops at a quarter.
            graph_probability: That the causal graph chooses a target in training, in place of the top tier. A number,
                or [start, end] over the budget.
            tier_network: The tiers' encoder, as network is the mover's. Default: weights that all cells share.
            tier_net_arch: Widths of the hidden layers that follow tier_network. Default: none.
            tier_iterations: The default tiers also plan ways of up to this many steps, to see which cells are in reach.
        """
        # The fixed settings are spelt out, since the parser reads this call to learn which ones not to offer.
        super().__init__(
            env,
            gamma=gamma,
            memory=None,
            demonstrations=None,
            demonstration_share=0.0,
            expert=None,
            expert_episodes=None,
            sequence_length=None,
            burn_in=None,
            warmup_policy="agent",
            warmup_episodes=None,
            warmup_max_steps=None,
            **kwargs,
        )
        for name in ("normalize_observations", "normalize_rewards", "reward", "curiosity"):
            if kwargs.get(name):
                reason = "its tiers read binary planes, and their costs suit a game whose reward is 1 for a win"
                raise SettingError(f"{type(self).__name__} cannot take {name}: {reason}.")
        if tier_net_arch is not None and tier_network is None:
            raise SettingError("tier_net_arch follows a tier_network, such as rl_lightning.networks.CNN.")
        if tier_iterations is not None and tier_network is not None:
            raise SettingError("tier_iterations is for the default tiers. Leave it or tier_network out.")
        self.tier_iterations = tier_iterations or 0
        self.mover_gamma, self.tier_batch_size, self.tier_delay = mover_gamma, tier_batch_size, tier_delay
        self.target_update_interval = target_update_interval
        self.epsilon, self.exploration_fraction = (exploration_initial_eps, exploration_final_eps), exploration_fraction
        self.log_temperature = (float(np.log(initial_temperature)), float(np.log(final_temperature)))
        self.temperature_fraction, self.graph_probability = temperature_fraction, graph_probability
        self.abandon_probability, self.abandon_decay_timesteps = abandon_probability, abandon_decay_timesteps
        self.encoder_choices["tier_network"], self.tier_net_arch = tier_network, tier_net_arch or []

    def build(self) -> None:
        planes, *sides = shape = board_shape(self.observation_space, type(self).__name__)
        self.evidence = Evidence(shape) if planes <= MOST_PLANES else None
        if self.evidence is None and np.any(self.graph_probability):
            raise SettingError(f"graph_probability needs boards of at most {MOST_PLANES} planes, not {planes}.")
        cells = np.ones(sides, bool) if self.saved_structure is not None else protocol.target_cells(self.source, sides)
        mover = self._network("network", self._inputs(with_plane=True), self.net_arch, self.actions.discrete.width)
        tiers = [self.make_tier_network(with_plane=tier > 0) for tier in range(len(self.tier_patience))]
        abandon = [self.abandon_probability / patience for patience in self.tier_patience.values()]
        self.policy = HierarchicalPolicy(self.observation_space, self.action_space, mover, tiers, cells, abandon)
        self.decisions = Decisions(len(tiers), self.n_envs, self.observation_space)
        self.learners: list[Tier] = []
        self._add_learner(Tier("mover", mover, self.make_target(mover), self.memory, self.mover_gamma, self.batch_size))
        named = zip(self.tier_patience, tiers, strict=True)
        self.tiers = [self.make_tier(name, network, self.tier_delay, among_targets=True) for name, network in named]

    def _inputs(self, with_plane: bool) -> spaces.Box:
        planes, height, width = board_shape(self.observation_space, type(self).__name__)
        return spaces.Box(-np.inf, np.inf, (planes + with_plane, height, width))

    def _network(self, setting: str, space: spaces.Box, net_arch: list[int], outputs: int) -> nn.Module:
        choice = self.encoder_choices[setting]
        encoder = build_encoder(CenteredView if choice is None else choice, space, setting)
        if is_recurrent(encoder):
            raise SettingError(f"{type(self).__name__} decides from one board, so {setting} cannot be recurrent.")
        return Network(Features(encoder, space, None), net_arch, self.activation, outputs, style=self.layer_style)

    def make_tier_network(self, with_plane: bool) -> nn.Module:
        """A network with one value for each cell."""
        space = self._inputs(with_plane)
        if self.encoder_choices["tier_network"] is None:
            return CellValues(space, iterations=self.tier_iterations)
        return self._network("tier_network", space, self.tier_net_arch, space.shape[1] * space.shape[2])

    def make_tier(self, name: str, network: nn.Module, every: int, among_targets: bool) -> Tier:
        memory = ReplayMemory()
        memory.reserve(self.buffer_size)
        setattr(self, f"{name}_memory", memory)
        target, among = self.make_target(network), self.policy if among_targets else None
        return self._add_learner(Tier(name, network, target, memory, self.gamma, self.tier_batch_size, every, among))

    def _add_learner(self, tier: Tier) -> Tier:
        self.add_module(f"{tier.name}_target", tier.target)
        tier.update = self.make_updater(tier.name, tier.loss, tier.network, targets=[tier.target], every=tier.every)
        tier.update.target_interval = self.target_update_interval
        self.learners.append(tier)
        return tier

    def reserve_memory(self, capacity: int) -> None:
        self.memory.reserve(capacity, self.n_envs)  # the mover's boards have one more plane, and are no stacked frames

    @property
    def graph(self) -> CausalGraph | None:
        """The causal graph that this rank's training steps show, unless the boards have too many planes for one."""
        names = plane_names(self.facts.layout, board_shape(self.observation_space, type(self).__name__)[0])
        return CausalGraph(self.evidence, names) if self.evidence else None

    def policy_settings(self) -> Settings:
        own = "tier_network", "tier_net_arch", "tier_iterations"
        return super().policy_settings() | {name: self.hparams.get(name) for name in own}

    def start_run(self, collector: Collector, opened: ExitStack) -> None:
        for learner in self.learners:
            learner.restart()
        self.decisions.cell[:, collector.lengths == 0] = -1  # also where a resume had to start a new game
        if not self.num_timesteps:
            protocol.require_players(only_leaf(collector.observation))

    @property
    def abandon_factor(self) -> float:
        """max(¼, 1 − t / K)."""
        return max(0.25, 1 - self.num_timesteps / (self.abandon_decay_timesteps or np.inf))

    def explore(self, observation: Observation, action_mask: Mask) -> np.ndarray:
        boards, epsilon = only_leaf(observation), self.current_epsilon()
        temperature = float(np.exp(scheduled(self.log_temperature, self.progress, self.temperature_fraction)))
        self.record("train/temperature", temperature)
        targets = self.decisions.cell
        for tier, undecided in enumerate(targets < 0):
            self.decisions.begin(tier, undecided, boards)
        if self.evidence and (probability := scheduled(self.graph_probability, self.progress)):
            rows = np.flatnonzero((targets[0] < 0) & (self.rng.random(len(boards)) < probability))
            if len(rows):
                targets[0, rows] = self.evidence.propose(boards[rows], self.policy.cells.numpy(force=True), self.rng)
        self.policy.decide(boards, targets, temperature, self.rng)
        return self.policy.move(boards, targets, action_mask, epsilon, self.rng)

    def remember(self, step: Batch) -> None:
        decisions, targets, valid = self.decisions, self.decisions.cell, step.get("valid", True)
        decisions.wait(step.reward)
        self._gather_evidence(step.take(np.flatnonzero(valid)) if "valid" in step else step)
        # `next_observation` is the board after the move, also where the game has restarted since.
        arrived, over = arrivals(step.next_observation, targets), step.terminated | step.truncated
        ended = self.policy.ended(arrived | over | ~np.asarray(valid), self.rng, self.abandon_factor)
        # Time limits and abandonment end a decision, but are not terminal: values bootstrap through them.
        terminal, episode_over = step.terminated, over & valid
        for k, tier in enumerate(self.tiers):
            cost = np.where(arrived[k], _ARRIVED, _NOT_ARRIVED)
            reward = np.where(arrived[k - 1], 1, cost) if k else decisions.reward[0] + cost * ~terminal
            rows = (ended[k] & valid).nonzero()[0]
            before = seen_by(k, decisions.board[k, rows], targets[:, rows])
            after = seen_by(k, step.next_observation[rows], targets[:, rows])
            outcome = {"reward": reward[rows], "terminated": terminal[rows]}
            tier.store(observation=before, action=targets[k, rows], next_observation=after, **outcome)
            self.record(f"train/{tier.name}/arrival", arrived[k, rows].sum(), len(rows))
            self.record(f"train/{tier.name}/steps", decisions.steps[k, rows].sum(), len(rows))
            self.record(f"train/{tier.name}/return", reward[rows].sum(), episode_over.sum())
            terminal, episode_over = terminal | arrived[k], ended[k] & valid
        terminal = step.terminated | arrived[-1]
        own = {name: with_target(step[name], targets[-1]) for name in ("observation", "next_observation")}
        own |= {"reward": arrived[-1].astype(np.float32), "terminated": terminal, "truncated": ended[-1] & ~terminal}
        self.memory.add(Batch(step | own))
        self.record("train/mover/return", (arrived[-1] & valid).sum(), episode_over.sum())
        targets[ended] = -1

    def _gather_evidence(self, step: Batch) -> None:
        if self.evidence and len(step.action):
            self.evidence.observe(step.observation, step.action, step.next_observation)
            if self.num_timesteps % _DIGEST_TIMESTEPS < self.n_envs * self.run.ranks.size:
                self.evidence.digest()

    def burst_batches(self) -> Iterator[Batch]:
        before = (self.num_timesteps // self.timesteps_per_cycle - 1) * self.cycle_updates
        for turn in range(before, before + self.cycle_updates):
            due = [each for each in self.learners if turn % each.every == 0 and each.has_data(self.run.ranks)]
            drawn = {each.name: each.memory.sample(each.batch_size, self.rng, each.gamma) for each in due}
            yield Batch({name: batch.to(self.device) for name, batch in drawn.items()})

    def learn_from(self, batch: Batch) -> None:
        for learner in self.learners:
            if learner.name in batch:
                learner.update.step(batch[learner.name])

    def on_train_epoch_end(self) -> None:
        for logger in self.boards:
            if self.run.collector:
                board, cells = only_leaf(self.run.collector.observation)[:1], self.policy.cells.numpy(force=True)
                values = np.where(cells, values_of(self.policy.tiers[0], board)[0], np.nan)
                names = plane_names(self.facts.layout, board.shape[1])
                figures = {f"train/{self.tiers[0].name}/values": value_map(board[0], values, names)}
                figures |= {"train/causal_graph": graph.draw()} if (graph := self.graph) else {}
                for tag, figure in figures.items():
                    logger.experiment.add_figure(tag, figure, self.num_timesteps, False)


class MetaTeleporter(Teleporter):
    """A top tier picks a far target, and a middle tier, rewarded for reaching that, picks the mover's targets."""

    tier_patience = {"top": 5, "middle": 1}
