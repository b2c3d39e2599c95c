"""The tests of simulators, with the simulator on the stand-in, the agent, or both."""

import pytest
import torch

import rl_lightning as rl
from rl_lightning.errors import TrainingError
from tests import helpers
from tests.core.test_simulators import *  # noqa: F403
from tests.simulators import Brax, IsaacLab, ManiSkill
from tests.standin import training
from tests.standin.check_waits import rounds_of
from tests.standin.device import DEVICE, hardware


@pytest.fixture
def device():
    return str(DEVICE)


@pytest.fixture
def fit():
    return training.fit


@pytest.mark.parametrize(("there", "fitter"), [(DEVICE, helpers.fit), ("cpu", training.fit)])
def test_the_agent_may_be_on_another_device(there, fitter):
    agent = fitter(rl.A2C(ManiSkill(device=there), n_steps=3, total_timesteps=18, eval_episodes=0))
    assert agent.run.episodes == 7


@pytest.mark.parametrize("kind", [IsaacLab, Brax])
def test_the_host_waits_once_a_round(kind):
    agent = rl.PPO(kind(device=DEVICE), n_steps=8, n_epochs=1, batch_size=24, compile=False, eval_episodes=0)
    assert [counts["wait"] for counts, _ in rounds_of(agent, skipped=1, counted=1)] == [1]


def test_one_that_does_not_say_when_it_resets_is_refused():
    class Silent(ManiSkill):
        metadata = {}
        auto_reset = property()

    with pytest.raises(TrainingError, match="SAME_STEP"):
        training.fit(rl.A2C(Silent(device=DEVICE), eval_episodes=0))


def test_evaluating_an_agent_on_the_cpu_leaves_the_simulators_random_stream_alone():
    class Seeding(ManiSkill):
        def reset(self, *, seed=None, options=None):
            torch.manual_seed(seed)
            return super().reset()

    agent = rl.A2C(Seeding(device=DEVICE), eval_env=Seeding(device=DEVICE))
    torch.rand(3, device=DEVICE)
    before = hardware.get_rng_state()
    agent.evaluate(3)
    assert torch.equal(hardware.get_rng_state(), before)


def test_an_agent_acts_on_a_simulators_own_observations():
    agent, (seen, _) = rl.A2C(env := ManiSkill(device=DEVICE)), env.reset()
    assert (agent.act(seen) == agent.act(seen.numpy(force=True))).all()
