"""What people meet who write their own algorithm."""

import abc
import inspect
from typing import Annotated, Protocol

import numpy as np
import pytest
import torch
from torch import nn

import rl_lightning as rl
from rl_lightning import checks
from rl_lightning.batch import Batch
from rl_lightning.core.bases.gradient_agent import ActorCritic
from rl_lightning.networks import Policy
from rl_lightning.settings import Fraction
from tests.helpers import assert_same, fit, saved, weights

QUICK = {"total_timesteps": 40, "learning_starts": 10, "batch_size": 4, "buffer_size": 100, "net_arch": [4]}
QUICK |= {"eval_episodes": 0, "compile": False}
ROLLOUT = {"total_timesteps": 32, "n_steps": 16, "batch_size": 16, "n_epochs": 1, "eval_episodes": 0}


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("shared_first", [False, True])
def test_updaters_that_share_a_parameter_each_step_it_with_their_own_gradient(compile, shared_first):
    seen = []

    class Two(rl.DQN):
        def build(self):
            super().build()
            self.a, self.b, self.shared = (nn.Parameter(torch.zeros(1)) for _ in range(3))
            order = slice(None, None, -1 if shared_first else 1)
            self.up = self.make_updater("a", lambda _: (self.a + self.shared).sum(), [self.a, self.shared][order])
            self.down = self.make_updater("b", lambda _: (self.b - 9 * self.shared).sum(), [self.b, self.shared][order])

        def learn_from(self, batch):
            for update in (self.up, self.down):
                before = self.shared.item()
                update(batch)
                seen.append(self.shared.item() - before)

    # Adam moves a weight by the rate, against the sign of a constant gradient.
    fit(Two("CartPole-v1", learning_rate=1.0, max_grad_norm=None, **QUICK | {"compile": compile}))
    assert seen[:6] == pytest.approx([-1, 1] * 3, abs=1e-4)


def test_a_second_updater_of_one_name_is_refused():
    class Twice(rl.DQN):
        def build(self):
            super().build()
            self.make_updater("q", self.loss, self.policy)

    with pytest.raises(rl.SettingError, match="already an updater named 'q'"):
        Twice("CartPole-v1")


def test_sac_without_entropy_saves_resumes_and_logs_its_temperature():
    agent = fit(rl.SAC("Pendulum-v1", ent_coef=0, **QUICK))
    assert agent.trainer.callback_metrics["train/ent_coef"] == 0
    assert fit(rl.load(saved(agent), total_timesteps=60)).num_timesteps == 60


def test_a_field_that_is_set_as_an_attribute_is_stored():
    class Bonus(rl.DQN):
        def remember(self, step):
            step.reward = step.reward + 10
            step.extra = np.full(1, 7)
            super().remember(step)

    stored = fit(Bonus("CartPole-v1", **QUICK)).memory.latest(5)
    assert (stored.reward.tolist(), stored.extra.tolist()) == ([11] * 5, [7] * 5)


def test_an_attribute_with_the_name_of_a_batchs_method_reads_back():
    batch = Batch()
    batch.values = 3
    assert (batch.values, dict(batch)) == (3, {})


class Counting(Policy):
    """Its action follows from how many steps it remembers of the episode."""

    def begin(self, episode_start):
        self.recall = np.where(episode_start, 0, 0 if self.recall is None else self.recall)

    def choose(self, observation, action_mask, rng):
        self.recall = self.recall + 1
        return self.recall // 3 % 2


class Counter(rl.Agent):
    def build(self):
        self.policy, self.steps = Counting(self.observation_space, self.action_space), []

    def remember(self, step):
        self.steps.append((self.policy.recall.tolist(), (step.terminated | step.truncated).tolist()))

    def experience(self):
        self.collect(1)
        yield Batch()

    def learn_from(self, batch):
        self.act(np.zeros(4, np.float32), episode_start=True)  # another episode, which must not disturb training's


