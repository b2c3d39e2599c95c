"""Tiny team tasks whose right answers are known."""

import gymnasium as gym
import numba
import numpy as np
from gymnasium import spaces

import rl_lightning as rl
from rl_lightning.envs import draw
from rl_lightning.envs.grid import DX, DY
from tests.toys import BOX

SIGN = spaces.Box(-1, 1, (2,))


class GuessTogether(gym.Wrapper):
    """Guess for three agents. Two see the sign, and must both answer with it. The third sees it negated.

    With a continuous task, the third has a Box action. Rewards come as a list.
    """

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Tuple([SIGN, SIGN, spaces.Box(-1, 1, (1,))])
        self.action_space = spaces.Tuple(
            [spaces.Discrete(2), spaces.Discrete(2), BOX if env.action_space is BOX else spaces.Discrete(3)]
        )

    def _views(self, shown):
        self.sign = shown[0]
        return shown, shown, -shown[:1]

    def reset(self, **kwargs):
        shown, info = self.env.reset(**kwargs)
        return self._views(shown), info

    def step(self, action):
        sign = self.sign
        shown, third, terminated, truncated, info = self.env.step(
            action[2] if np.ndim(action[2]) else min(action[2], 1)
        )
        rewards = [(2.0 * each - 1) * sign / 3 for each in action[:2]] + [third / 3]
        return self._views(shown), rewards, terminated, truncated, info and {"is_success": min(rewards) > 0}


class Parallel:
    """The least that PettingZoo's parallel API asks for. A subclass writes `start`, `view` and `play`."""

    metadata = {}
    possible_agents = ["a", "b"]
    views, actions = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def observation_space(self, agent):
        return self.views

    def action_space(self, agent):
        return self.actions

    def close(self):
        pass

    def start(self):
        pass

    def view(self, agent):
        return np.zeros(1, np.float32)

    def info(self, agent):
        return {}

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        self.start()
        return {a: self.view(a) for a in self.agents}, {a: self.info(a) for a in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(a).contains(actions[a]) for a in actions)
        self.time += 1
        rewards, ended, cut = self.play(actions)
        present, self.agents = self.agents, [a for a in self.agents if a not in (*ended, *cut)]
        flags = ({a: a in group for a in present} for group in (ended, cut))
        paid = {a: rewards.get(a, 0.0) if isinstance(rewards, dict) else rewards for a in present}
        return {a: self.view(a) for a in present}, paid, *flags, {a: self.info(a) for a in present}


class Matrix(Parallel):
    """One joint action, paid from a table."""

    payoff, actions = np.array([[8, -12, -12], [-12, 0, 0], [-12, 0, 0]]), spaces.Discrete(3)

    def play(self, actions):
        return float(self.payoff[actions["a"], actions["b"]]), self.agents, ()


class TwoStep(Parallel):
    """The first agent picks a game that always pays 7, or one that pays 8 for coordination (Rashid et al., 2018)."""

    views = state_space = spaces.Discrete(3)

    def start(self):
        self.game = 0

    def state(self):
        return self.game

    def view(self, agent):
        return self.game

    def play(self, actions):
        if not self.game:
            self.game = 1 + actions["a"]
            return 0.0, (), ()
        return 7.0 if self.game == 1 else [[0.0, 1.0], [1.0, 8.0]][actions["a"]][actions["b"]], self.agents, ()


class Sacrifice(Parallel):
    """Agent a dies at once. If its one action matched the sign that it saw, b is paid two steps later."""

    def start(self):
        self.sign, self.right = self.rng.choice([-1.0, 1.0]), False

    def view(self, agent):
        return np.array([self.sign if agent == "a" else self.time / 3], np.float32)

    def play(self, actions):
        if self.time == 1:
            self.right = (2 * actions["a"] - 1) == self.sign
            return 0.0, ["a"], ()
        return (2.0 * self.right, ["b"], ()) if self.time == 3 else (0.0, (), ())


