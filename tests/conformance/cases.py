"""The agents under test. A new one joins with one entry in CASES."""

import re
from dataclasses import KW_ONLY, dataclass, field
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch

import rl_lightning as rl
from rl_lightning.networks import GRU, LSTM, Policy, SimBa
from tests import tensor_toys, toys
from tests.helpers import ROOT
from tests.rewards.tasks import guess_model
from tests.teams.tasks import GuessTogether

exec(re.search(r"```python[^\n]*\n(.*?)```", (ROOT / "docs/own-algorithm.md").read_text(), re.DOTALL)[1])


class Table(Policy):
    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.register_host_buffer("totals", torch.zeros(2, 2, dtype=torch.float64))

    def choose(self, observation, action_mask, rng):
        best = self.totals.numpy(force=True)[(observation[:, 0] > 0).astype(int)].argmax(-1)
        return best if rng is None else self.actions.random(len(best), rng)


class Tabular(rl.Agent):
    """Sums rewards in a table: the core must carry a learner that has no gradients."""

    cycle_steps = 4

    def build(self):
        self.policy, self.memory = Table(self.observation_space, self.action_space), rl.memory.Memory()
        self.memory.reserve(4 * self.n_envs, self.n_envs)

    def remember(self, step):
        self.memory.add(step)

    def experience(self):
        self.collect(4)
        yield self.memory.latest(4)

    def learn_from(self, batch):
        change = np.zeros((2, 2))
        np.add.at(change, ((batch.observation[:, 0] > 0).astype(int), batch.action), batch.reward)
        self.policy.totals += torch.tensor(self.run.ranks.total(change))


@dataclass(frozen=True)
class OwnTask:
    """Shows learning where the shared toy task does not suit an agent."""

    episodes: int
    bar: float  # a mean return over those episodes that only learning reaches
    settings: dict = field(default_factory=dict)  # what it takes to learn that much


@dataclass(frozen=True)
class Case:
    """An agent, its settings, and the capabilities that decide which tests apply to it."""

    cls: type
    settings: dict
    _: KW_ONLY
    steps_env: bool = True  # or else it learns from fixed data or instances
    has_gradients: bool = True
    whole_episodes: bool = False  # a cycle lasts until each environment has ended an episode
    needs_mask: bool = False  # it cannot act without an action mask
    own_task: OwnTask | None = None

    @property
    def plays_toy_task(self):
        return self.own_task is None


NETS = {"net_arch": [16], "gamma": 0.5, "learning_rate": [1e-2, 5e-3], "normalize_observations": True}
REPLAY = {**NETS, "batch_size": 16, "buffer_size": 100, "learning_starts": 24, "train_freq": 2}
ROLLOUT = {**NETS, "n_steps": 8, "normalize_rewards": True}
BOX = {"env_kwargs": {"continuous": True}}
TWICE = {**BOX, "wrappers": [toys.GuessTwice]}
PRIORITIES = {"memory": rl.ReplayMemory(n_steps=2, prioritized=True)}
HINDSIGHT = {"memory": rl.ReplayMemory(hindsight=True, n_steps=2), "wrappers": [toys.GuessGoal]}
RAINBOW = {"n_quantiles": 4, "noisy": True, "double": True, "dueling": True}
SMOOTH = {"use_sde": True, "sde_sample_freq": 3, "log_std_init": -1, "ent_coef": "auto_0.1"}
# A bias before a batch norm has a gradient of zero, whose rounding errors Adam's usual eps would magnify.
RENORMED = {"renorm_warmup_steps": 20, "optimizer": partial(torch.optim.Adam, betas=(0.5, 0.999), eps=1e-4)}
CARRIED = {"network": partial(LSTM, hidden_size=8), "sequence_length": 2, "n_epochs": 2}
UNROLLED = {"network": partial(GRU, hidden_size=8), "sequence_length": 2, "burn_in": 1}
RELAY = {"memory": rl.ReplayMemory(hindsight=True, relay=[0]), "wrappers": [toys.GuessGoal]}
SHOWN = {"expert": toys.guess_goal_expert, "expert_episodes": 3, "demonstration_share": 0.25, "cloning_weight": 1}
FROZEN = {"reward": rl.FrozenReward(guess_model(), env_weight=0, transform="logit")}
ONLINE = {"reward": rl.GAIL(expert=toys.guess_expert, learning_rate=1e-2, n_epochs=1, batch_size=16, buffer_size=40)}
LOG = {**NETS, "expert": toys.guess_expert, "expert_episodes": 10, "expert_epsilon": 0.5, "batch_size": 4}
BOX_LOG = {**LOG, **BOX, "expert": toys.guess_box_expert}
ASKING = {"n_queries": 24, "queries_per_round": 8, "query_timesteps": 48, "segment_length": 3, "net_arch": [8]}
ANSWERS = {"reward": rl.Preferences(rl.rewards.ScriptedTeacher, learning_rate=3e-2, n_epochs=8, batch_size=8, **ASKING)}
RESCORED = {"reward": rl.AIRL(expert=toys.guess_expert, learning_rate=1e-2, n_epochs=4, batch_size=8, net_arch=[8])}
NOVELTY = {"curiosity": rl.RND(weight=0.1, net_arch=[8], batch_size=8, update_timesteps=24)}
TABLE = {"wrappers": [toys.GuessWhole], "gamma": 0.3, "learning_rate": [0.5, 0.2], "round_timesteps": 16}
TEAM = {"wrappers": [GuessTogether]}
MIXER = {"mixer_size": 4, "mixer_net_arch": [8]}
GOALS = {"exploration": rl.CooperativeExploration(goal_timesteps=16, explorer_updates=2, explorer_net_arch=[8])}
TIERS = {
    "wrappers": [toys.GuessCell],
    "net_arch": [16],
    "gamma": 0.1,
    "mover_gamma": 0.1,
    "learning_rate": [1e-2, 5e-3],
}
TIERS |= {"batch_size": 16, "tier_batch_size": 16, "buffer_size": 200, "learning_starts": 24, "train_freq": 2}
TREE = {
    "env": "rl_lightning/Mouselab-v0",
    "env_kwargs": {"preset": "binary-3", "cost": 0.125},
    "rescoring_instances": 200,
}
SEARCH = {"env": "rl_lightning/Search-v0", "env_kwargs": {"cost": 1, "max_frontier": 32, "env_kwargs": {"size": 8}}}

