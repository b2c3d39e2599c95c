import itertools

import gymnasium as gym
import numpy as np
import pytest

import rl_lightning as rl
from rl_lightning.envs import StateMachineEnv, Transition
from rl_lightning.imitation import LoanExpert

DOOR = {
    "states": ["shut", "open", "out"],
    "transitions": [
        Transition("knock", ["shut"], "shut", effect=lambda data, source: data.update(knocks=data["knocks"] + 1)),
        Transition("push", ["shut"], "open", guard=lambda data: data["knocks"] > 0),
        {"name": "leave", "sources": "open", "destination": "out", "reward": 5},
    ],
    "start": "shut",
    "final": ["out"],
    "initial_data": lambda rng: {"knocks": 0},
}


def test_guards_effects_rewards_and_hooks():
    calls = []
    hooks = {kind: {state: lambda _, said=(kind, state): calls.append(said) for state in ("open",)} for kind in "ab"}
    extras = {"features": lambda data: [data["knocks"]], "success": ["out"], "step_reward": -1, "illegal_reward": -2}
    env = StateMachineEnv(**DOOR, **extras, on_enter=hooks["a"], on_exit=hooks["b"])
    assert env.reset()[1]["action_mask"].tolist() == [1, 0, 0]
    steps = [env.step(action) for action in (1, 0, 1, 2)]
    assert [step[0].tolist() for step in steps] == [[1, 0, 0, 0], [1, 0, 0, 1], [0, 1, 0, 1], [0, 0, 1, 1]]
    assert [step[1:3] for step in steps] == [(-3, False), (-1, False), (-1, False), (4, True)]
    assert [(step[4]["illegal_action"], step[4]["is_success"]) for step in steps] == [(1, 0), (0, 0), (0, 0), (0, 1)]
    assert calls == [("a", "open"), ("b", "open")]
    assert env.reset()[0].tolist() == [1, 0, 0, 0]


def test_strict_raises():
    env = StateMachineEnv(**DOOR, strict=True)
    env.reset()
    with pytest.raises(rl.SettingError, match="push is illegal here: shut .knocks 0.; legal: knock"):
        env.step(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": "shutt"}, "start names the state 'shutt'.*Did you mean shut"),
        ({"on_exit": {"ajar": print}}, "on_exit names the state 'ajar'"),
        ({"states": ["shut", "open", "out", "locked"]}, "No path leads from 'shut' to 'locked'"),
        ({"states": ["shut", "open", "open"]}, "'open' is given twice"),
        ({"states": ["shut", True]}, "quote words"),
        ({"final": []}, "No transition leaves the state 'out'"),
        ({"transitions": [Transition("go", ["shut"], "away")]}, "transition go names the state 'away'"),
        ({"transitions": [{"name": "go", "source": "shut"}]}, "no field 'source'. Did you mean sources"),
        ({"transitions": [{"name": "go", "sources": "shut"}]}, "needs a destination"),
    ],
)
def test_a_wrong_declaration_is_refused(change, message):
    with pytest.raises(rl.SettingError, match=message):
        StateMachineEnv(**DOOR | change)


LOAN = gym.make("rl_lightning/Loan-v0", strict=True)


def decide(credit, debt, collateral, missing):
    env, states, total, ended = LOAN, [], 0, False
    data = {"credit": credit, "debt": debt, "collateral": collateral, "missing": missing}
    observation, info = env.reset(options={"data": data})
    assert info["action_mask"].tolist() == [1, 1, 0, 0, 0, 1]
    while not ended:
        assert observation[9:].tolist() == ([np.float32(collateral), 1] if "PropertyCheck" in states else [0, 0])
        observation, reward, ended, _, info = env.step(LoanExpert()(observation))
        states, total = [*states, env.unwrapped.state], total + reward
    assert info["is_success"]
    return states, total


@pytest.mark.parametrize(
    ("applicant", "states", "total"),
    [
        ((0.8, 0.2, 0.9, 1), "Applied Applied DocVerified PropertyCheck Approved", 0.95),
        ((0.8, 0.2, 0.1, 0), "Applied DocVerified PropertyCheck Rejected", 0.96),
        ((0.1, 0.2, 0.9, 0), "Rejected", 0.99),
        ((0.3, 0.7, 0.4, 0), "Applied DocVerified PropertyCheck Approved", 0.96),
    ],
)
def test_the_loan_expert(applicant, states, total):
    assert decide(*applicant) == (states.split(), pytest.approx(total))


def test_the_loan_expert_in_expectation():
    centres = np.arange(0.05, 1, 0.1)  # no threshold lies inside a cell
    played = [decide(*applicant) for applicant in itertools.product(centres, centres, centres[::2], range(3))]
    assert np.mean([total for _, total in played]) == pytest.approx(0.9704)
    assert np.mean([states[-1] == "Approved" for states, _ in played]) == pytest.approx(0.294)


@pytest.mark.parametrize("allow_reapply", [False, True])
def test_random_legal_moves_keep_the_rules_and_never_earn_more_than_one(allow_reapply):
    env, rng = gym.make("rl_lightning/Loan-v0", allow_reapply=allow_reapply, strict=True), np.random.default_rng(0)
    for seed in range(300):
        (_, info), rewards, terminated, truncated = env.reset(seed=seed), [], False, False
        while not (terminated or truncated):
            action = rng.choice(info["action_mask"].nonzero()[0])
            observation, reward, terminated, truncated, info = env.step(action)
            assert env.observation_space.contains(observation)
            assert observation[:6].argmax() == action
            rewards.append(reward)
        assert terminated == (action == 4 or (action == 5 and not allow_reapply))
        assert terminated or len(rewards) == 20
        assert sum(rewards) < 1
