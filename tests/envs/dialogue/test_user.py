import pytest

from rl_lightning.envs.dialogue import RulePolicy
from tests.envs.dialogue.helpers import make, ones, play, say
from tests.tiny_multiwoz import dialogue

EAST = {"area": "east"}
BOOK = {"day": "friday", "people": "2", "stay": "3"}


@pytest.fixture
def wanting(write):
    """A dialogue with a user who has this goal, after the user's first turn."""

    def begin(**goal):
        write(dialogues=[dialogue(goal, {"general-greet": [["none", "none"]]}, {})])
        env = make(render_mode="ansi")
        env.reset(seed=0)
        return env

    return begin


def reply(env, action):
    say(env, action)
    return [line.removeprefix("User:").strip() for line in env.render().splitlines() if line.startswith("User:")][-1]


def test_transcript_of_a_goal_whose_first_attempts_fail(wanting):
    env = wanting(
        hotel={"info": EAST, "fail_info": {"area": "west"}, "reqt": ["phone"], "book": BOOK, "fail_book": {"stay": "4"}}
    )
    _, rewards, info = play(env, RulePolicy(), seed=0)
    assert env.render().splitlines() == [
        "Goal:   hotel: find area=east (first trying area=west); ask for phone; "
        "book day=friday, people=2, stay=3 (first trying stay=4)",
        "User:   hotel inform(area=west)",
        "System: hotel nooffer",
        "User:   hotel inform(area=east)",
        "System: reqmore",
        "User:   hotel request(phone)",
        "System: hotel inform(phone=555004)",
        "User:   hotel inform(day=friday, people=2, stay=4)",
        "System: hotel nobook",
        "User:   hotel inform(stay=3)",
        "System: hotel book",
        "User:   thank",
        "Success at turn 5.",
    ]
    assert rewards == [-1, -1, -1, -1, 80]
    assert info == {"is_success": True, "metrics": {"inform_recall": 1.0, "inform_precision": 1.0, "match": 1.0}}


def test_questions_get_the_goals_value_or_dontcare_unless_the_user_wants_to_know(wanting):
    env = wanting(hotel={"info": EAST, "reqt": ["stars"], "book": BOOK})
    assert reply(env, "hotel-request-day") == "hotel inform(day=friday)"
    assert reply(env, "hotel-request-price") == "hotel inform(price=dontcare)"
    assert reply(env, "hotel-request-stars") == "hotel request(stars)"
    assert reply(env, "restaurant-request-area") == "hotel request(stars)"
    assert reply(env, "restaurant-nooffer") == "hotel request(stars)"


def test_nothing_is_said_of_an_entity_that_does_not_exist(wanting):
    env = wanting(hotel={"info": EAST, "fail_info": {"area": "west"}, "reqt": ["phone"]})
    for repeats in ("1", "2", "3", "4 or more", "4 or more"):
        state = ones(env, say(env, "hotel-inform-phone")[0])
        assert {"hotel matches 0", "user informs hotel-area", f"user repeats {repeats}"} <= state
        assert "system inform" not in state


def test_a_constraint_of_the_first_attempt_alone_is_taken_back(wanting):
    env = wanting(hotel={"info": EAST, "fail_info": {"name": "absent"}, "reqt": ["phone"]})
    assert reply(env, "hotel-nooffer").startswith("hotel inform(name=dontcare")
    assert all(play(env, RulePolicy(), seed)[2]["is_success"] for seed in range(10))


def test_an_answer_counts_only_once_every_constraint_is_known(wanting):
    info = {"day": "friday", "departure": "alton", "destination": "brill", "leaveAt": "09:00"}
    env = wanting(train={"info": info, "reqt": ["trainID"]})
    for seed in range(10):
        state, terminated = ones(env, env.reset(seed=seed)[0]), False
        while not terminated:
            known = sum(name.endswith(" set") for name in state)
            observation, _, terminated, _, _ = say(env, "train-inform-id")
            assert terminated == (known == 4)
            state = ones(env, observation)


def test_a_booking_needs_its_values_and_the_rules_mend_an_early_one(wanting):
    env = wanting(train={"info": {"day": "friday", "departure": "alton"}, "book": {"people": "2"}})
    expert = RulePolicy()
    for seed in range(100):  # until the user says one slot in each of two turns
        env.reset(seed=seed)
        state = ones(env, say(env, "train-request-people")[0])
        if sum(name.endswith(" set") for name in state) == 2:
            break
    observation, _, terminated, _, _ = say(env, "train-book")
    assert ("booked train" in ones(env, observation), terminated) == (True, False)
    observation = env.step(expert(observation))[0]
    assert env.step(expert(observation))[4]["is_success"]
    env.reset(seed=seed)
    assert not {"booked train", "system book"} & ones(env, say(env, "train-book")[0])


def test_metrics_of_a_goal_half_met(wanting):
    env = wanting(attraction={"info": EAST, "reqt": ["phone"]}, hotel={"info": EAST, "reqt": ["phone"], "book": BOOK})
    for action in ("attraction-inform-area", "attraction-inform-post", "taxi-inform-car", "attraction-inform-phone"):
        say(env, action)
    _, reward, terminated, _, info = say(env, "hotel-nooffer")
    assert (reward, terminated, info["is_success"]) == (-40, True, False)
    assert info["metrics"] == {"inform_recall": 0.5, "inform_precision": 0.5, "match": 0.0}
    assert env.render().endswith("User:   bye\nFailure: the user gave up at turn 5.\n")


def test_success_at_the_last_turn_is_success(wanting):
    env = wanting(hotel={"info": EAST, "reqt": ["phone"]})
    assert not any(say(env, "general-reqmore")[2] for _ in range(19))
    assert say(env, "hotel-inform-phone")[1:3] == (80, True)
