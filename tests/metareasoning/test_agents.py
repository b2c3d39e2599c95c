import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch

import rl_lightning as rl
from rl_lightning import metareasoning as meta
from rl_lightning.envs import BanditEnv, MouselabEnv, SearchEnv
from rl_lightning.metareasoning.policies import THETA
from rl_lightning.metareasoning.simulation import follow
from rl_lightning.ranks import Ranks
from tests.helpers import fit, saved

MOUSELAB, SMALL = "rl_lightning/Mouselab-v0", {"preset": "small", "cost": 0.1}
BRIEF = {"env_kwargs": SMALL, "n_instances": 300, "rescoring_instances": 1000, "eval_episodes": 0}
COSTS = [[8, 1, 2, 3, 2], [8, 8, 6, 1, 1], [3, 4, 6, 5, 3], [2, 7, 7, 1, 2], [5, 4, 8, 5, 4]]


def stepped(env, policy, seed):
    (observation, info), rewards, over = env.reset(seed=seed), [], False
    while not over:
        observation, reward, over, _, info = env.step(policy.act(observation, action_mask=info["action_mask"]))
        rewards.append(reward)
    return rewards


@pytest.mark.parametrize(
    "env", [MouselabEnv("skew", 0.1, true_payoff=True, start_beliefs=[{}, {1: 7}]), BanditEnv(3, 0.002)]
)
def test_simulation_plays_the_environments_episodes(env):
    policy = meta.BMPSPolicy(env, (0.3, 0.5, 0.2, 2))
    assert meta.simulate(env, policy, 30, seed=7) == pytest.approx([sum(stepped(env, policy, s)) for s in range(7, 37)])


def test_simulation_agrees_with_the_exact_value():
    returns = meta.simulate(env := MouselabEnv("312-const"), meta.MetaGreedyPolicy(env), 20_000)
    assert returns.mean() == pytest.approx(8.112647, abs=3 * returns.std() / 20_000**0.5)


def test_q_error_against_a_known_answer():
    env = MouselabEnv(cost=0.25, branching=[1], priors=[[(-1, 0.5), (1, 0.5)]])
    assert meta.q_error(env, (1, 1, 0, 0, 1), episodes=10) == {"sum": 0, "mean": 0}  # it stops at once
    # It values the click at 0.25 and gets ±1 − 0.25, which misses by 0.5 or 1.5. Stopping is always valued rightly.
    assert meta.q_error(env, (-1, 0, 0, 0, 1), episodes=4000)["mean"] == pytest.approx(0.625, rel=0.05)
    assert meta.q_error(env, (1, 1, 0, 0, 1), epsilon=1)["sum"] == pytest.approx(500, rel=0.15)


def test_preference_policy_is_a_softmax_over_legal_actions():
    env = MouselabEnv("small", 0.1)
    policy = meta.PreferencePolicy(env, temperature=2, depth=1, path_mean=0.5, path_std=2, stop_bias=4)
    belief, spread = env.problem.belief({1: 2, 2: 1}), 2.5**0.5
    scores = np.array([2 + 1 + 2 * spread, 1 + 2 * 5**0.5, *[2 + 2 * 5**0.5] * 2, 4 + 3])
    assert policy.scores(belief[None])[0, 3:] == pytest.approx(scores)
    shares = np.bincount(policy.act(np.tile(belief, (20_000, 1)), deterministic=False)) / 20_000
    assert shares == pytest.approx([0, 0, 0, *np.exp(scores / 2) / np.exp(scores / 2).sum()], abs=0.01)


def test_an_exact_value_averages_over_the_start_beliefs():
    env = MouselabEnv(**SMALL, start_beliefs=[{}, {1: 2}, {1: -2}])
    each = [meta.exact_value(env, meta.MetaGreedyPolicy(env), start) for start in ({}, {1: 2}, {1: -2})]
    assert meta.exact_value(env, meta.MetaGreedyPolicy(env)) == pytest.approx(np.mean(each))


