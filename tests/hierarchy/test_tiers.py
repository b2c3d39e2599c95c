"""Known answers for what each tier stores, with scripted targets and moves."""

import numpy as np
import pytest
import torch

import rl_lightning as rl
from rl_lightning.hierarchy.counterfactual import among_best, edit_scores
from rl_lightning.networks import CenteredView


def scripted(cls, board, cells, moves, abandon=0.0, vectorization_mode="sync", **env_kwargs):
    """Plays the moves. Whenever a tier decides, it takes the next of its cells."""
    kwargs = {"level": board.replace(" ", "\n") + "\n", **env_kwargs}
    settings = {"gamma": 0.98, "abandon_probability": abandon, "vectorization_mode": vectorization_mode}
    agent = cls("rl_lightning/Puzzle-v0", env_kwargs=kwargs, **settings)
    cells, actions = [list(own) for own in cells], iter(moves)

    def decide(boards, targets, *args):
        for tier in np.flatnonzero(targets[:, 0] < 0):
            targets[tier] = cells[tier].pop(0)

    agent.policy.decide = decide
    agent.policy.move = lambda *args: np.array(["RDLU".index(next(actions))])
    agent.collect(len(moves))
    return agent


def stored(memory):
    steps = memory.latest(100) if memory.count else None
    return (
        [] if steps is None else [(round(float(r), 2), t) for r, t in zip(steps.reward, steps.terminated, strict=True)]
    )


@pytest.mark.parametrize(
    ("board", "cell", "moves", "options", "target"),
    [
        ("P....G", 1, "R", {}, 0.44),
        ("P....G", 3, "RLRRR", {}, 0.44),  # one discount, however long it takes
        ("P....G", 0, "L", {}, 0.44),
        ("P....G", 3, "R", {"abandon": 1.0}, 0.34),
        ("P....G", 3, "RR", {"max_steps": 2}, 0.34),  # a time limit is not terminal either
        (".PG...", 4, "R", {}, 1),
        (".PM..G", 4, "R", {}, -1),
    ],
)
def test_the_teleporters_targets(board, cell, moves, options, target, monkeypatch):
    agent = scripted(rl.Teleporter, board, [[cell]], moves, **options)
    (tier,) = agent.tiers
    assert len(tier.memory) == 1
    monkeypatch.setattr(tier.target, "forward", lambda boards: torch.full((len(boards), 6), 0.5))
    monkeypatch.setattr("rl_lightning.hierarchy.tiers.q_learning_loss", lambda q, action, y: (y, None))
    batch = tier.memory.sample(tier.batch_size, agent.rng, tier.gamma).to(agent.device)
    assert tier.loss(batch).tolist() == pytest.approx([target] * 64)


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_arrival_is_judged_before_the_restart(mode):
    agent = scripted(rl.Teleporter, "PG", [[0, 1]], "RR", vectorization_mode=mode)
    assert stored(agent.memory) == [(0, True), (1, True)]  # the mover never sees the game's reward


def test_meta_reaching_the_near_target_only():
    agent = scripted(rl.MetaTeleporter, "P....G", [[4], [1]], "R")
    assert stored(agent.memory) == [(1, True)]
    assert stored(agent.middle_memory) == [(-0.05, False)]
    assert stored(agent.top_memory) == []
    assert agent.decisions.cell[:, 0].tolist() == [4, -1]


def test_meta_crossing_the_far_target():
    agent = scripted(rl.MetaTeleporter, "P....G", [[2], [4]], "RR")
    assert stored(agent.memory) == [(0, False), (0, False)]
    assert stored(agent.middle_memory) == [(1, True)]
    assert stored(agent.top_memory) == [(-0.05, False)]
    assert agent.decisions.cell[:, 0].tolist() == [-1, -1]


def test_each_learner_sees_its_own_target_and_the_board_of_its_decision():
    agent = scripted(rl.MetaTeleporter, "P....G", [[4], [2, 3]], "RRR")
    for memory, players, targets in ((agent.memory, [0, 1, 2], [2, 2, 3]), (agent.middle_memory, [0, 2], [4, 4])):
        steps = memory.latest(9)
        assert steps.observation[:, 0, 0].argmax(-1).tolist() == players
        assert steps.observation[:, -1, 0].argmax(-1).tolist() == targets
        np.testing.assert_array_equal(steps.next_observation[:, -1], steps.observation[:, -1])


def test_a_win_does_not_pay_the_middle_tier():
    agent = scripted(rl.MetaTeleporter, "..PG", [[0], [1]], "R")
    assert (stored(agent.top_memory), stored(agent.middle_memory)) == ([(1, True)], [(-0.15, True)])


@pytest.mark.parametrize(("steps", "probability"), [(0, 0.05), (500, 0.025), (1000, 0.0125), (5000, 0.0125)])
def test_abandonment_falls_to_a_quarter(steps, probability):
    agent = rl.MetaTeleporter("rl_lightning/Puzzle-v0", abandon_decay_timesteps=1000)
    agent.num_timesteps = steps
    assert 0.05 * agent.abandon_factor == pytest.approx(probability)
    top, middle = agent.policy.ended(np.zeros((2, 400_000), bool), agent.rng, agent.abandon_factor)
    assert (top.mean(), middle[~top].mean()) == pytest.approx((probability / 5, probability), rel=0.1)
    assert middle[top].all()


def test_the_five_scores():
    values, rng = (np.array([[0, 0.5, 1]]), np.array([[0.4, 0, 0]])), np.random.default_rng(0)
    kinds = ("easy", "balanced", "easy_relevant", "balanced_relevant", "relevant")
    assert [among_best(edit_scores(kind, *values), np.ones((1, 3), bool), 1, rng)[0] for kind in kinds] == [
        2,
        1,
        0,
        0,
        0,
    ]
    assert edit_scores("balanced_relevant", *values)[0] == pytest.approx([0.590, 0.107, 0.080], abs=1e-3)


@pytest.mark.parametrize(("top_n", "chosen"), [(2, [2, 3]), (9, [0, 2, 3])])
def test_each_board_draws_its_own_rank_among_legal_cells(top_n, chosen):
    scores, legal = np.tile(np.arange(5.0), (3000, 1)), np.tile(np.array([1, 0, 1, 1, 0], bool), (3000, 1))
    cells, counts = np.unique(among_best(scores, legal, top_n, np.random.default_rng(0)), return_counts=True)
    assert cells.tolist() == chosen
    assert counts == pytest.approx(3000 / len(chosen), rel=0.1)


def test_the_view_is_centred_on_the_player():
    board = torch.zeros(1, 2, 2, 4)
    board[0, 0, 0, 1], board[0, 1] = 1, torch.arange(1.0, 9).view(2, 4)
    space = rl.envs.PuzzleEnv("P..G\n....").observation_space
    assert CenteredView(space, size=3)(board).tolist() == [[0, 0, 0, 1, 2, 3, 5, 6, 7]]
    assert CenteredView(space)(board).sum() == 36
