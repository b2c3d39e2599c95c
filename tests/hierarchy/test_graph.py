import itertools
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch

import rl_lightning as rl
from rl_lightning.cli import main
from rl_lightning.envs import MiniGridPlanes
from rl_lightning.hierarchy import causal_graph
from rl_lightning.networks.grids import CellValues
from tests.helpers import assert_same, fit, saved, weights
from tests.hierarchy.test_agents import PUZZLE, SMALL, Coin


def chain(*gems):
    return {(f"gem_{a}", f"gem_{b}") for a, b in itertools.pairwise(gems)}


class Blind(gym.Env):
    """Hides all of a game but its observations, and shuffles its actions."""

    def __init__(self, **settings):
        env = gym.make(PUZZLE, **settings)
        self.observation_space, self.action_space = env.observation_space, gym.spaces.Discrete(4, start=5)
        self.layout, self.reset = env.unwrapped.layout, env.reset
        self.step = lambda action: env.step((2, 0, 3, 1)[action - 5])


@pytest.mark.parametrize(
    ("level", "failure", "edges"),
    [
        ("diamonds2", 0.1, chain(1, 2, 3) | chain(4, 5, 6)),
        ("diamonds3", 0, chain(1, 3, 4) | chain(2, 3, 5)),
        ("strict5", 0.1, chain(1, 2, 3, 4, 5)),
        ("doors-and-key", 0, {("yellow_key", "yellow_door")}),
    ],
)
def test_the_true_edges_from_observations_alone(level, failure, edges):
    graph = causal_graph(Blind(level=level, failure_probability=failure), steps=4000)
    assert graph.edges == set(graph.to_networkx().edges) == edges
    for finding in map(graph.evidence.get, edges):
        assert finding.present[0] == 0 < finding.present[1]
        assert finding.gone[0] > 0.7 * finding.gone[1]


def test_an_implied_edge_is_left_out_and_an_untested_one_is_unknown():
    graph = causal_graph(gym.make(PUZZLE, level="1.2.3\n..P.G\n", max_steps=40), steps=2000)
    assert graph.edges == chain(1, 2, 3)
    assert [graph.evidence[pair].verdict for pair in [("gem_1", "gem_3"), ("gem_3", "gem_1")]] == [
        "implied",
        "independent",
    ]
    graph = causal_graph(gym.make(PUZZLE, level="P12G\n", max_steps=40), steps=2000)  # gem 2 lies behind gem 1
    assert (graph.edges, ("gem_1", "gem_2") in graph.unknown) == (set(), True)
    assert "Unknown: whether gem_2 waits for gem_1" in str(graph)
    assert len(causal_graph(gym.make(PUZZLE, level="strict5"), steps=1).unknown) == 7 * 6


def test_failures_that_no_object_explains_are_reported():
    assert not causal_graph(gym.make(PUZZLE, level="diamonds4", failure_probability=0.1), steps=2000).unexplained
    graph = causal_graph(gym.make(PUZZLE, level="P.1\n..G\n", failure_probability=0.7), steps=2000)
    successes, tries = graph.unexplained["gem_1", "taken"]
    assert successes / tries == pytest.approx(0.3, abs=0.1)
    assert "Unexplained: gem_1 was taken in only" in str(graph)


def test_what_it_cannot_work_on_is_refused():
    with pytest.raises(rl.SettingError, match="planes"):
        causal_graph("CartPole-v1")
    (env := Blind()).layout = {"planes": ["player", "gem"]}
    with pytest.raises(rl.SettingError, match="a name of its own"):
        causal_graph(env)
    with pytest.raises(rl.SettingError, match="hierarchy"):
        causal_graph(Coin, rl.DQN(Coin))
    with pytest.raises(rl.SettingError, match="The agent|space"):
        causal_graph(PUZZLE, rl.Teleporter(Coin))


def test_the_graph_leads_training_along_a_chain_and_the_command_finds_it_with_the_mover(capsys):
    game = {"level": "3.P.1\n2...G\n", "max_steps": 30}
    settings = {"n_envs": 16, "learning_starts": 200, "learning_rate": 3e-3, "batch_size": 32, "eval_episodes": 0}
    agent = fit(rl.Teleporter(PUZZLE, env_kwargs=game, total_timesteps=12_000, graph_probability=1, **settings))
    assert agent.graph.edges == chain(1, 2, 3)
    assert agent.evaluate(20, deterministic=False)["success"] > 0.7
    main(["causal-graph", f"--ckpt_path={saved(agent)}", "--steps=1500", "--output=graph.svg"])
    assert "gem_2 → gem_3: taken in 0 of" in capsys.readouterr().out
    assert "gem_3" in Path("graph.svg").read_text()