def test_the_exact_objective_keeps_the_best_and_doubts_a_sample(monkeypatch):
    settings = {"n_candidates": 14, "local_candidates": 4, "objective": "exact_return", **BRIEF}
    agent, env = fit(rl.BMPS(MOUSELAB, **settings)), MouselabEnv(**SMALL)
    assert meta.exact_value(env, agent) == pytest.approx(max(score for _, score in agent.candidates))
    monkeypatch.setattr("rl_lightning.metareasoning.bmps._EXACT_BELIEFS", 1)
    for point, bound in fit(rl.BMPS(MOUSELAB, **settings)).candidates:
        exact = meta.exact_value(env, meta.MaxQPolicy(env, [agent.weights_at(point)[name] for name in THETA]))
        assert exact - 1 < bound < exact


def test_ranks_share_the_choices_of_an_exact_value():
    env, together, table = MouselabEnv(**SMALL), threading.Barrier(3, timeout=60), [None] * 3

    class Threads(Ranks):
        def gather(self, value):
            table[self.rank] = value
            together.wait()
            values = list(table)
            together.wait()
            return values

    def value_and_choices(ranks):
        policy, counts = meta.MetaGreedyPolicy(env), []
        choose = policy.choose
        policy.choose = lambda beliefs, *rest: counts.append(len(beliefs)) or choose(beliefs, *rest)
        return follow(policy.problem, policy, env.start_beliefs, ranks=ranks).value, sum(counts)

    value, choices = value_and_choices(None)
    with ThreadPoolExecutor(3) as pool:
        values, shares = zip(*pool.map(value_and_choices, [Threads(rank, 3) for rank in range(3)]), strict=True)
    assert values == (value,) * 3
    assert sum(shares) == choices
    assert min(shares) > 0


def test_q_error_as_the_objective():
    agent = fit(rl.BMPS(MOUSELAB, n_candidates=12, objective="q_error", **BRIEF))
    thetas = [[agent.weights_at(point)[name] for name in THETA] for point, _ in agent.candidates]
    kept, *errors = (meta.q_error(MouselabEnv(**SMALL), theta, 3000)["sum"] for theta in (agent.theta, *thetas))
    assert kept <= 1.05 * min(errors) < max(errors)


def test_bmps_comes_close_to_the_optimum():
    agent = fit(rl.BMPS(MOUSELAB, n_candidates=14, **BRIEF))
    assert len(agent.candidates) == agent.trainer.global_step == 14
    cost, *gains, one = agent.theta
    assert (sum(gains), one) == pytest.approx((1, 1))
    assert 1 <= cost <= 6
    assert meta.exact_value(MouselabEnv(**SMALL), saved(agent)) > 0.93 * 1.642187


def test_search_over_preference_policies_keeps_its_best():
    settings = {"policy_class": "preference", "path_features": True, "rescored_candidates": 1}
    agent = fit(rl.BMPS(MOUSELAB, n_candidates=12, **BRIEF, **settings))
    point, _ = max(reversed(agent.candidates), key=lambda each: each[1])
    assert rl.load(saved(agent)).policy.weights == pytest.approx({"cost": 0, "stop_value": 0} | agent.weights_at(point))
    assert len(point) == 8


def test_fast_evaluation_equals_stepping():
    agent = rl.BMPS(MOUSELAB, **BRIEF)
    assert agent.evaluate(20, seed=3)["returns"] == pytest.approx(agent.evaluate(20, seed=3, trace=True)["returns"])


