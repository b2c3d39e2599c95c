"""`rl-lightning metareasoning`: solve a decision problem, compare policies on it, ask for advice, or study rollouts."""

import argparse
import math
from importlib import import_module

from rl_lightning.cli.plain_parser import PlainParser
from rl_lightning.errors import SettingError

# The conditions of Callaway et al. (2018), "A resource-rational analysis of human planning".
_TREES = {"constant": "312-const", "increasing": "312-inc", "decreasing": "312-dec"}


def _parser() -> PlainParser:
    parser = PlainParser(prog="rl-lightning metareasoning", description=__doc__.partition(": ")[2])
    commands = parser.add_subparsers(required=True, dest="command")
    solve = commands.add_parser("solve", help="print a problem's optimum, each test's worth, and the optimal policy")
    compare = commands.add_parser("compare", help="score the baselines and checkpoints beside the optimum")
    advise = commands.add_parser("advise", help="name the next test or the decision, given the outcomes so far")
    for command in (solve, compare, advise):
        command.add_argument("problem", help="a YAML file, or an id such as rl_lightning/Mouselab-v0")
        command.add_argument("--env_kwargs", default="{}", help="the environment's settings, such as '{cost: 2}'")
        command.add_argument("--max_beliefs", type=int, default=5_000_000, help="the solver's limit (%(default)s)")
    solve.add_argument("--max_lines", type=int, default=60, help="of the policy's tree (%(default)s)")
    compare.add_argument("--ckpt_path", nargs="+", default=[], help="agents to score as well")
    compare.add_argument("--episodes", type=int, default=10_000, help="where a value cannot be exact (%(default)s)")
    advise.add_argument("outcomes", nargs="*", metavar="TEST=OUTCOME", help="one for each test that was made")
    advise.add_argument("--ckpt_path", help="follow this agent, and not the optimal policy")
    rollouts = commands.add_parser("rollouts", help="write a policy's beliefs, actions and returns-to-go as CSV")
    rollouts.add_argument("--ckpt_path", required=True, help="the agent whose policy plays")
    rollouts.add_argument("--output", default="rollouts.csv", help="a .csv or .csv.gz file (%(default)s)")
    rollouts.add_argument("--overwrite", action="store_true", help="replace an existing file")
    rollouts.add_argument("--instances", type=int, default=1000, help="default: %(default)s")
    rollouts.add_argument("--clicks", help="start from people's beliefs and actions in this file instead")
    rollouts.add_argument("--repeats", type=int, help="episodes for each instance (30), or belief and action (300)")
    rollouts.add_argument("--seed", type=int, help="of the first instance; default: the agent's plus 999")
    regress = commands.add_parser("regress", help="fit the linear meta-Q function to rollouts")
    regress.add_argument("rollouts", help="a file that `rollouts` wrote")
    people = commands.add_parser("people", help="compare people's clicks, and agents, with the optimum")
    people.add_argument("clicks", help="JSON Lines or CSV, with the fields clicks and revealed")
    people.add_argument("--ckpt_path", nargs="+", default=[], help="agents, each shown beside the people on its tree")
    for command in (rollouts, people):
        command.add_argument("--condition", help="only these trials of the clicks")
        command.add_argument("--preset", help="the Mouselab tree; default: the agent's, or the condition's")
        command.add_argument("--cost", type=float, help="of a click; default: the agent's, or 1")
    for command in (compare, advise, rollouts, people):
        command.add_argument("--trust", action="store_true", help="let a checkpoint name code to import and run")
    return parser


def run(options: list[str]) -> None:
    given, rest = (parser := _parser()).parse_known_args(options)
    if given.command == "advise" and not any(word.startswith("--") for word in rest):
        given.outcomes += rest  # those after an option
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    own = {"rollouts": _rollouts, "regress": _regress, "people": _people}
    (own.get(given.command) or getattr(import_module("rl_lightning.cli.decisions"), given.command))(given)


