import functools
import itertools
import math
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium.utils.env_checker import check_env

import rl_lightning as rl
from rl_lightning import metareasoning as meta
from rl_lightning.cli import main
from rl_lightning.envs import BeliefEnv, DecisionEnv, Problem
from rl_lightning.envs.deliberation import inference
from rl_lightning.envs.deliberation.descriptions import EXAMPLES
from tests.helpers import fit, python, saved
from tests.metareasoning.test_agents import stepped

DECISION, WILDCATTER = "rl_lightning/Decision-v0", EXAMPLES["wildcatter"].read_text()
BRIEF = {"n_candidates": 8, "n_instances": 300, "rescoring_instances": 300, "eval_episodes": 0}


def write(text, name="problem.yaml"):
    Path(name).write_text(text)
    return name


def said(capsys, *words):
    main(["metareasoning", *words])
    return re.sub(" +", " ", capsys.readouterr().out)


def random_problem(seed):
    """Unknowns with a parent or without, noisy and exact tests, repeats, `after`, and all three kinds of payoff."""
    rng = np.random.default_rng(seed)
    values = {name: list("xyz")[: rng.integers(2, 4)] for name in "abc"}

    def row(names):
        chances = rng.dirichlet(np.ones(len(names))) * np.r_[rng.random() > 0.2, np.ones(len(names) - 1)]
        return dict(zip(names, chances / chances.sum(), strict=True))

    def table(name):
        return {name: {value: rng.normal(0, 20) for value in values[name]}}

    def after(n):
        return [f"t{i}" for i in range(n) if rng.random() < 0.25]

    unknowns, tests = {name: row(values[name]) for name in values}, {}
    if rng.random() < 0.5:
        unknowns["a"] = {"given": "c", "probabilities": {value: row(values["a"]) for value in values["c"]}}
    for i, about in enumerate(rng.choice(list(values), 4).tolist()):
        tests[f"t{i}"] = {"about": about, "cost": rng.random(), "repeats": 1 + (i == seed % 4), "after": after(i)}
        if rng.random() < 0.7:
            tests[f"t{i}"]["outcomes"] = {value: row(["low", "high"]) for value in values[about]}
    payoffs = [table("a") | (table("b") if seed % 2 else {}), table("c"), table("b")]
    payoffs += [lambda a, b: 15.0 * (a == b) - 5] * (seed % 3 == 0)
    decisions = {f"d{i}": {"payoff": each, "after": after(4)} for i, each in enumerate(payoffs)}
    return {"unknowns": unknowns, "tests": tests, "decisions": decisions | {"none": {"payoff": -1}}}


class ByHand:
    """A plain recursion over lists of worlds, which shares nothing with the library."""

    def __init__(self, problem):
        self.tests, self.decisions, unknowns = problem["tests"], problem["decisions"], problem["unknowns"]
        self.worlds = [dict(zip("abc", each, strict=True)) for each in itertools.product("xyz", repeat=3)]

        def chance(world, name, table):
            return (table["probabilities"].get(world["c"], {}) if "given" in table else table).get(world[name], 0)

        self.worlds = [(w, p) for w in self.worlds if (p := math.prod(chance(w, *each) for each in unknowns.items()))]
        self.value = functools.cache(self.value)

    def shows(self, name, outcome, world):
        test = self.tests[name]
        return (
            test["outcomes"][world[test["about"]]].get(outcome, 0)
            if "outcomes" in test
            else outcome == world[test["about"]]
        )

    def weighted(self, seen):
        return [(w, p * math.prod(self.shows(*each, w) for each in seen)) for w, p in self.worlds]

    def payoff(self, decision, world):
        if callable(payoff := decision["payoff"]):
            return payoff(world["a"], world["b"])
        return sum(table[world[name]] for name, table in payoff.items()) if isinstance(payoff, dict) else payoff

    def stop(self, seen):
        """Like `value`, times the probability of what was seen."""
        ready = [d for d in self.decisions.values() if set(d.get("after", [])) <= dict(seen).keys()]
        return max(sum(p * self.payoff(d, w) for w, p in self.weighted(seen)) for d in ready)

    def later(self, seen, name):
        return [tuple(sorted([*seen, (name, outcome)])) for outcome in ("low", "high", *"xyz")]

    def legal(self, seen):
        made = [name for name, _ in seen]
        return [n for n, t in self.tests.items() if made.count(n) < t["repeats"] and set(t["after"]) <= set(made)]

    def value(self, seen=()):
        if not (mass := sum(p for _, p in self.weighted(seen))):
            return 0
        tests = (sum(map(self.value, self.later(seen, n))) - mass * self.tests[n]["cost"] for n in self.legal(seen))
        return max([self.stop(seen), *tests])