def test_acts_without_its_environment_and_refuses_another_on_resuming():
    path = saved(agent := fit(rl.BMPS(lambda **kwargs: MouselabEnv(**kwargs), n_candidates=3, **BRIEF)))
    assert rl.load(path).policy.problem == agent.policy.problem
    with pytest.raises(rl.CheckpointError, match="another environment"):
        fit(rl.load(path, env=MOUSELAB, env_kwargs=SMALL | {"cost": 1}, n_candidates=5))
    assert len(fit(rl.load(path, env=MOUSELAB, n_candidates=5)).candidates) == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"env": "FrozenLake-v1"}, "Mouselab, Bandit or Stopping"), ({"wrappers": [gym.Wrapper]}, "wrappers")],
)
def test_refusals(settings, message):
    with pytest.raises(rl.SettingError, match=message):
        rl.BMPS(**{"env": MOUSELAB, **settings})


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (
            rl.DQN,
            {"total_timesteps": 4000, "target_update_interval": 200, "train_freq": 1, "exploration_fraction": 0.5},
        ),
        (rl.PPO, {"total_timesteps": 8000, "n_steps": 64, "n_epochs": 4, "batch_size": 128}),
        (rl.DAgger, {"total_timesteps": 2400, "learning_starts": 200}),
    ],
)
def test_general_agents_learn_to_click(cls, settings):
    env = MouselabEnv(**SMALL)
    expert = {"expert": meta.solve(env).policy} if cls is rl.DAgger else {}
    agent = fit(cls(MOUSELAB, env_kwargs=SMALL, n_envs=8, learning_rate=5e-3, eval_episodes=0, **expert, **settings))
    assert meta.exact_value(env, agent) > (0.95 if expert else 0.7) * 1.642187


@pytest.mark.parametrize(("weight", "expansions"), [(0, 16), (-1, 10), (-6, 8)])
def test_best_first_search(weight, expansions):
    env = SearchEnv(env_kwargs={"costs": COSTS})
    assert stepped(env, meta.PriorityPolicy(env, weight), 0) == [-0.01] * expansions + [-12]


def test_search_in_an_environment_that_is_not_ours():
    env = SearchEnv("CliffWalking-v1", state_attribute="s")
    assert stepped(env, meta.PriorityPolicy(env), 0)[-1] == -13


def test_the_learned_priority_is_the_posterior_mean():
    agent = fit(
        rl.LearnedSearch(SearchEnv, env_kwargs={"env_kwargs": {"costs": [[1, 5, 1]]}}, n_steps=3, total_timesteps=3)
    )
    assert agent.data == pytest.approx(np.array([[0, 2, -4.02], [-5, 1, -4.01]]))
    assert agent.policy.weights.tolist() == pytest.approx(np.linalg.solve([[26, -5], [-5, 6]], [21.05, -12.05]))


def test_the_learned_search_finds_a_weight_that_the_regression_misses():
    settings = {"env_kwargs": {"cost": 0.5, "env_kwargs": {"cheap_border": True}}}
    settings |= {"n_envs": 4, "total_timesteps": 10_000, "eval_episodes": 0}
    found, fitted = (fit(rl.LearnedSearch(SearchEnv, n_weights=n, **settings)).evaluate(30)["return"] for n in (6, 0))
    assert found > fitted + 10


@pytest.mark.parametrize("ending", ["pt2", "onnx"])
def test_an_exported_search_expands_the_same_nodes(ending):
    agent = rl.LearnedSearch(SearchEnv, env_kwargs={"env_kwargs": {"costs": COSTS}})
    agent.policy.weights[1] = -1
    run = pytest.importorskip("onnxruntime").InferenceSession if ending == "onnx" else torch.export.load
    names, env = list(rl.export(agent, f"p.{ending}", action_mask=True)), agent.source.make()
    exported, (observation, info), over = run(f"p.{ending}"), env.reset(seed=0), False
    while not over:
        inputs = [each[None] for each in (*observation.values(), info["action_mask"] > 0)]
        if ending == "onnx":
            action = exported.run(None, dict(zip(names, inputs, strict=True)))[0]
        else:
            action = exported.module()(*map(torch.from_numpy, inputs))
        assert action[0] == agent.act(observation, action_mask=info["action_mask"])
        observation, _, over, _, info = env.step(int(action[0]))
