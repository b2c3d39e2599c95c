"""A small, made-up corpus in MultiWOZ's format. Point `RL_LIGHTNING_DATA` at the folder given to `write`."""

import itertools
import json
import random
import zipfile
from pathlib import Path

AREAS, PRICES, DAYS = ("centre", "east", "north"), ("cheap", "expensive"), ("friday", "monday")
SPLITS = ("train", "val", "test")

# The goals' and databases' names for slots, and the acts', where they differ by more than a capital.
ACT_SLOTS = {
    "address": "Addr",
    "arriveBy": "Arrive",
    "car type": "Car",
    "departure": "Depart",
    "destination": "Dest",
    "duration": "Time",
    "entrance fee": "Fee",
    "leaveAt": "Leave",
    "postcode": "Post",
    "price": "Ticket",
    "pricerange": "Price",
    "trainID": "Id",
}


def _places(kind, **choices):
    return [
        {
            "name": f"{kind} {n}",
            "address": f"{n} {kind} road",
            "phone": f"555{n:03}",
            "postcode": f"zz{n}",
            "location": [0.0, 0.0],
            **dict(zip(choices, values, strict=True)),
        }
        for n, values in enumerate(itertools.product(*choices.values()))
    ]


DATABASES = {
    "attraction": [
        {**place, "entrance fee": "?"} for place in _places("sight", area=AREAS, type=("museum", "multiple sports"))
    ],
    "hotel": [
        {**place, "type": "hotel", "internet": "yes", "stars": "4", "price": {"single": "50"}}
        for place in _places("inn", area=AREAS, pricerange=PRICES, parking=("yes", "no"))
    ],
    "restaurant": _places("diner", area=AREAS, pricerange=PRICES, food=("italian", "thai")),
    "taxi": {"taxi_colors": ["green"], "taxi_types": ["cart"], "taxi_phone": ["^[0-9]{10}$"]},
    "train": [
        {
            "trainID": f"TR{n}",
            "day": day,
            "departure": ends[0],
            "destination": ends[1],
            "leaveAt": times[0],
            "arriveBy": times[1],
            "duration": "50 minutes",
            "price": "4.00 pounds",
        }
        for n, (day, ends, times) in enumerate(
            itertools.product(
                DAYS,
                [("alton", "brill"), ("brill", "alton")],
                [("09:00", "09:50"), ("15:00", "15:50"), ("23:30", "00:20")],
            )
        )
    ],
}


def write(folder, splits=SPLITS, dialogues=40, zipped=True):
    """Write `folder/multiwoz`, and return that path. `dialogues` is a number for each split, or a list of them."""
    home = Path(folder) / "multiwoz"
    (home / "db").mkdir(parents=True, exist_ok=True)
    for domain, entities in DATABASES.items():
        (home / "db" / f"{domain}_db.json").write_text(json.dumps(entities, indent=1))
    for split in splits:
        rng = random.Random(split)
        made = [_random_dialogue(rng) for _ in range(dialogues)] if isinstance(dialogues, int) else dialogues
        text = json.dumps({f"{split}{n}": written for n, written in enumerate(made)}, indent=1)
        if zipped:
            with zipfile.ZipFile(home / f"{split}.json.zip", "w") as archive:
                archive.writestr(zipfile.ZipInfo(f"{split}.json"), text, zipfile.ZIP_DEFLATED)
        else:
            (home / f"{split}.json").write_text(text)
    return home


def dialogue(goal, *turns):
    """A dialogue as the corpus writes it. Turns alternate from the user's, each `{"Hotel-Inform": [[slot, value]]}`."""
    unused = {domain: {} for domain in (*DATABASES, "police", "hospital")}
    return {
        "goal": {**unused, "message": ["Made up."], "topic": {"taxi": False}, **goal},
        "log": [{"text": "", "metadata": {}, "dialog_act": acts, "span_info": []} for acts in turns],
    }


def _random_dialogue(rng):
    domains = rng.sample(["attraction", "hotel", "restaurant", "train"], rng.choice([1, 1, 2]))
    if len(domains) == 2 and rng.random() < 0.5:
        domains.append("taxi")
    goal = {domain: _random_errand(domain, rng) for domain in domains}
    turns = [turn for domain in domains for turn in _turns(domain.title(), goal[domain], rng)]
    return dialogue(goal, *turns, _bare("general-thank"), _bare("general-bye"))


def _random_errand(domain, rng):
    if domain == "taxi":
        return {"info": {"leaveAt": "12:00"}, "reqt": ["car type", "phone"], "fail_info": {}}
    searched, asked, booking = {
        "attraction": (["area", "type"], ["address", "entrance fee", "phone"], None),
        "hotel": (["area", "pricerange", "parking"], ["address", "phone", "postcode"], {"day": "friday", "stay": "2"}),
        "restaurant": (["area", "pricerange", "food"], ["address", "phone"], {"day": "monday", "time": "18:00"}),
        "train": (["day", "departure", "destination", "leaveAt"], ["duration", "price", "trainID"], {}),
    }[domain]
    entity = rng.choice(DATABASES[domain])
    errand = {"info": {slot: entity[slot] for slot in searched}, "fail_info": {}}
    if domain != "train" and rng.random() < 0.25:
        errand["fail_info"] = {**errand["info"], "area": "west"}
    if booking is None or rng.random() < 0.5:
        errand["reqt"] = rng.sample(asked, rng.choice([1, 2]))
    else:
        errand["book"] = {**booking, "people": str(rng.randint(1, 4)), "invalid": False}
        errand["fail_book"] = {"day": "sunday"} if booking and rng.random() < 0.3 else {}
    return errand


def _turns(name, errand, rng):
    if errand["fail_info"]:
        yield from (_acts(f"{name}-Inform", errand["fail_info"]), _bare(f"{name}-NoOffer"))
    first, *rest = rng.sample(sorted(errand["info"].items()), len(errand["info"]))
    if rest and not errand["fail_info"]:
        yield from (_acts(f"{name}-Inform", dict([first])), _acts(f"{name}-Request", {rest[0][0]: "?"}))
    yield _acts(f"{name}-Inform", errand["info"])
    yield _acts(f"{name}-Inform", {"choice": "1", "name": "it"}) if name != "Taxi" else _bare("general-reqmore")
    if "reqt" in errand:
        yield _acts(f"{name}-Request", dict.fromkeys(errand["reqt"], "?"))
        yield {**_acts(f"{name}-Inform", dict.fromkeys(errand["reqt"], "it")), **_bare("general-reqmore")}
    if "book" in errand:
        values = {slot: value for slot, value in errand["book"].items() if slot != "invalid"}
        if errand["fail_book"]:
            yield from (_acts(f"{name}-Inform", values | errand["fail_book"]), _bare("Booking-NoBook"))
        yield _acts(f"{name}-Inform", values)
        yield _acts("Train-OfferBooked" if name == "Train" else "Booking-Book", {"ref": "X1"})


def _acts(name, values):
    return {name: [[ACT_SLOTS.get(slot, slot.title()), value] for slot, value in values.items()]}


def _bare(name):
    return {name: [["none", "none"]]}