@pytest.mark.parametrize("seed", range(12))
def test_random_problems_against_a_plain_recursion(seed):
    problem = random_problem(seed)
    env, hand = DecisionEnv(problem), ByHand(problem)
    solution = meta.solve(env)
    assert [solution.value, meta.exact_value(env, solution)] == pytest.approx([hand.value()] * 2, abs=1e-9)
    perfect = sum(p * max(hand.payoff(d, w) for d in hand.decisions.values()) for w, p in hand.worlds)
    for name in hand.legal(()):
        found, now = meta.features(env, {}, name), hand.stop(())
        expected = sum(map(hand.stop, hand.later((), name))) - now, perfect - now, now
        assert (found.voi_myopic, found.vpi_full, found.stop_value) == pytest.approx(expected, abs=1e-9)
        assert found.voi_myopic - 1e-9 <= found.vpi_action <= found.vpi_full + 1e-9
    for kind in (meta.BlinkeredPolicy, meta.MetaGreedyPolicy):
        assert hand.stop(()) - 1e-9 <= meta.exact_value(env, kind(env)) <= solution.value + 1e-9
    policy = meta.FullDeliberationPolicy(env)
    assert meta.simulate(env, policy, 3, seed=1) == pytest.approx([sum(stepped(env, policy, s)) for s in (1, 2, 3)])


def pandora(seed, n):
    rng = np.random.default_rng(seed)
    prizes = [dict(zip(rng.permutation(100)[:3].tolist(), rng.dirichlet([2] * 3), strict=True)) for _ in range(n)]
    takes = {f"take {i}": {"payoff": {i: {v: v for v in box}}, "after": [f"open {i}"]} for i, box in enumerate(prizes)}
    tests = {f"open {i}": {"about": i, "cost": rng.uniform(1, 15)} for i in range(n)}
    return {"unknowns": dict(enumerate(prizes)), "tests": tests, "decisions": takes | {"nothing": {"payoff": 0}}}


@pytest.mark.parametrize("seed", range(4))
def test_pandoras_boxes_against_weitzmans_rule(seed):
    from scipy.optimize import brentq

    problem = pandora(seed, 6)
    boxes = zip(problem["unknowns"].values(), (test["cost"] for test in problem["tests"].values()), strict=True)
    indexed = [
        (brentq(lambda z, b=b, c=c: sum(p * max(v - z, 0) for v, p in b.items()) - c, -99, 99), b, c) for b, c in boxes
    ]

    def value(rest, best):
        if not rest or best >= rest[0][0]:
            return best
        return sum(p * value(rest[1:], max(best, v)) for v, p in rest[0][1].items()) - rest[0][2]

    expected = value(sorted(indexed, key=lambda each: -each[0]), 0)
    assert meta.solve(DecisionEnv(problem)).value == pytest.approx(expected, abs=1e-9)


def test_the_wildcatter(capsys):
    env = gym.make(DECISION, problem=write(WILDCATTER))
    check_env(env.unwrapped, skip_render_check=True)
    assert meta.features(env, {}, 0) == pytest.approx((12.5, 35, 35, 20))
    assert meta.advise(env, {"seismic": "closed"}) == (None, "drill", pytest.approx(87.5))
    env.reset(options={"belief": {"seismic": "none"}})
    assert env.unwrapped.problem.belief(env.unwrapped.encode()).tolist() == [1, 0, 0]
    assert env.step(1)[4]["decision"] == "leave"
    solved = said(capsys, "solve", "problem.yaml")
    for line in ("Optimum 22.5", "(drill) 20", "knowledge 55", "seismic 10 12.5 1 2.5", "none (41%): decide leave"):
        assert line in solved
    assert said(capsys, "advise", "problem.yaml").startswith("Test seismic.")
    assert said(capsys, "advise", "problem.yaml", "seismic=open") == "Decide drill, for an expected 32.8571.\n"