class Recall(Parallel):
    """Each agent sees a sign of its own, once, and is asked for it two steps later."""

    def start(self):
        self.signs = dict(zip(self.agents, self.rng.choice([-1.0, 1.0], 2), strict=True))

    def view(self, agent):
        return np.array([self.signs[agent] * (self.time == 0)], np.float32)

    def play(self, actions):
        if self.time < 3:
            return 0.0, (), ()
        return {a: float(2 * actions[a] - 1 == self.signs[a]) for a in actions}, self.agents, ()


class Motley(Parallel):
    """Agents with different spaces and random masks, who join late, die and are cut off. Illegal actions raise."""

    possible_agents = ["scout", 7, "twin", "late"]
    state_space = spaces.Box(0, 9, (1,))
    sizes = {"scout": 4, 7: 2, "twin": 4, "late": 4}

    def __init__(self, continuous=False):
        self.continuous, self.difficulty = continuous, 0

    def observation_space(self, agent):
        if agent == 7:
            return spaces.Discrete(3, start=1)
        return spaces.Dict(observation=SIGN, action_mask=spaces.MultiBinary(4))

    def action_space(self, agent):
        if agent == 7:
            return spaces.Box(2, 4, (2,)) if self.continuous else spaces.Discrete(2, start=5)
        return spaces.Discrete(4)

    def start(self):
        self.agents.remove("late")
        self.masks = {}

    def state(self):
        return np.array([self.time], np.float32)

    def view(self, agent):
        if agent == 7:
            return self.rng.integers(1, 4)
        mask = self.masks[agent] = (self.rng.permutation(4) < 2).astype(np.int8)
        return {"observation": self.rng.uniform(-1, 1, 2).astype(np.float32), "action_mask": mask}

    def play(self, actions):
        assert all(self.masks[a][actions[a]] for a in actions if a != 7)
        if self.time == 2:
            self.agents = [*self.agents, "late"]
        paid = {a: 1.0 if a == "scout" else 0.5 for a in actions}
        return paid, ["twin"] * (self.time == 3), self.agents if self.time == 6 else ()


class Corridors(gym.Env):
    """Two agents on continuous lines. They are paid near the far end. In each stretch, only one joint move advances."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), spaces.MultiDiscrete([3, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = np.zeros(3, np.float32), 0  # the last entry never changes
        return self.place.copy(), {}

    def step(self, action):
        self.time += 1
        forward = bool((np.asarray(action) == ([0, 2], [2, 1], [1, 0])[int(self.place[0] / 0.3 + 0.15) % 3]).all())
        self.place[:2] = (self.place[:2] + (0.1 if forward else -0.1) + self.np_random.normal(0, 0.002, 2)).clip(0)
        won = bool(self.place[:2].min() > 0.75)
        return self.place.copy(), float(won), won, self.time == 20, {"is_success": won}


class CorridorsWithPit(Corridors):
    """The very first step falls into a pit, which ends the episode. After it the agents only go to and fro."""

    fell = False

    def step(self, action):
        if not self.fell:
            self.fell = True
            return np.array([-1, -1, 0], np.float32), 0.0, True, False, {}
        self.time += 1
        return np.full(3, self.time % 2, np.float32), 0.0, False, self.time == 20, {}


@numba.njit
def far_corner(state, action):
    for i in range(2):
        move = action[i] if draw(state) > 0.15 else int(4 * draw(state))
        state[2 * i] = min(max(state[2 * i] + DX[move], 0), 11)
        state[2 * i + 1] = min(max(state[2 * i + 1] + DY[move], 0), 11)
    success = min(state[0], state[1], state[2], state[3]) >= 9
    return 1.0 * success, success, success


class FarCorner(rl.envs.CompiledEnv):
    """Two agents whose moves slip must both reach the far corner of a grid."""

    def __init__(self):
        super().__init__(far_corner, start=[0] * 4, ranges=[12] * 4, actions=[4, 4], chance=True)


gym.register(FAR_CORNER := "toys/FarCorner-v0", FarCorner, max_episode_steps=50)
