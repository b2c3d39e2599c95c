import json

import numpy as np
import pytest

from rl_lightning.envs.dialogue import corpus
from rl_lightning.envs.dialogue.acts import exchanges
from rl_lightning.envs.dialogue.goals import Errand
from rl_lightning.envs.dialogue.ontology import spelling
from rl_lightning.envs.dialogue.vocabulary import SINGLE_ACTS, Vocabulary
from tests.envs.dialogue.helpers import make, ones
from tests.tiny_multiwoz import dialogue

NONE = [["none", "none"]]
EAST = {"Hotel-Inform": [["Area", "east"]]}
HOTEL = {"hotel": {"info": {"area": "east"}, "reqt": ["phone"]}}


@pytest.mark.parametrize(
    ("slot", "written", "wanted"),
    [
        ("leave", "9:15", "09:15"),
        ("leave", "17:30|16:30", "17:30"),
        ("parking", "Free", "yes"),
        ("fee", "free", "free"),
        ("area", "not mentioned", "none"),
        ("area", "", "none"),
        ("area", "do n't care", "dontcare"),
        ("type", "mutliple sports", "multiple sports"),
    ],
)
def test_spelling(slot, written, wanted):
    assert spelling(slot, written) == wanted


@pytest.mark.parametrize(
    ("domain", "constraints", "count"),
    [
        ("hotel", {"area": "east", "price": "cheap"}, 2),
        ("hotel", {"area": "dontcare", "day": "friday"}, 12),
        ("hotel", {"area": "eas"}, 0),
        ("train", {"leave": "15:00"}, 8),
        ("train", {"leave": "15:01"}, 4),
        ("train", {"arrive": "09:50"}, 4),  # without those that arrive at 00:20 on the next day
        ("train", {"arrive": "24:20"}, 12),
        ("train", {"leave": "after lunch"}, 12),
        ("taxi", {"leave": "03:00", "dest": "anywhere"}, 1),
    ],
)
def test_queries(domain, constraints, count, write):
    write(splits=[])
    assert corpus.load().database.query(domain, constraints).bit_count() == count


@pytest.mark.parametrize(
    ("user", "system", "wanted"),
    [
        (EAST, {"Booking-Book": [["Ref", "X"], ["Day", "friday"]]}, ["hotel-book-none"]),
        (EAST, {"Booking-Request": [["Day", "?"]]}, ["hotel-request-day"]),
        (
            EAST,
            {"Booking-Inform": NONE, "Restaurant-NoOffer": [["Food", "thai"]]},
            ["restaurant-nooffer-none", "restaurant-offerbook-none"],
        ),
        ({**EAST, "Train-Inform": NONE}, {"Booking-NoBook": [["Day", "friday"]]}, ["hotel-nobook-none"]),
        ({"Train-Inform": NONE}, {"Booking-Book": NONE}, []),
        (
            {},
            {"Train-OfferBooked": [["Ref", "X"], ["Ticket", "4"], ["People", "2"]]},
            ["train-book-none", "train-inform-ticket"],
        ),
        ({}, {**EAST, "general-reqmore": NONE}, ["hotel-inform-area"]),
        ({"Police-Inform": NONE}, {"Police-Inform": [["Phone", "1"]], "general-bye": NONE}, ["general-bye-none"]),
    ],
)
def test_system_turns(user, system, wanted):
    (exchange,) = exchanges(dialogue({}, user, system)["log"])
    assert ["-".join(act) for act in exchange.system] == wanted


def test_goals_are_ordered_and_mended(write):
    goal = {
        "taxi": {"info": {"arriveBy": "9:15", "departure": "inn 0"}, "reqt": ["phone", "car type"]},
        "attraction": {"info": {"type": "mutliple sports"}, "fail_info": {"type": "museum"}, "reqt": ["entrance fee"]},
        "hotel": {
            "info": {"pricerange": "cheap"},
            "fail_info": {"pricerange": "moderate"},
            "book": {"day": "friday", "invalid": True, "pre_invalid": True},
            "fail_book": {"day": "monday"},
        },
        "train": {
            "info": {"day": "friday"},
            "reqt": ["price", "duration"],
            "book": {"people": "2"},
            "fail_book": {"people": "2"},
        },
    }
    unusable = [{**HOTEL, "police": {"info": {}, "reqt": ["phone"]}}, {"hotel": {"info": {"name": "absent"}}}, {}]
    turns = [{"Taxi-Inform": NONE}, {}, {"Train-Inform": NONE}, {}, EAST, {}]
    write(dialogues=[dialogue(written, *turns) for written in (goal, *unusable)])
    assert make().unwrapped._goals == [
        (
            Errand("train", {"day": "friday"}, ("ticket", "time"), book={"people": "2"}),
            Errand("hotel", {"price": "cheap"}, (), {"day": "friday"}, {"price": "moderate"}, {"day": "monday"}),
            Errand("attraction", {"type": "multiple sports"}, ("fee",)),
            Errand("taxi", {"arrive": "09:15", "depart": "inn 0", "dest": "the second place"}, ("car", "phone")),
        )
    ]


