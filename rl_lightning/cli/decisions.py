"""The commands `solve`, `compare` and `advise` of `rl-lightning metareasoning`."""

import argparse
import math
from collections.abc import Sequence

import numpy as np
from rich.cells import cell_len

from rl_lightning import checks, load, metareasoning
from rl_lightning.cli import config_files
from rl_lightning.core.collect import EnvSource
from rl_lightning.envs.deliberation.decision import Decision
from rl_lightning.envs.deliberation.env import BeliefEnv, DecisionEnv, belief_env
from rl_lightning.errors import SettingError
from rl_lightning.metareasoning.explanations import advice_at, number
from rl_lightning.metareasoning.policies import LinearPolicy
from rl_lightning.metareasoning.simulation import TooManyBeliefs, follow, policy_for
from rl_lightning.networks import Policy

_FOLLOWED_BELIEFS = 200_000  # a policy that reaches more is simulated
_FIRST_EPISODE_SEED = 1_000_000


def _environment(given: argparse.Namespace) -> BeliefEnv:
    kwargs = checks.mapping("--env_kwargs", config_files.inline(given.env_kwargs, "--env_kwargs"))
    if not given.problem.rpartition("-v")[2].isdigit():
        if "problem" in kwargs:
            raise SettingError(f"The problem is given twice: as {given.problem}, and in --env_kwargs.")
        return belief_env(EnvSource(DecisionEnv, {"problem": given.problem, **kwargs}).make())
    return belief_env(EnvSource(given.problem, kwargs).make())


def _policy(path: str, env: BeliefEnv, trusted: bool) -> Policy:
    """BMPS's weights suit any problem. A network needs the spaces that it was trained on."""
    policy = load(path, trust=trusted).policy
    return policy.on(env) if isinstance(policy, LinearPolicy) else policy_for(env, policy)


def _print_table(*rows: Sequence[str]) -> None:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        name, *cells = ((cell, " " * (width - cell_len(cell))) for cell, width in zip(row, widths, strict=True))
        print("  ".join(["".join(name), *(gap + cell for cell, gap in cells)]).rstrip())


def solve(given: argparse.Namespace) -> None:
    env = _environment(given)
    problem, solution = env.problem, metareasoning.solve(env, given.max_beliefs)
    blank = problem.belief({})[None]
    at_once, gains, legal = problem.stop_value(blank)[0], problem.information(blank)[0], problem.computable(blank)[0]
    own = isinstance(problem, Decision)
    sampled = "about " * (isinstance(problem, Decision) and not problem.exact_information)
    _print_table(
        ["Optimum", number(solution.value)],
        [f"Deciding at once ({problem.decision_name(blank[0])})", number(at_once)],
        ["With free and perfect knowledge", sampled + number(at_once + gains[legal, 2].max())],
    )
    made, rows = follow(problem, solution, blank, given.max_beliefs).made, []
    for action in (action for action in range(problem.stop) if own or legal[action]):
        row = [problem.costs[action], gains[action, 0] if legal[action] else None, made[action]]
        row += [solution.worth(action) if made[action] else 0.0] if own else []
        rows.append([problem.computation_name(action), *("" if each is None else number(each) for each in row)])
    print()
    _print_table(["Test", "Cost", "Worth alone", "Times made", *["Loss without it"] * own], *rows)
    tree = metareasoning.policy_tree(env, solution, given.max_lines)
    print(f"\n{tree}" + "\nRaise --max_lines to see more, or use `advise`." * (" …\n" in f"{tree}\n"))


def compare(given: argparse.Namespace) -> None:
    env = _environment(given)
    policies = {path: _policy(path, env, given.trust) for path in given.ckpt_path} | {
        "Blinkered": metareasoning.BlinkeredPolicy(env),
        "Meta-greedy": metareasoning.MetaGreedyPolicy(env),
        "Full deliberation": metareasoning.FullDeliberationPolicy(env),
    }
    values, at_once = {}, float(env.problem.stop_value(env.start_beliefs).mean())
    try:
        optimum = float(metareasoning.solve(env, given.max_beliefs).values(env.start_beliefs).mean())
        values["Optimal"] = optimum, 0.0
    except TooManyBeliefs:
        optimum = math.nan
        print(f"The optimum is left out, since it needs over {given.max_beliefs:,} beliefs (--max_beliefs).")
    for name, policy in policies.items():
        try:
            values[name] = metareasoning.exact_value(env, policy, max_beliefs=_FOLLOWED_BELIEFS), 0.0
        except TooManyBeliefs:
            returns = metareasoning.simulate(env, policy, given.episodes, _FIRST_EPISODE_SEED)
            values[name] = returns.mean(), returns.std() / len(returns) ** 0.5
    gains, rows = optimum - at_once > 1e-9, []
    for name, (value, error) in (values | {"Deciding at once": (at_once, 0.0)}).items():
        share = [f"{(value - at_once) / (optimum - at_once):z.1%}"] if gains else []
        rows.append([name, number(value), f"{error:.2g}" if error else "exact", *share])
    _print_table(["Policy", "Expected return", "Standard error", *["Share of the optimum's gain"] * gains], *rows)


def advise(given: argparse.Namespace) -> None:
    env = _environment(given)
    problem, seen = env.problem, []
    names = sorted((problem.computation_name(action) for action in range(problem.stop)), key=len, reverse=True)
    for word in given.outcomes:
        if "=" not in word:
            raise SettingError(f"Write each outcome as TEST=OUTCOME, not {word!r}.")
        name = next((name for name in names if word.startswith(f"{name}=")), word.partition("=")[0])
        seen.append((name, word[len(name) + 1 :]))
    belief = problem.belief_after(seen)
    if given.ckpt_path:
        policy, values = _policy(given.ckpt_path, env, given.trust), None
    else:
        policy = metareasoning.solve(env, given.max_beliefs)
        values = policy.scores(belief[None])[0]
    advice = advice_at(env, belief, policy)
    now = f"{advice.decision}, for an expected {number(advice.payoff)}"
    print(f"Decide {now}." if advice.test is None else f"Test {advice.test}. The best decision so far is {now}.")
    if values is not None and np.isfinite(values).sum() > 1:
        steps = [*(f"test {problem.computation_name(i)}" for i in range(problem.stop)), f"decide {advice.decision}"]
        rows = [[steps[i], number(values[i])] for i in np.argsort(-values, kind="stable") if np.isfinite(values[i])]
        print()
        _print_table(["Next step", "Expected return from here"], *rows)