def test_a_policys_recall_begins_with_each_training_episode_and_resumes():
    def make():
        torch.manual_seed(0)
        return Counter("CartPole-v1", n_envs=2, total_timesteps=200, epoch_timesteps=46, eval_episodes=3)

    whole, first = fit(make()), fit(make(), max_epochs=1)
    expected = np.zeros(2, int)
    for recall, ended in whole.steps:
        expected += 1
        assert recall == expected.tolist()
        expected[ended] = 0
    assert sum(any(ended) for _, ended in whole.steps) > 2
    assert first.steps + fit(make(), saved(first)).steps == whole.steps


@pytest.mark.parametrize(("given", "found"), [({}, 5.0), ({"clip_obs": 10.0}, 10.0), ({"clip_obs": 7.0}, 7.0)])
def test_init_from_yields_to_a_given_setting_also_at_its_default(given, found):
    path = saved(fit(rl.DQN("CartPole-v1", normalize_observations=True, clip_obs=5.0, **QUICK)))
    agent = rl.DQN("CartPole-v1", init_from=path, net_arch=None, **given)
    assert (agent.clip_obs, agent.normalize_observations, agent.net_arch) == (found, True, [4])


class Declares:
    def __init__(self, env=None, *, bonus=0.0, **kwargs):
        super().__init__(env, tau=0.5, **kwargs)
        self.bonus = bonus


class Pops:
    def __init__(self, *args, **kwargs):
        self.bonus = kwargs.pop("bonus", 0.0)
        super().__init__(*args, tau=0.5, **kwargs)


@pytest.mark.parametrize("mixin", [Declares, Pops])
def test_a_plain_mixins_settings_are_saved(mixin):
    class Mixed(mixin, rl.DQN, abc.ABC):
        pass

    loaded = Mixed.load_from_checkpoint(saved(fit(Mixed("CartPole-v1", bonus=3.0, **QUICK))))
    assert (loaded.bonus, loaded.tau) == (3.0, 0.5)
    with pytest.raises(rl.SettingError, match="no setting 'gama'. Did you mean gamma"):
        Mixed("CartPole-v1", gama=0.5)


def test_a_plain_mixin_may_rewrite_a_setting_and_state_rules():
    class Sized:
        def __init__(self, *args, share: Fraction = 0.5, **kwargs):
            super().__init__(*args, **kwargs | {"net_arch": {"small": [3]}[kwargs["net_arch"]]})

    class Mixed(Sized, rl.DQN):
        pass

    loaded = Mixed.load_from_checkpoint(saved(fit(Mixed("CartPole-v1", **QUICK | {"net_arch": "small"}))))
    assert loaded.net_arch == [3]
    for name in ("share", "gamma"):
        with pytest.raises(rl.SettingError, match=f"{name} must be a number from 0 to 1"):
            Mixed("CartPole-v1", net_arch="small", **{name: 2})


class Parent(rl.DQN):
    def __init__(self, env=None, *, depth=1, **kwargs):
        super().__init__(env, **kwargs)
        self.depth = depth


class Fixes(Parent):
    def __init__(self, **kwargs):
        super().__init__("CartPole-v1", depth=5, **kwargs)


class Prefers(Parent):
    def __init__(self, **kwargs):
        super().__init__("CartPole-v1", **{"depth": 5} | kwargs)


@pytest.mark.parametrize("cls", [Fixes, Prefers])
def test_what_a_subclass_passes_to_a_users_own_parent_is_loaded_again(cls):
    assert cls.load_from_checkpoint(saved(fit(cls(**QUICK)))).depth == 5


def test_an_agent_may_fulfil_a_protocol():
    class Named(Protocol):
        def name(self): ...

    class Mine(rl.DQN, Named):
        def name(self):
            return "mine"

    assert fit(Mine("CartPole-v1", **QUICK)).name() == "mine"
    assert not isinstance(object(), rl.Agent)


