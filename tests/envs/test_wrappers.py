import gymnasium as gym
import pytest

import rl_lightning as rl
from rl_lightning.envs import SelectEntries, SelectKey, SuccessFromReward
from tests import toys


def test_select_entries_and_key():
    full = gym.make("CartPole-v1").reset(seed=0)[0]
    assert SelectEntries(gym.make("CartPole-v1"), [0, 2]).reset(seed=0)[0].tolist() == full[[0, 2]].tolist()
    env = toys.Strict(gym.spaces.Dict(a=gym.spaces.Discrete(1, start=7), b=toys.BOX))
    assert SelectKey(env, "a").reset()[0] == 7
    with pytest.raises(rl.SettingError, match="'c'"):
        SelectKey(env, "c")


@pytest.mark.parametrize(("terminate", "reward", "success"), [(True, 1, True), (True, 0, False), (False, 1, False)])
def test_success_from_reward(terminate, reward, success):
    env = SuccessFromReward(toys.Strict(length=1, terminate=terminate, reward=reward))
    env.reset()
    assert env.step(toys.BOX.sample())[4] == {"is_success": success}
