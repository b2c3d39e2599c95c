import re
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import rl_lightning as rl
from tests.helpers import fit, python

TASKS = ["Pass", "SecretRoom", "PushBox"]
SOLUTIONS = {
    "Pass": "D8 R12 U7 R4 U2 / D17 R1 U3 R12",
    "SecretRoom": "D16 R3 U8 R7 U2 R1 / D10 R10 U5 R7 U5",
    "PushBox": "U3 L8 / U4 D1 L6",
}


def make(task, **kwargs):
    return gym.make(f"rl_lightning/{task}-v0", **kwargs)


def joint_actions(script):
    """From each agent's moves, such as "D2 R1 / U3"."""
    moves = [re.findall(r"([UDLR])(\d+)", own) for own in script.split("/")]
    return list(zip(*[["UDLR".index(way) for way, n in own for _ in range(int(n))] for own in moves], strict=True))


def play(env, script):
    env.reset(seed=0)
    outcomes = [env.step(action) for action in joint_actions(script)]
    ends = [step for step, outcome in enumerate(outcomes, 1) if outcome[2]]
    assert all(outcome[4]["is_success"] == outcome[2] for outcome in outcomes)
    return tuple(outcomes[-1][0]), ends, sum(outcome[1] for outcome in outcomes)


@pytest.mark.parametrize(
    ("task", "script", "state"),
    [
        ("Pass", "D15 / U15", (4, 19, 3, 0, 0)),
        ("Pass", "D16 / U16", (4, 20, 3, 0, 1)),
        ("Pass", "R20 / R20", (14, 4, 14, 3, 0)),
        ("SecretRoom", "D16 R1 / U17", (4, 19, 2, 0, 7)),
        ("PushBox", "U3 L2 / U1 L4", (9, 8, 9, 8, 7, 7)),
    ],
)
def test_known_moves(task, script, state):
    assert play(make(task), script) == (state, [], 0)


@pytest.mark.parametrize(
    ("task", "steps", "state", "dense_return"),
    [
        ("Pass", 33, (20, 3, 16, 17, 1), 5),
        ("SecretRoom", 37, (14, 9, 19, 9, 0), 3),
        ("PushBox", 11, (3, 8, 3, 6, 1, 7), 1.5),
    ],
)
def test_shortest_solutions(task, steps, state, dense_return):
    assert play(make(task), SOLUTIONS[task]) == (state, [steps], 1)
    dense = make(task, dense=True)
    for _ in range(2):  # a reset forgets what was paid
        assert play(dense, SOLUTIONS[task]) == (state, [steps], pytest.approx(dense_return))


def test_the_strict_secret_room_takes_only_the_top_room():
    assert play(make("SecretRoom", strict=True), SOLUTIONS["SecretRoom"]) == ((14, 9, 19, 9, 0), [], 0)
    script = f"D1 R27 {'R1 L1 ' * 8} / R3 D17 U15 R9"
    assert play(make("SecretRoom", strict=True, dense=True), script)[1:] == ([44], pytest.approx(4))


def stepped(task, state, action):
    env = make(task).unwrapped
    env.state[: len(state)] = state
    return tuple(env.step(action)[0])


def test_an_agent_in_a_closed_door_can_step_out_but_not_along_it():
    assert stepped("Pass", (15, 15, 15, 15, 0), (3, 0)) == (16, 15, 15, 15, 0)


def test_only_the_first_occupied_switch_acts():
    assert stepped("SecretRoom", (20, 21, 20, 13, 0), (0, 0))[4] == 2
    assert stepped("SecretRoom", (20, 21, 5, 21, 0), (0, 0))[4] == 7


@pytest.mark.parametrize(("agents", "action"), [((9, 7, 5, 7), (2, 3)), ((9, 7, 9, 9), (2, 2)), ((9, 7, 7, 9), (2, 0))])
def test_the_box_needs_both_agents_on_one_face(agents, action):
    assert stepped("PushBox", (*agents, 7, 7), action)[4:] == (7, 7)


@pytest.mark.parametrize("task", TASKS)
def test_random_play_moves_one_cell_at_a_time_and_never_into_a_wall(task):
    env, rng = make(task), np.random.default_rng(0)
    for _ in range(10):
        before, time, done, action = env.reset()[0], 0, False, rng.integers(4, size=2)
        while not done:
            action = np.where(rng.random(2) < 0.8, action, rng.integers(4, size=2))  # so as to get far
            after, reward, terminated, truncated, _ = env.step(action)
            time, done = time + 1, terminated or truncated
            assert (reward, truncated) == (terminated, time == 300)
            assert env.observation_space.contains(after)
            for own in (slice(0, 2), slice(2, 4)):
                assert np.abs(after[own] - before[own]).sum() <= 1
                assert env.unwrapped.scenery(*after[own]) not in "#B"
            before = after


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_gymnasiums_checks_pass(task, dense):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(make(task, dense=dense).unwrapped)