CASES = {
    "DQN": Case(rl.DQN, {**REPLAY, **PRIORITIES, "target_update_interval": 20, "double": True, "dueling": True}),
    "PPO": Case(rl.PPO, {**ROLLOUT, "batch_size": 8, "n_epochs": 2, "target_kl": 0.02, "clip_range": [0.2, 0.1]}),
    "A2C": Case(rl.A2C, {**ROLLOUT, **BOX, "critic_learning_rate": 1e-3}),
    "REINFORCE": Case(rl.REINFORCE, ROLLOUT),
    "SAC": Case(rl.SAC, {**REPLAY, **BOX, "ent_coef": "auto_0.1", "target_update_interval": 2}),
    "DDPG": Case(
        rl.DDPG, {**REPLAY, **BOX, "action_noise": rl.OrnsteinUhlenbeckNoise(1.0), "exploration_initial_eps": 1}
    ),
    "TD3": Case(rl.TD3, {**REPLAY, **BOX, **PRIORITIES}),
    "QRDQN": Case(rl.QRDQN, {**REPLAY, **PRIORITIES, **RAINBOW, "target_update_interval": 20}),
    "PQN": Case(rl.PQN, {**ROLLOUT, "batch_size": 8, "n_epochs": 1}),
    "TQC": Case(rl.TQC, {**REPLAY, **BOX, **SMOOTH, "n_quantiles": 3, "top_quantiles_to_drop_per_net": 1}),
    "CrossQ": Case(rl.CrossQ, {**REPLAY, **BOX, **RENORMED, "ent_coef": "auto_0.1"}),
    "DiscreteSAC": Case(rl.SAC, {**REPLAY, "network": partial(SimBa, hidden_size=4), "n_critics": 1}),
    "RecurrentPPO": Case(rl.PPO, {**ROLLOUT, **BOX, **CARRIED, "batch_size": 8, "state_dependent_std": True}),
    "RecurrentDQN": Case(rl.DQN, {**REPLAY, **PRIORITIES, **UNROLLED, "target_update_interval": 20}),
    "Relay": Case(rl.DDPG, {**REPLAY, **BOX, **RELAY, **SHOWN}),
    "Hindsight": Case(rl.DQN, {**REPLAY, **HINDSIGHT, "target_update_interval": 20, "warmup_episodes": 3}),
    "BC": Case(rl.BC, {**NETS, "expert": toys.guess_expert, "expert_episodes": 10, "batch_size": 4}, steps_env=False),
    "DictPPO": Case(rl.PPO, {**ROLLOUT, **TWICE, "batch_size": 8, "n_epochs": 2}),
    "DictBC": Case(
        rl.BC,
        {**NETS, **TWICE, "expert": toys.guess_twice_expert, "expert_episodes": 10, "batch_size": 4},
        steps_env=False,
    ),
    "DAgger": Case(rl.DAgger, {**REPLAY, **BOX, "expert": toys.guess_box_expert, "continuous_loss": "nll"}),
    "FrozenReward": Case(rl.DQN, {**REPLAY, **FROZEN, "train_freq": 4, "target_update_interval": 20}),
    "GAIL": Case(rl.PPO, {**ROLLOUT, **ONLINE, "batch_size": 16, "n_epochs": 1}),
    "ReplayAIRL": Case(rl.DQN, {**REPLAY, **PRIORITIES, **RESCORED, "train_freq": 4, "target_update_interval": 20}),
    "Preferences": Case(rl.DQN, {**REPLAY, **ANSWERS, "train_freq": 4, "target_update_interval": 20}),
    "RND": Case(rl.PPO, {**ROLLOUT, **NOVELTY, "batch_size": 16, "n_epochs": 1}),
    "Counts": Case(rl.DQN, {**REPLAY, **PRIORITIES, "curiosity": rl.EpisodicCounts(weight=0.1), "train_freq": 4}),
    "IQL": Case(rl.IQL, BOX_LOG, steps_env=False),
    "CQL": Case(rl.CQL, LOG, steps_env=False),
    "TD3BC": Case(rl.TD3BC, BOX_LOG, steps_env=False),
    "TensorDQN": Case(rl.DQN, {**REPLAY, "env": tensor_toys.ID, "target_update_interval": 20}),
    "BoltzmannQ": Case(globals()["BoltzmannQ"], REPLAY),
    "Tabular": Case(Tabular, {}, has_gradients=False),
    "QLearning": Case(rl.QLearning, {**TABLE, "count_bonus": 0.05}, has_gradients=False, whole_episodes=True),
    "CMAE": Case(
        rl.CMAE,
        {**TABLE, "buffer_size": 200, "batch_size": 64, "space_episodes": 3, "mixing_episodes": 500},
        has_gradients=False,
        whole_episodes=True,
    ),
    "MAPPO": Case(rl.MAPPO, {**ROLLOUT, **BOX, **TEAM, "batch_size": 8, "n_epochs": 2}),
    "RecurrentIPPO": Case(rl.MAPPO, {**ROLLOUT, **CARRIED, **TEAM, "batch_size": 8, "local_critic": True}),
    "QMIX": Case(rl.QMIX, {**REPLAY, **PRIORITIES, **TEAM, **MIXER, **GOALS, "target_update_interval": 20}),
    "RecurrentVDN": Case(rl.QMIX, {**REPLAY, **UNROLLED, **TEAM, "mixer": "sum", "target_update_interval": 20}),
    "Teleporter": Case(rl.Teleporter, TIERS),
    "MetaTeleporter": Case(rl.MetaTeleporter, {**TIERS, "tier_delay": 1}),
    "Counterfactual": Case(rl.Counterfactual, {**TIERS, "edits": (1, 2), "editor_delay": 2}),
    "BMPS": Case(
        rl.BMPS,
        {**TREE, "n_instances": 16, "random_candidates": 11, "local_candidates": 4},
        steps_env=False,
        has_gradients=False,
        own_task=OwnTask(episodes=20_000, bar=1.19, settings={"n_instances": 100}),
    ),
    "LearnedSearch": Case(
        rl.LearnedSearch,
        {**SEARCH, "n_steps": 4},
        has_gradients=False,
        needs_mask=True,
        own_task=OwnTask(episodes=30, bar=-45),
    ),
}
BUDGET, EPOCH = 256, 96
LONGEST_CYCLE = 2 * 20  # of whole episodes: two environments, and the toy task's time limit


