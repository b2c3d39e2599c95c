"""A policy in the words of its problem: as a tree, and as advice at one belief."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from rl_lightning import checks
from rl_lightning.envs.deliberation.env import belief_env
from rl_lightning.envs.deliberation.problem import WrittenBelief
from rl_lightning.metareasoning.simulation import PolicyLike, policy_for
from rl_lightning.metareasoning.solver import solve


class Advice(NamedTuple):
    """The next test, or `None` if it is time to decide; and the best decision so far, with its expected payoff."""

    test: str | None
    decision: str
    payoff: float


def advise(env: gym.Env, revealed: WrittenBelief, policy: PolicyLike | None = None) -> Advice:
    """What a policy, by default the optimal one, does after the outcomes so far."""
    problem = belief_env(env).problem
    return advice_at(env, problem.belief(revealed), solve(env) if policy is None else policy)


def advice_at(env: gym.Env, belief: np.ndarray, policy: PolicyLike) -> Advice:
    problem = belief_env(env).problem
    (action,) = policy_for(env, policy).choose(belief[None], problem.legal(belief[None]), None)
    test = None if action == problem.stop else problem.computation_name(action)
    return Advice(test, problem.decision_name(belief), float(problem.stop_value(belief[None])[0]))


@dataclass
class _Line:
    text: str
    below: list["_Line"] = field(default_factory=list)

    def drawn(self, own: str = "", indent: str = "") -> Iterator[str]:
        yield own + self.text
        for line in self.below:
            branch, trunk = ("└─ ", "   ") if line is self.below[-1] else ("├─ ", "│  ")
            yield from line.drawn(indent + branch, indent + trunk)


def policy_tree(env: gym.Env, policy: PolicyLike, max_lines: int = 60) -> str:
    """A policy's tests, their outcomes and its decisions, as text. The least likely branches end in "…" if need be."""
    problem, policy, room = belief_env(env).problem, policy_for(env, policy), checks.count("max_lines", max_lines) - 1
    waiting = [(-1.0, room, root := _Line(""), problem.belief({}))]
    while waiting:
        reached, _, line, belief = heapq.heappop(waiting)
        if (advice := advice_at(env, belief, policy)).test is None:
            line.text += f"decide {advice.decision}, for an expected {number(advice.payoff)}"
            continue
        action = np.array([problem.action_named(advice.test)])
        chances, names = problem.chances(belief[None], action)[0], problem.outcome_names(action[0])
        cut = np.count_nonzero(chances) > room
        line.text += f"test {advice.test}" + " …" * bool(cut)
        for outcome in () if cut else np.flatnonzero(chances):
            line.below.append(_Line(f"{names[outcome]} ({100 * chances[outcome]:.3g}%): "))
            later, room = problem.after(belief[None], action, np.array([outcome]))[0], room - 1
            heapq.heappush(waiting, (reached * chances[outcome], room, line.below[-1], later))
    return "\n".join(root.drawn())


def number(value: float) -> str:
    """Six significant digits, without an exponent or rounding's dust."""
    return np.format_float_positional(round(value, 9) + 0.0, 6, fractional=False, trim="-")