def test_a_run_that_follows_the_graph_resumes_exactly(monkeypatch):
    monkeypatch.setattr("rl_lightning.hierarchy.teleporter._DIGEST_TIMESTEPS", 50)

    def make():
        L.seed_everything(0, verbose=False)
        return rl.MetaTeleporter(PUZZLE, graph_probability=(1, 0.5), **SMALL)

    resumed, unbroken = fit(make(), saved(fit(make(), max_steps=31))), fit(make())
    assert_same(weights(resumed), weights(unbroken))
    np.testing.assert_equal(resumed.evidence.state_dict(), unbroken.evidence.state_dict())


def test_value_iteration_goes_round_a_wall():
    board = torch.zeros(1, 3, 3, 3)
    board[0, 0, 1, 0] = board[0, 1, :2, 1] = board[0, 2, 0, 2] = 1
    network = rl.networks.ValueIteration(gym.spaces.Box(0, 1, (3, 3, 3)))
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.zero_()
        network.nearness.content.weight[0, 1], network.nearness.discount.weight[0, 0] = 1, -10
        values, step = network(board).view(3, 3, 3)[-1], torch.sigmoid(torch.tensor(2.0)).item()
    assert values[:, 1].tolist() == pytest.approx([step**6, step**5, step**4])


def test_a_tier_that_plans_learns_whether_a_wall_cuts_the_goal_off():
    def boards(rng, n):
        planes, (wall, player, goal) = torch.zeros(n, 3, 1, 12), np.argsort(rng.random((12, n)), 0)[:3]
        planes[range(n), 0, 0, player] = planes[range(n), 1, 0, wall] = planes[range(n), 2, 0, goal] = 1
        return planes, goal, torch.tensor((player < wall) == (goal < wall)).float()

    def error(iterations):
        torch.manual_seed(0)
        network, rng = CellValues(gym.spaces.Box(0, 1, (3, 1, 12)), iterations=iterations), np.random.default_rng(0)
        optimizer = torch.optim.Adam(network.parameters(), 0.01)
        for _ in range(100):
            planes, goal, reachable = boards(rng, 32)
            optimizer.zero_grad()
            (network(planes)[range(32), goal] - reachable).square().mean().backward()
            optimizer.step()
        planes, goal, reachable = boards(rng, 500)
        return ((network(planes)[range(500), goal] > 0.5) != reachable).float().mean()

    assert error(11) < error(0) / 2


def test_tier_iterations_are_kept_and_need_the_default_tiers():
    agent = saved(fit(rl.Teleporter(PUZZLE, **SMALL, tier_iterations=3)))
    assert rl.load(agent).policy.tiers[0].nearness.iterations == 3
    with pytest.raises(rl.SettingError, match="default tiers"):
        rl.Teleporter(PUZZLE, tier_iterations=3, tier_network=rl.networks.MLP)


def test_minigrid_as_planes():
    pytest.importorskip("minigrid")
    env, rng = MiniGridPlanes(gym.make("MiniGrid-DoorKey-5x5-v0"), colors=["yellow"]), np.random.default_rng(0)
    names, grid, seen = env.layout["planes"], env.unwrapped, set()
    for step in range(1500):
        board = env.step(rng.integers(6))[0] if step % 250 else env.reset(seed=step)[0]
        planes = dict(zip(names, board, strict=True))
        assert np.argwhere(planes["player"]).tolist() == [list(grid.agent_pos[::-1])]
        assert board[1 + grid.agent_dir].sum() == planes["yellow_key"].sum() + planes["yellow_carried_key"].sum() == 1
        assert (planes["wall"] == (grid.grid.encode()[..., 0].T == 2)).all()
        seen |= {name for name in names if planes[name].any()}
    assert {"yellow_locked_door", "yellow_open_door", "yellow_carried_key"} <= seen
    graph = causal_graph(MiniGridPlanes(gym.make("MiniGrid-DoorKey-6x6-v0")), steps=4000)
    assert graph.edges == {("key", "locked_door")}
    assert graph.evidence["locked_door", "open_door"].verdict == "apart"
    with pytest.raises(rl.SettingError, match="not among"):
        MiniGridPlanes(env.env, objects=["wall"]).reset()


@pytest.mark.parametrize("cls", [rl.Teleporter, rl.MetaTeleporter, rl.Counterfactual])
def test_each_hierarchy_trains_on_minigrid_and_resumes_exactly(cls):
    pytest.importorskip("minigrid")

    def make():
        L.seed_everything(0, verbose=False)
        return cls("MiniGrid-DoorKey-5x5-v0", wrappers=[MiniGridPlanes], **SMALL | {"env_kwargs": {"max_steps": 20}})

    unbroken = fit(make())
    assert all(len(learner.memory) for learner in unbroken.learners)
    assert_same(weights(fit(make(), saved(fit(make(), max_steps=31)))), weights(unbroken))
