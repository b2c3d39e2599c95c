"""Finds a grid world's causal graph by visiting its objects, as experiments."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_lightning import checks
from rl_lightning.core.bases.agent import Agent
from rl_lightning.core.collect import EnvFacts, EnvSource, require_same_spaces
from rl_lightning.errors import SettingError
from rl_lightning.hierarchy import protocol
from rl_lightning.hierarchy.evidence import MOST_PLANES, Evidence, read
from rl_lightning.hierarchy.graph import CausalGraph, plane_names
from rl_lightning.hierarchy.policy import HierarchicalPolicy
from rl_lightning.networks.grids import board_shape

_DIGEST_STEPS, _LONGEST_EPISODE = 200, 1000
_MOVER_PATIENCE, _MOVER_EPSILON = 40, 0.1
_WANDERING, _WANDERING_STEPS = 0.08, 20  # random walks find the moves that no plan knows of


class Experimenter:
    """Chooses visits, and yields their actions. The caller sets `board` and `legal` after each."""

    board: np.ndarray
    legal: np.ndarray

    def __init__(self, evidence: Evidence, mover: HierarchicalPolicy | None, rng: np.random.Generator) -> None:
        self.evidence, self.mover, self.rng = evidence, mover, rng

    def actions(self) -> Iterator[int]:
        while True:
            wanders, acted = self.rng.random() < _WANDERING, False
            for action in () if wanders else self._with_mover() if self.mover else self._planned():
                if not self.legal[action]:
                    break
                acted = True
                yield action
            for _ in range(_WANDERING_STEPS if wanders else int(not acted)):
                yield int(self.rng.choice(np.flatnonzero(self.legal)))

    def _with_mover(self) -> Iterator[int]:
        assert self.mover is not None
        target = self.evidence.propose(self.board[None], self.mover.cells.numpy(force=True), self.rng)
        for _ in range(_MOVER_PATIENCE * (target[0] >= 0)):
            if self.board[0].flat[target[0]]:
                return
            yield int(self.mover.move(self.board[None], target[None], self.legal[None], _MOVER_EPSILON, self.rng)[0])

    def _planned(self) -> Iterator[int]:
        """Walks to face an object that it can get to, as far as it knows, and tries each action on it."""
        evidence, ((cells,), (player,)) = self.evidence, read(self.board[None])
        start = int(player), int(cells[player]) & ~evidence.objects
        if any((start[1], action) not in evidence.moves for action in np.flatnonzero(self.legal).tolist()):
            return
        blocked = cells & evidence.blocking(int(np.bitwise_or.reduce(cells)) & evidence.objects)
        ways, approaches = self._search(start, blocked.tolist())
        reachable = np.isin(np.arange(len(cells)), list(approaches))
        if (target := int(evidence.propose(self.board[None], reachable, self.rng)[0])) < 0:
            return
        state, tries = approaches[target]
        for action, cell in ways[state]:
            yield action
            if not self.board[0].flat[cell]:
                return
        before = self.board
        for action in self.rng.permutation(tries).tolist():
            yield action
            if not np.array_equal(self.board, before):
                return

    def _search(self, start: tuple[int, int], blocked: list[int]) -> tuple[dict, dict]:
        """Breadth first over (cell, pose): the way to each; and the first to face each cell, with the actions."""
        evidence, ways, waiting = self.evidence, {start: list[tuple[int, int]]()}, deque([start])
        approaches: dict[int, tuple[tuple[int, int], list[int]]] = {}
        order = self.rng.permutation(len(self.legal)).tolist()
        while waiting:
            cell, pose = state = waiting.popleft()
            y, x = divmod(cell, evidence.width)
            for action in (action for action in order if (pose, action) in evidence.moves):
                move, (dy, dx) = evidence.moves[pose, action], evidence.facing.get((pose, action), (0, 0))
                if not (0 <= y + dy < evidence.height and 0 <= x + dx < evidence.width):
                    continue
                ahead = cell + dy * evidence.width + dx
                if ahead != cell and approaches.setdefault(ahead, (state, []))[0] == state:
                    approaches[ahead][1].append(action)
                walks = bool(move.dy or move.dx)
                if (later := (ahead if walks else cell, move.pose)) not in ways and not (walks and blocked[ahead]):
                    ways[later] = [*ways[state], (action, later[0])]
                    waiting.append(later)
        return ways, approaches


def causal_graph(env: Any, agent: Agent | None = None, steps: int = 50_000, seed: int = 0) -> CausalGraph:
    """Find which kinds of object must be gone before another can be taken or passed, from observations and actions.

    Args:
        env: A grid world as the hierarchies take it: an environment, its id, or a function that makes it.
        agent: A trained hierarchy, whose mover then walks to the objects. Without one, it learns what each action does
            and plans its ways.
        steps: How many steps of the environment it takes.
        seed: Of the episodes and the experiments.
    """
    steps, seed, mover = checks.count("steps", steps), checks.whole(0)("seed", seed), getattr(agent, "policy", agent)
    if mover is not None and not isinstance(mover, HierarchicalPolicy):
        raise SettingError(f"agent must be a hierarchy, such as a Teleporter, or None; not a {type(agent).__name__}.")
    if isinstance(env, gym.vector.VectorEnv):
        raise SettingError("causal_graph needs a single environment, not a VectorEnv.")
    with ExitStack() as stack:
        env = env if isinstance(env, gym.Env) else stack.enter_context(closing(EnvSource(env).make()))
        facts, shape = EnvFacts.of(env), board_shape(env.observation_space, "causal_graph")
        if not isinstance(env.action_space, spaces.Discrete) or shape[0] > MOST_PLANES:
            raise SettingError(f"causal_graph needs Discrete actions, and at most {MOST_PLANES} planes.")
        if (names := (facts.layout or {}).get("planes")) and names != plane_names(facts.layout, shape[0]):
            raise SettingError(f"layout must give each of the {shape[0]} planes a name of its own, not {names!r:.200}.")
        if mover is not None:
            require_same_spaces(mover, facts, "the environment")
        _experiment(
            env, Experimenter(evidence := Evidence(shape), mover, np.random.default_rng([seed, 1])), steps, seed
        )
    return CausalGraph(evidence, plane_names(facts.layout, shape[0]))


def _experiment(env: Any, experimenter: Experimenter, steps: int, seed: int) -> None:
    waiting, length, everything = [], 0, np.ones(env.action_space.n, bool)

    def see(observation: np.ndarray, info: dict) -> None:
        experimenter.board = np.array(observation)
        experimenter.legal = np.asarray(info.get("action_mask", everything), bool)

    for step in range(steps):
        if not length:
            see(*env.reset(seed=None if step else seed))
            protocol.require_players(experimenter.board[None])
            actions = experimenter.actions()
        board, action = experimenter.board, next(actions)
        observation, _, terminated, truncated, info = env.step(env.action_space.start + action)
        see(observation, info)
        waiting.append((board, action, experimenter.board))
        length = 0 if terminated or truncated else (length + 1) % _LONGEST_EPISODE
        if len(waiting) == _DIGEST_STEPS or step == steps - 1:
            experimenter.evidence.observe(*map(np.array, zip(*waiting, strict=True)))
            experimenter.evidence.digest()
            waiting.clear()