def having(capability):
    """The names of the cases that have a capability, to parametrise a test with."""
    return [name for name, case in CASES.items() if getattr(case, capability)]


def sampled(names):
    """For a costly test: cases that take much the same paths as another run only with --full."""
    alike = {"A2C", "DDPG", "TD3", "DictBC", "BoltzmannQ", "Tabular", "MetaTeleporter", "QLearning", "Hindsight"}
    alike |= {"RecurrentIPPO", "RecurrentVDN", "TD3BC", "CQL"}
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in alike)) for name in names]


def make(name, seed=0, **overrides):
    L.seed_everything(seed, verbose=False)
    case = CASES[name]
    common = {"n_envs": 2, "total_timesteps": BUDGET, "epoch_timesteps": EPOCH, "eval_episodes": 2}
    return case.cls(**{"env": "toys/Guess-v0", **common, **case.settings, **overrides})


def cycle_ends(name, step):
    """Where the first cycle that reaches `step` can end."""
    if CASES[name].whole_episodes:
        return range(step, min(step + LONGEST_CYCLE, BUDGET + 1))
    cycle = make(name).timesteps_per_cycle
    return [-(-step // cycle) * cycle]


def stored(agent):
    """The steps that an agent holds; Q-learning only counts them."""
    if isinstance(agent, rl.LearnedSearch):
        return sum(map(len, agent.searches.rows))
    return len(agent.memory) if hasattr(agent, "memory") else agent.visits.pairs.state_dict()["values"].sum()
