"""Relay hindsight, and demonstrations that stay for good."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.batch import Batch
from rl_lightning.core.bases.cloning_term import CloningTerm
from rl_lightning.networks.relay import RELAYED
from tests import toys
from tests.conformance.cases import make
from tests.helpers import assert_same, fit, saved, weights


class Line(gym.Env):
    """The gripper goes from 0 to 4, the object from 100 to 104, and the goal is 200."""

    line = spaces.Box(0, 200, (1,))
    observation_space = spaces.Dict(observation=spaces.Box(0, 200, (2,)), achieved_goal=line, desired_goal=line)
    action_space = toys.BOX

    def _show(self):
        entries = {"observation": [50, self.time], "achieved_goal": [100 + self.time], "desired_goal": [200]}
        return {key: np.float32(entry) for key, entry in entries.items()}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._show(), {}

    def step(self, action):
        self.time += 1
        return self._show(), -1.0, False, self.time == 4, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


def relayed(**memory):
    return rl.DDPG(Line, memory=rl.ReplayMemory(hindsight=True, **{"relay": [1], **memory}), net_arch=[4])


@pytest.mark.parametrize("n_steps", [1, 2])
def test_half_of_a_batch_is_the_gripper_s_task(n_steps):
    agent = relayed(n_steps=n_steps)
    agent.collect(12)
    batch = agent.memory.sample(4000, np.random.default_rng(0), gamma=1.0)
    before, after = batch.observation, batch.next_observation
    own, goal, time = before[RELAYED], before["desired_goal"][:, 0], before["observation"][:, 1]
    assert (after[RELAYED] == own).all()
    assert (after["desired_goal"][:, 0] == goal).all()
    kinds = own & (goal == 100 + time), own & (time < goal) & (goal <= 4), ~own & (goal == 200)
    kinds += (~own & (100 + time < goal) & (goal <= 104),)
    assert (sum(kinds) == 1).all()
    assert [kind.mean() for kind in kinds] == pytest.approx([0.1, 0.4, 0.1, 0.4], abs=0.03)
    reached, arrival = goal - 100 * ~own, after["observation"][:, 1]
    np.testing.assert_array_equal(batch.reward, time - arrival + ((time < reached) & (reached <= arrival)))


def test_the_object_s_arrival_does_not_end_the_gripper_s_task():
    class Arriving(Line):
        def _show(self):
            return super()._show() | {"desired_goal": np.float32([104])}

        def step(self, action):
            observation, _, _, ended, info = super().step(action)
            return observation, ended - 1.0, ended, False, info

        def compute_terminated(self, achieved_goal, desired_goal, info):
            return (achieved_goal == desired_goal).all(-1)

    agent = rl.DDPG(Arriving, memory={"hindsight": True, "relay": [1]}, net_arch=[4])
    agent.collect(8)
    batch = agent.memory.sample(500, np.random.default_rng(0), gamma=1.0)
    np.testing.assert_array_equal(batch.terminated, batch.reward == 0)


def test_exploration_heads_for_a_distant_object_half_of_the_time():
    memory, rng = relayed(relay_distance=2).memory, np.random.default_rng(0)
    gripper = np.float32([[0, 97], [0, 99]] * 500)
    seen = {"observation": gripper, "achieved_goal": np.full((1000, 1), 100), "desired_goal": np.full((1000, 1), 200)}
    guided = memory.towards_object(seen, rng)
    assert guided[RELAYED].reshape(-1, 2).mean(0) == pytest.approx([0.5, 0], abs=0.08)
    np.testing.assert_array_equal(guided["desired_goal"][:, 0], 200 - 100 * guided[RELAYED])
    assert (seen["desired_goal"] == 200).all()


def test_the_network_sees_the_way_to_the_goal_that_it_pursues_which_in_acting_is_the_real_one():
    agent = rl.SAC(Line, memory={"hindsight": True, "relay": [1]}, normalize_observations=True, net_arch=[4])
    seen = {"observation": [[0.0, 1], [0, 5]], "achieved_goal": [[5.0], [1]], "desired_goal": [[9.0], [11]]}
    agent.policy.preprocess.update({key: np.array(entry) for key, entry in seen.items()}, lambda sums: sums)
    seen = {key: torch.tensor(entry) for key, entry in seen.items()}
    assert_same(agent.policy.preprocess(seen)["desired_goal"], torch.tensor([[2.0, 0], [5, 0]]), 1e-6)
    prepared = agent.policy.preprocess(seen | {RELAYED: torch.tensor([False, True])})
    assert_same(prepared["desired_goal"], torch.tensor([[2.0, 0], [0, 3]]), 1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rl.ReplayMemory(relay=[0]), "needs hindsight"),
        (lambda: relayed(relay=[0, 1]), "must list 1 entries"),
        (lambda: relayed(relay=[2]), "from 0 to 1"),
        (lambda: rl.SAC("Pendulum-v1", memory={"hindsight": True, "relay": [0]}), "needs a Dict"),
        (lambda: make("Relay", network=rl.networks.Recurrent), "not a window"),
        (lambda: make("TD3", demonstration_share=0.5), "needs demonstrations"),
        (lambda: make("TD3", cloning_weight=1), "needs a demonstration_share"),
        (lambda: make("TD3", expert_episodes=1), "Give an expert"),
        (lambda: make("Relay", demonstration_share=1), "no room"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(rl.SettingError, match=message):
        build()


def exactly_right(observation):
    return np.sign(observation[:1]) * 0.125


@pytest.mark.parametrize("name", ["TD3", "SAC"])
def test_demonstrations_outlast_the_memory_and_the_file_and_are_cloned(name):
    rl.record(exactly_right, "toys/Guess-v0", env_kwargs={"continuous": True}, episodes=20).save("shown.npz")
    settings = {"demonstrations": "shown.npz", "demonstration_share": 0.25, "buffer_size": 30}
    settings |= {"cloning_weight": 300, "q_filter": False, "total_timesteps": 400}
    unbroken, path = fit(make(name, **settings)), saved(fit(make(name, **settings), max_steps=40))
    batch = next(unbroken.burst_batches())
    assert batch.demonstrated.tolist() == [False] * 12 + [True] * 4
    assert torch.equal(batch.action[:, 0].abs() == 0.125, batch.demonstrated)
    assert unbroken.act([[1, 0], [-1, 0]])[:, 0] == pytest.approx([0.125, -0.125], abs=0.1)  # though 1 pays more
    Path("shown.npz").unlink()
    assert_same(weights(fit(rl.load(path, trust=True))), weights(unbroken))


def test_the_q_filter_clones_only_what_the_critic_prefers():
    batch = Batch(action=torch.tensor([[1.0], [-1], [1], [1]]), demonstrated=torch.tensor([True, True, False, False]))
    own = {"loss": torch.tensor(10.0)}, batch, torch.zeros(4, 1), torch.zeros(4), lambda action: action[:, 0]
    assert CloningTerm(2, q_filter=True).add_to(*own) == {"loss": 10.5, "cloning": 0.25, "train/cloned_share": 0.5}
    assert CloningTerm(2, q_filter=False).add_to(*own) == {"loss": 11, "cloning": 0.5, "train/cloned_share": 1}


def test_demonstrations_return_when_the_checkpoint_has_no_memory():
    agent = fit(rl.load(saved(fit(make("Relay", save_memory=False), max_steps=10)), trust=True))
    assert len(agent.lasting_demonstrations) == len(fit(make("Relay"), max_steps=1).lasting_demonstrations) > 0