def test_vocabulary_order_and_nearest_entry():
    addr, area, name, phone, ref = (("hotel", "inform", slot) for slot in ("addr", "area", "name", "phone", "ref"))
    vocabulary = Vocabulary([(area, name), (addr, name), (name, phone), (name, phone), (area,), ()])
    assert len(SINGLE_ACTS) == 69
    assert vocabulary.actions[69:] == ((name, phone), (addr, name), (area, name))
    assert vocabulary.nearest((name,)) == 69
    assert vocabulary.nearest((area, name, ref)) == 71
    assert vocabulary.nearest((addr, phone)) == SINGLE_ACTS.index(addr)
    assert vocabulary.nearest((ref,)) is vocabulary.nearest(()) is None


def test_actions_come_from_the_training_split_and_are_described(write):
    write(splits=["val", "test"], dialogues=[dialogue(HOTEL, EAST, {"Hotel-Select": NONE})])
    write(splits=["train"])
    env = make(split="test").unwrapped
    assert env.layout == make().unwrapped.layout == json.loads(json.dumps(env.layout))
    names, labels, features = env.layout["actions"], env.action_labels, env.action_features
    assert "hotel-select" not in names
    assert len(set(env.layout["observation"])) == 229
    assert (labels.dtype, labels.shape, features.dtype) == (np.int64, (env.action_space.n, 3), np.float32)
    one = names.index("hotel-inform-phone")
    for name, alike in [("taxi-inform-phone", [0, 1, 1]), ("hotel-request-area", [1, 0, 0])]:
        assert (labels[one] == labels[names.index(name)]).tolist() == alike
        assert features[one] @ features[names.index(name)] == sum(alike)
    assert features[names.index("hotel-inform-choice + hotel-inform-name")].sum() == 4


def test_the_tracker_on_a_recorded_dialogue(write):
    ask = {"Hotel-Request": [["Phone", "?"], ["Ref", "?"]]}
    turns = [
        {"Hotel-Inform": [["Area", "east"], ["Price", "dontcare"], ["Stars", "none"]]},
        {"general-reqmore": NONE},
        ask,
        {"Hotel-Recommend": [["Phone", "1"]]},
        {"Hotel-Inform": [["Area", "west"]]},
        {},
        {"Hotel-Inform": [["Area", "north"]]},
        {"Booking-Book": NONE},
        {"general-thank": NONE},
        {},
    ]
    write(dialogues=[dialogue(HOTEL, *turns)] * 2)
    env = make()
    rows = env.unwrapped.demonstrations()
    states = [ones(env, state) for state in (*rows["observation"][:3], rows["next_observation"][2])]
    always = set.intersection(*states)
    assert {"hotel-area set", "hotel-price dontcare", "hotel-stars unset", "hotel matches 4", "domain hotel"} <= always
    assert {"train matches 11 to 40", "attraction matches 5 or more"} <= always
    assert [state - always - {"user repeats 0"} for state in states] == [
        {"user informs hotel-area", "user informs hotel-price"},
        {"system general"} | {f"{kind} hotel-{s}" for kind in ("pending", "user requests") for s in ("phone", "ref")},
        {"pending hotel-ref", "user informs hotel-area", "user repeats 1"},
        {"system book", "booked hotel", "user thanks or says bye"},
    ]
    names = [env.unwrapped.layout["actions"][action] for action in rows["action"]]
    assert names == ["general-reqmore", "hotel-recommend-phone", "hotel-book"] * 2
    assert rows["terminated"].tolist() == [False, False, True] * 2
    np.testing.assert_equal(rows["observation"][3:], rows["observation"][:3])


def test_demonstrations_chain_within_dialogues_only(write):
    write()
    env = make().unwrapped
    rows = env.demonstrations()
    assert {name: array.dtype.name for name, array in rows.items()} == {
        "observation": "int8",
        "action": "int64",
        "next_observation": "int8",
        "terminated": "bool",
        "truncated": "bool",
    }
    assert (rows["terminated"].sum(), rows["truncated"].any()) == (40, False)
    chained = (rows["next_observation"][:-1] == rows["observation"][1:]).all(axis=1)
    np.testing.assert_equal(chained, ~rows["terminated"][:-1])
    assert all(state in env.observation_space for state in rows["next_observation"])


def test_a_withheld_domain_leaves_with_its_dialogues_and_stray_turns(write):
    train, reqmore = {"train": {"info": {"day": "friday"}}}, {"general-reqmore": NONE}
    write(dialogues=[dialogue(HOTEL | train, EAST, reqmore), dialogue(train, {}, {"Train-Select": NONE}, EAST, EAST)])
    env = make().unwrapped
    rows = env.demonstrations(without_domain="hotel")
    assert [env.layout["actions"][action] for action in rows["action"]] == ["train-select"]
    assert rows["terminated"].tolist() == [True]
    assert env.demonstrations(without_domain="train")["observation"].shape == (0, 229)