def _rollouts(given: argparse.Namespace) -> None:
    from rl_lightning import load, metareasoning
    from rl_lightning.envs.deliberation.env import belief_env
    from rl_lightning.metareasoning.policies import LinearPolicy

    agent = load(given.ckpt_path, trust=given.trust)
    changes: dict[str, str | float | None] = {} if given.cost is None else {"cost": given.cost}
    changes |= {"preset": given.preset, "branching": None, "priors": None} if given.preset else {}
    env = belief_env(agent.source.for_evaluation(None, changes).make())
    policy = agent.policy.on(env) if isinstance(agent.policy, LinearPolicy) else agent.policy
    trials = metareasoning.read_clicks(given.clicks, given.condition) if given.clicks else []
    if given.condition and not trials:
        raise SettingError("--condition chooses among the trials of --clicks.")
    if len(conditions := sorted({trial.condition for trial in trials})) > 1:
        raise SettingError(f"{given.clicks} has the conditions {conditions}. Choose the tree's with --condition.")
    seed = (agent.run.config or {}).get("seed_everything", agent.run.seed) + 999 if given.seed is None else given.seed
    pairs = [pair for trial in trials for pair in trial.pairs(env)] or None
    chosen = {name: getattr(given, name) for name in ("instances", "repeats", "overwrite")}
    rows = metareasoning.write_rollouts(given.output, env, policy, pairs=pairs, seed=seed, progress=True, **chosen)
    print(f"Wrote {rows:,} rows, from seed {seed}, to {given.output}")


def _regress(given: argparse.Namespace) -> None:
    from rl_lightning.metareasoning import policies, regress

    fit = regress(given.rollouts)
    for name, weight in zip(policies.THETA, fit["theta"], strict=True):
        print(f"{name:11} {weight:8.4f}")
    print(f"Mean absolute error over {fit['pairs']:,} pairs of belief and action: {fit['mean_absolute_error']:.4f}")


def _people(given: argparse.Namespace) -> None:
    from rl_lightning import load, metareasoning
    from rl_lightning.envs.deliberation.env import BeliefEnv, MouselabEnv, belief_env
    from rl_lightning.envs.deliberation.tree import PRESETS

    trials = metareasoning.read_clicks(given.clicks, given.condition)
    agents = {path: load(path, trust=given.trust) for path in given.ckpt_path}
    own = {path: belief_env(agent.source.make()) for path, agent in agents.items()}
    envs: dict[str, BeliefEnv] = {}
    for condition in dict.fromkeys(trial.condition for trial in trials):
        if preset := given.preset or _TREES.get(condition) or (condition in PRESETS and condition):
            envs[condition] = MouselabEnv(preset, 1 if given.cost is None else given.cost)
        elif len(own) == 1:
            (envs[condition],) = own.values()
        else:
            raise SettingError(f"The condition {condition!r} names no tree. Give --preset, or one agent's --ckpt_path.")
    problems = {condition: env.problem for condition, env in envs.items()}
    if strays := [path for path in own if own[path].problem not in problems.values()]:
        raise SettingError(f"{strays[0]} was trained on a tree or a cost that none of the conditions has.")
    for condition, env in envs.items():
        chosen = [trial for trial in trials if trial.condition == condition]
        found = metareasoning.compare_people(env, chosen)
        rows = {"Optimal": found["optimal"], "People, expected": found["expected"], "People, scored": found["score"]}
        rows |= {p: metareasoning.exact_value(env, agents[p]) for p in own if own[p].problem == problems[condition]}
        counts = f"{len({trial.participant for trial in chosen}):,} participant(s), {len(chosen):,} trials"
        print(f"{condition or 'All'}: {counts}, {found['optimal_choices']:.0%} of choices optimal")
        for name, value in ((name, value) for name, value in rows.items() if not math.isnan(value)):
            share = f"{value / found['optimal']:7.1%}" if found["optimal"] > 1e-9 else ""
            print(f"  {value:8.3f} {share}  {name}")