@pytest.mark.parametrize("task", ["rl_lightning/Stopping-v0", "rl_lightning/Bandit-v0", "rl_lightning/Mouselab-v0"])
def test_the_commands_take_the_other_tasks(task, capsys):
    settings = {"preset": "small"} if "Mouse" in task else {"max_samples": 5}
    optimum, given = meta.solve(gym.make(task, **settings)).value, (task, f"--env_kwargs={settings}")
    assert f"Optimum {optimum:.6g}" in said(capsys, "solve", *given)
    assert f"Optimal {optimum:.6g} exact" in said(capsys, "compare", *given)
    assert said(capsys, "advise", *given).startswith(("Test", "Decide"))


NAMES = """
unknowns:
  on: {yes: 25%, no: 1/4, 1: 0.25, 010: 2.5e-1}
tests:
  1.10: {about: on, cost: 0}
  "[b]a=b": {about: on, cost: 1, after: [1.10]}
decisions:
  off: {payoff: {on: {yes: 4, no: -4, 1: 8, 010: -8}}}
  null: {payoff: 0}
"""


def test_names_stay_as_they_are_written_in_a_file_and_in_a_config(capsys):
    solved = said(capsys, "solve", write(NAMES))
    for line in ("yes (25%): decide off", "no (25%): decide null", "1 (25%)", "010 (25%)", "test 1.10", "[b]a=b 1"):
        assert line in solved
    assert said(capsys, "advise", "problem.yaml", "[b]a=b=1", "1.10=1").startswith("Decide off")
    nested = NAMES.replace("\n", "\n        ")
    write(
        f"model:\n  class_path: BMPS\n  init_args:\n    env: {DECISION}\n    env_kwargs:\n      problem:{nested}",
        "c.yaml",
    )
    main(["fit", "--config=c.yaml", *(f"--model.{name}={value}" for name, value in BRIEF.items())])
    main(["fit", "--config=lightning_logs/version_0/config.yaml"])
    main(["fit", "--config=lightning_logs/version_0/config.yaml", f"--model.env_kwargs.problem={NAMES}"])
    for agent in (rl.load(f"lightning_logs/version_{i}/checkpoints/last.ckpt") for i in (1, 2)):
        assert agent.policy.problem == agent.simulator.problem == DecisionEnv("problem.yaml").problem


def misspelt(oill="dry"):
    return 0


def failing(oil):
    return {}[oil]


def blind(oil, oils=2):
    return oils * (oil == 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("none: 0.1,", "flat: 0.1,", "line 8: .* none, open, closed, flat, and no row with all"),
        ("payoff: 0", f"payoff: {__name__}.blind", "line 16: .* same for every value of oil. It was given ..dry"),
    ],
)
def test_what_may_be_a_mistake_gets_a_warning(old, new, message, caplog):
    DecisionEnv(write(WILDCATTER))
    assert not caplog.text
    DecisionEnv(write(WILDCATTER.replace(old, new)))
    assert re.search(message, caplog.text)


