import numpy as np
import pytest

from rl_lightning.envs.dialogue import RulePolicy, corpus
from rl_lightning.envs.dialogue.goals import Errand
from tests.envs.dialogue.helpers import REAL_DATA, make, needs_real_data, ones, play, random_policy, say

pytestmark = needs_real_data
ITALIAN = {"food": "italian", "area": "centre", "price": "cheap"}


@pytest.fixture(scope="module")
def without_training_split(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    (folder / "multiwoz").mkdir()
    for name in ("db", "val.json.zip", "test.json.zip"):
        (folder / "multiwoz" / name).symlink_to(REAL_DATA / "multiwoz" / name)
    return folder


@pytest.fixture(autouse=True)
def real_data(without_training_split, monkeypatch):
    monkeypatch.setenv("RL_LIGHTNING_DATA", str(without_training_split))


@pytest.mark.parametrize(
    ("domain", "constraints", "count"),
    [
        ("restaurant", ITALIAN, 3),
        ("hotel", {"area": "east", "stars": "4", "parking": "yes", "internet": "yes"}, 5),
        ("train", {"depart": "cambridge", "dest": "bishops stortford", "day": "friday", "arrive": "19:45"}, 7),
    ],
)
def test_queries(domain, constraints, count):
    assert corpus.load().database.query(domain, constraints).bit_count() == count


@pytest.mark.parametrize(("split", "turns", "pairs"), [("val", 7281, 7247), ("test", 7288, 7263)])
def test_counts(split, turns, pairs):
    env = make(split=split).unwrapped
    assert env.n_goals == 998
    assert sum(bool(turn.system) for one in corpus.load().dialogues(split) for turn in one.exchanges) == turns
    assert len(env.demonstrations(split)["action"]) == pairs


def test_vocabulary():
    env, actions = make().unwrapped, set(corpus.load().vocabulary.actions)
    turns = [turn.system for one in corpus.load().dialogues("test") for turn in one.exchanges if turn.system]
    assert round(100 * np.mean([turn in actions for turn in turns]), 1) == 72.3
    assert env.action_space.n == len(set(env.layout["actions"])) == 300
    assert (env.action_labels.max(axis=0) + 1).tolist() == [6, 29, 162]


@pytest.mark.parametrize(
    ("actions", "success", "total"),
    [
        (["general-reqmore", "restaurant-inform-phone"], True, 79),
        (["general-reqmore"] * 20, False, -59),
        (["restaurant-nooffer"], False, -40),
    ],
)
def test_a_user_who_wants_a_restaurants_phone(actions, success, total):
    env = make()
    env.unwrapped._goals = [(Errand("restaurant", ITALIAN, requests=("phone",)),)]
    says_three = next(seed for seed in range(50) if env.reset(seed=seed)[0].sum() == 39)
    first = ones(env, env.reset(seed=says_three)[0])
    assert {f"user informs restaurant-{slot}" for slot in ITALIAN} | {"restaurant matches 3"} <= first
    _, rewards, terminated, _, infos = zip(*[say(env, action) for action in actions], strict=True)
    assert terminated == (False,) * (len(actions) - 1) + (True,)
    assert (infos[-1]["is_success"], sum(rewards)) == (success, total)


def test_rules_succeed_and_chance_does_not():
    env = make(split="val")

    def success(policy):
        return np.mean([play(env, policy, seed)[2]["is_success"] for seed in range(env.unwrapped.n_goals)])

    assert success(RulePolicy()) >= 0.98
    assert success(random_policy(env, 0)) < 0.1