def test_a_subclasss_own_names_leave_training_as_it_is():
    class Mine(rl.DQN):
        def build(self):
            super().build()
            self.exploration_rate = self.masked = self.burst = 0.1

        def select_action(self, state, greedy=False):
            return "a helper"

        def restore(self):
            return "another"

    class Child(Mine):
        def behave(self, observation, action_mask):
            return super().behave(observation, action_mask)

    trained = []
    for cls in (rl.DQN, Mine, Child):
        torch.manual_seed(0)
        trained.append(weights(agent := cls.load_from_checkpoint(saved(fit(cls("CartPole-v1", **QUICK))))))
        assert_same(trained[0], trained[-1])
    assert agent.select_action(None) == "a helper"


class Ruled(rl.DQN):
    def __init__(
        self, env=None, *, mix: Fraction = 0.5, depth: Annotated[int, checks.whole(2)] | None = None, **kwargs
    ):
        super().__init__(env, tau=2 * mix, **kwargs)
        self.depth = depth


@pytest.mark.parametrize(
    ("given", "key", "message"),
    [
        ({"mix": 2}, "mix", "mix must be a number from 0 to 1"),
        ({"depth": 1}, "depth", "at least 2"),
        ({"mix": 0.75}, "tau", "tau must be a number from 0 to 1, not 1.5"),
        ({"memory": {"n_steps": 0}}, "memory.n_steps", "at least 1"),
    ],
)
def test_a_rule_in_a_signature_is_applied_and_the_error_has_its_key(given, key, message):
    with pytest.raises(rl.SettingError, match=message) as raised:
        Ruled("CartPole-v1", **given)
    assert raised.value.key == key


def test_a_default_of_none_passes_its_rule_so_that_the_checkpoint_opens():
    class Mine(rl.DQN):
        def __init__(self, env=None, *, mix: Fraction = None, **kwargs):
            super().__init__(env, **kwargs)
            self.mix = mix

    assert Mine.load_from_checkpoint(saved(fit(Mine("CartPole-v1", **QUICK)))).mix is None


def test_settings_reach_the_constructor_in_plain_form_and_show_in_its_signature():
    assert repr(Ruled("CartPole-v1", depth=1e1).depth) == "10"
    assert list(inspect.signature(Ruled).parameters) == ["env", "mix", "depth", "kwargs"]
    assert "critic_net_arch" in inspect.signature(rl.SAC).parameters


@pytest.mark.parametrize(
    "names", [("behave", "assess", "pay"), ("select_action", "evaluate_actions", "compute_rewards")]
)
def test_a_renamed_hook_can_be_overridden_and_called_by_either_name(names):
    called = set()

    def passing_on(base, name):
        def hook(self, *args):
            called.add(name)
            return getattr(base, name)(self, *args)

        return {name: hook}

    reward = type("Reward", (rl.GAIL,), passing_on(rl.GAIL, names[2]))
    agent = type("Mine", (rl.PPO,), passing_on(rl.PPO, names[0]) | passing_on(rl.PPO, names[1]))
    trained = []
    for cls, kind in ((agent, reward), (rl.PPO, rl.GAIL)):
        torch.manual_seed(0)
        trained.append(weights(fit(cls("CartPole-v1", reward=kind(expert=lambda _: 0, expert_episodes=1), **ROLLOUT))))
    assert called == set(names)
    assert_same(*trained)


def test_actor_critic_gives_an_algorithm_the_critics_settings():
    class Mine(ActorCritic, rl.DQN):
        def build(self):
            super().build()
            self.critic = self.make_value_critic()

    assert Mine("CartPole-v1", critic_net_arch=[3], tau=0.5).critic.layers[0].out_features == 3


def test_an_agent_is_checked_once_for_each_fit():
    class Checked(rl.DQN):
        checks = 0

        def check_fit(self, trainer):
            self.checks += 1

    agent = fit(Checked("CartPole-v1", **QUICK), max_steps=1)
    agent.prepare_fit(agent.trainer)
    assert fit(agent).checks == 2