def test_weights_carry_over_to_an_edited_problem_and_other_policies_are_refused():
    agent, solution = fit(rl.BMPS(DECISION, **BRIEF)), meta.solve(DecisionEnv())
    dear = DecisionEnv(write(WILDCATTER.replace("cost: 10", "cost: 100")))
    reordered = DecisionEnv(write(WILDCATTER.replace("none: 0.6, open: 0.3", "open: 0.3, none: 0.6")))
    for given in (agent, saved(agent)):
        assert [meta.exact_value(env, given) for env in (dear, reordered)] == pytest.approx([20, 22.5])
    with pytest.raises(rl.SettingError, match="another problem"):
        meta.exact_value(dear, solution)
    with pytest.raises(rl.SettingError, match="seismic=none.*seismic=open"):
        meta.exact_value(reordered, rl.DQN(DECISION))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("wet: 0.3,", "wet: 0.4,", "line 3: unknowns.oil has probabilities that sum to 1.1"),
        ("open: 0.4, closed: 0.5", "open: 0.4, closed: 0.4", "line 11: tests.seismic.outcomes.soaking .* 0.9"),
        ("open: 0.4, closed: 0.5", "opne: 0.4, closed: 0.5", "line 11: .*opne is open in another row"),
        ("none: 0.1, open: 0.4", "None: 0.1, Open: 0.4", "line 11: .*None is none in another row"),
        ("none: 0.1,", "onne: 0.1,", "line 11: .*onne is none in another row"),
        ("payoff: 0", "payoff: [-1,400]", "line 16: .* several numbers"),
        ("cost: 10", "cost: 5%", "line 7: .* must be a number"),
        ("payoff: 0", "payoff: a.b:c", "line 16: .* Write a.b.c"),
        ("payoff: 0", f"payoff: {__name__}.misspelt", "line 16: .* function of oill.* Did you mean oil"),
        ("payoff: 0", f"payoff: {__name__}.failing", "line 16: .* raises KeyError.'dry'. for .'oil': 'dry'"),
        ("about: oil", "about: oyl", "line 6: tests.seismic.about names 'oyl'.* Did you mean oil"),
        ("      wet: ", "      damp: ", "line 10: tests.seismic.outcomes.damp is not among dry, wet, soaking"),
        ("cost: 10", "cots: 10", "line 7: .* Did you mean cost"),
        ("cost: 10", "cost: -1", "line 7: tests.seismic.cost must be a number from 0"),
        ("cost: 10", "cost: 1,000", "line 7: .* thousands"),
        ("cost: 10", "cost: 10\n    repeats: 1.5", "line 8: .* whole"),
        ("cost: 10", "cost: 10\n    repeats: 1e9", "at most 500 repeats"),
        (
            "cost: 10",
            "cost: 10\n    after: seismic",
            "line 8: tests.seismic.after makes a circle: seismic after seismic",
        ),
        ("cost: 10", "cost: 10\n    cost: 11", "line 8: cost is given twice"),
        (", soaking: 200", "", "line 14: decisions.drill.payoff.oil has no entry soaking"),
        ("soaking: 200", "soaking: 1,200", "line 14: .*200 is not among"),
        ("payoff: 0", "payoff: .nan", "line 16: .* must be a number"),
        ("payoff: 0", "payoff:", "line 16: .* must be a number"),
        ("payoff: 0", "payoff: nowhere.f", "line 16: .* Cannot import"),
        ("payoff: 0", "payoff: math.isqrt", "line 16: .* function of n"),
        (
            "{oil: {dry: -70, wet: 50, soaking: 200}}\n  leave:",
            "1\n    after: seismic\n  leave:\n    after: seismic",
            "without `after`",
        ),
        ("unknowns:", "format_version: 2\nunknowns:", "this release reads 1"),
        ("unknowns:", "unknowns:\n  a: {given: a, probabilities: {x: {x: 1}}}", "line 3: .* circle: a given a"),
        ("  leave:", '  "\\e[2J":', "control character"),
        (WILDCATTER, "", "must be a mapping"),
        (WILDCATTER, "[" * 1000, "32 levels"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_are_refused_with_their_place(old, new, message):
    with pytest.raises(rl.SettingError, match=f"problem.yaml.*{message}"):
        DecisionEnv(write(WILDCATTER.replace(old, new)))


@pytest.mark.parametrize(
    ("seen", "message"),
    [
        ({"gauge nose": "present"}, "Did you mean gauge noise"),
        ({"gauge noise": "loud"}, "among present, absent"),
        ({"gauge noise": ["present"] * 2}, "that often"),
    ],
)
def test_outcomes_that_cannot_be(seen, message):
    with pytest.raises(rl.SettingError, match=message):
        meta.advise(DecisionEnv("gearbox"), seen)


def test_the_tree_is_printed_where_the_output_is_ascii():
    output = python("-m", "rl_lightning", "metareasoning", "solve", "wildcatter", env={"PYTHONIOENCODING": "ascii"})
    assert "closed (24%): decide drill" in output


def test_advice_names_a_missing_test_and_takes_one_problem(capsys):
    with pytest.raises(rl.SettingError, match="before interview third"):
        meta.advise(DecisionEnv("hiring"), {"try third": "fair"})
    with pytest.raises(SystemExit):
        main(["metareasoning", "advise", "hiring", "--env_kwargs={problem: gearbox}"])
    assert "given twice" in capsys.readouterr().err


def test_a_large_problem_is_refused_at_once_and_compared_without_its_optimum(capsys):
    write(yaml.safe_dump(yaml.safe_load(str(pandora(0, 14)).replace("np.float64(", "").replace(")", ""))))
    with pytest.raises(rl.SettingError, match=r"about 2.7e\+08 beliefs.* BMPS"):
        meta.solve(DecisionEnv("problem.yaml"))
    assert re.search("optimum is left out.*Meta-greedy", said(capsys, "compare", "problem.yaml", "--episodes=50"), re.S)


def test_a_long_chain_of_tests_is_small():
    tests = {i: {"about": "x", "cost": 0.001, "after": [i - 1] * (i > 0)} for i in range(40)}
    decisions = {"bet": {"payoff": {"x": {"a": 1, "b": -1}}, "after": [39]}, "pass": {"payoff": 0}}
    solution = meta.solve(
        DecisionEnv({"unknowns": {"x": {"a": 0.5, "b": 0.5}}, "tests": tests, "decisions": decisions})
    )
    assert (solution.value, solution.n_beliefs) == (pytest.approx(0.5 - 0.001 - 0.5 * 0.039), 81)


def test_sampled_perfect_information_is_close_to_the_exact(monkeypatch):
    exact = meta.features(DecisionEnv("takeover"), {"audit staff": "weak"}, 0)
    monkeypatch.setattr(inference, "EXACT_STATES", 1)
    assert not (env := DecisionEnv("takeover")).problem.exact_information
    assert meta.features(env, {"audit staff": "weak"}, 0) == pytest.approx(exact, rel=0.1)


def profit(oil):
    return {"dry": -70, "wet": 50, "soaking": 200}[oil]


def test_a_checkpoint_holds_its_problem_and_runs_no_function_without_trust(capsys):
    text = re.sub("payoff: {.*", f"payoff: {__name__}.profit", WILDCATTER)
    path = saved(fit(rl.BMPS(DECISION, env_kwargs={"problem": write(text)}, **BRIEF)))
    with pytest.raises(rl.CheckpointError, match="trust"):
        rl.load(path).evaluate(1)
    assert "agent.ckpt 22.5 exact 100.0%" in said(capsys, "compare", "problem.yaml", "--ckpt_path", str(path))
    Path("problem.yaml").unlink()
    assert rl.load(path).act(np.zeros(3, int)) == 0
    assert said(capsys, "advise", "wildcatter", f"--ckpt_path={path}", "seismic=none").startswith("Decide leave")


def test_bmps_sees_further_than_the_meta_greedy_policy():
    env = DecisionEnv("hiring")
    agent, optimum = fit(rl.BMPS(DECISION, env_kwargs={"problem": "hiring"}, **BRIEF)), meta.solve(env).value
    assert meta.exact_value(env, meta.MetaGreedyPolicy(env)) < 0.85 * optimum < meta.exact_value(env, agent)
    meta.write_rollouts("rollouts.csv", env, agent, instances=5, repeats=1)
    table = meta.read_rollouts("rollouts.csv")
    assert (table.return_to_go.diff(-1) + table.cost)[table.is_stop == 0].abs().max() < 1e-9


@pytest.mark.parametrize("cls", [rl.DQN, rl.DAgger])
def test_networks_learn_a_users_problem(cls):
    problem = write(WILDCATTER.replace("cost: 10", "cost: 1").replace("cost: 1", "cost: 1\n    repeats: 2"))
    own = (
        {"expert": meta.OptimalExpert(problem=problem)}
        if cls is rl.DAgger
        else {"learning_starts": 100, "train_freq": 1, "target_update_interval": 100}
    )
    agent = cls(
        DECISION,
        env_kwargs={"problem": problem},
        n_envs=4,
        total_timesteps=2000,
        learning_rate=0.02,
        eval_episodes=0,
        **own,
    )
    assert meta.exact_value(DecisionEnv(problem), fit(agent)) > 31


class Door(Problem):
    """Knocking shows which of two doors has the prize."""

    sizes, costs, stop, horizon, n_draws = np.array([3]), np.array([0.1]), 1, 1, 1

    def made(self, beliefs):
        return np.minimum(beliefs, 1)

    def computable(self, beliefs):
        return beliefs == 0

    def stop_value(self, beliefs):
        return np.where(beliefs[:, 0], 1.0, 0.5)

    def chances(self, beliefs, actions):
        return np.full((len(beliefs), 2), 0.5)

    def after(self, beliefs, actions, outcomes):
        return outcomes[:, None] + 1


def test_a_subclass_of_the_interface_gets_every_tool():
    env, agent = BeliefEnv(Door()), fit(rl.BMPS(lambda: BeliefEnv(Door()), **BRIEF))
    policies = meta.solve(env), meta.BlinkeredPolicy(env), meta.MetaGreedyPolicy(env), agent
    assert [meta.exact_value(env, policy) for policy in policies] == pytest.approx([0.9] * 4)
    assert meta.policy_tree(env, agent).splitlines()[1] == "├─ 0 (50%): decide stop, for an expected 1"