def test_pictures_show_the_agents_and_the_doors():
    text, image = make("Pass", render_mode="ansi"), make("Pass", render_mode="rgb_array")
    text.reset(), image.reset()
    rows, closed = text.render().split(), image.render()
    assert (rows[4][4], rows[3][3], rows[11][15], rows[12][15], rows[24][3]) == tuple("12#+s")
    play(text, "D16 / U16"), play(image, "D16 / U16")
    assert text.render().split()[12][15] == "/"
    assert closed.shape == (480, 480, 3)
    assert (closed[240, 240] != image.render()[240, 240]).any()


@pytest.mark.parametrize("action", [(4, 0), (0, -1), 3, (1, 2, 3)])
def test_a_wrong_action_is_refused(action):
    with pytest.raises(rl.SettingError, match="not in MultiDiscrete"):
        make("PushBox").unwrapped.step(action)


@pytest.mark.parametrize("task", TASKS)
def test_the_parallel_api_passes_pettingzoos_checks_and_plays_the_same_game(task):
    checks = pytest.importorskip("pettingzoo.test")
    env = rl.envs.parallel_env(f"rl_lightning/{task}-v0")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        checks.parallel_api_test(env, num_cycles=400)
        checks.parallel_seed_test(lambda: rl.envs.parallel_env(f"rl_lightning/{task}-v0"), num_cycles=50)
    assert play(rl.envs.TeamEnv(env), SOLUTIONS[task]) == play(make(task), SOLUTIONS[task])
    assert env.agents == []


def test_a_missing_pettingzoo_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    with pytest.raises(rl.SettingError, match=r'pip install "\.\[pettingzoo\]"'):
        rl.envs.parallel_env("rl_lightning/Pass-v0")


def test_importing_needs_no_numba_and_playing_no_torch():
    script = (
        "import sys, gymnasium, rl_lightning; print('numba' in sys.modules); "
        "gymnasium.make('rl_lightning/PushBox-v0').reset(); print('torch' in sys.modules)"
    )
    assert python("-c", script).split() == ["False", "False"]


class Leaving:
    """Agent "a" has a mask, fails, and leaves after two steps. Agent "b" succeeds after four. They share one array."""

    metadata, possible_agents, view = {}, ["a", "b"], np.zeros(1, np.float32)

    def observation_space(self, agent):
        return gym.spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return gym.spaces.Discrete(3)

    def _look(self, agents):
        infos = {"a": {"action_mask": np.array([0, 1, 1]), "is_success": False}, "b": {"is_success": True}}
        return dict.fromkeys(agents, self.view), {agent: infos[agent] for agent in agents}

    def reset(self, seed=None, options=None):
        self.view[:], self.agents = 0, ["a", "b"]
        return self._look(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        assert actions.get("a") != 0
        self.view += 1
        ended = {agent: self.view[0] >= {"a": 2, "b": 4}[agent] for agent in self.agents}
        (observations, infos), self.agents = self._look(ended), [agent for agent in ended if not ended[agent]]
        return observations, dict.fromkeys(ended, 1.0), ended, dict.fromkeys(ended, False), infos

    def close(self):
        pass


def test_an_agent_that_leaves_early_keeps_its_last_observation_and_its_failure():
    agent = fit(rl.A2C(Leaving, n_steps=4, total_timesteps=20, eval_episodes=0))
    seen = agent.memory.latest(4).next_observation
    assert (seen["0"].ravel().tolist(), seen["1"].ravel().tolist()) == ([1, 2, 2, 2], [1, 2, 3, 4])
    assert agent.evaluate(1) == {"return": 3, "length": 4, "success": 0, "returns": [3]}


@pytest.mark.parametrize("size", [9, 15, 25])
def test_a_board_of_push_box_takes_a_push_for_each_cell_to_its_border(size):
    env = gym.make("rl_lightning/PushBox-v0", size=size)
    env.reset()
    centre = size // 2
    env.unwrapped.state[:4] = centre, centre + 2, centre + 1, centre + 2
    assert [env.step([0, 0])[2] for _ in range(centre - 1)] == [False] * (centre - 2) + [True]
