"""The domains, their slots, and the one spelling that acts, goals and databases are brought to."""

import functools
import re

# What the user says is (domain, intent, slot, value). The system only chooses (domain, intent, slot).
UserAct = tuple[str, str, str, str]
SystemAct = tuple[str, str, str]
Action = tuple[SystemAct, ...]  # sorted, without repeats

GENERAL, NONE, DONTCARE = "general", "none", "dontcare"

SEARCH = {
    "attraction": ("area", "name", "type"),
    "hotel": ("area", "internet", "name", "parking", "price", "stars", "type"),
    "restaurant": ("area", "food", "name", "price"),
    "taxi": ("arrive", "depart", "dest", "leave"),
    "train": ("arrive", "day", "depart", "dest", "leave"),
}
BOOKING: dict[str, tuple[str, ...]] = dict.fromkeys(SEARCH, ())
BOOKING |= {"hotel": ("day", "people", "stay"), "restaurant": ("day", "people", "time"), "train": ("people",)}
REQUESTABLE = {
    "attraction": ("addr", "area", "fee", "phone", "post", "type"),
    "hotel": ("addr", "area", "internet", "parking", "phone", "post", "price", "ref", "stars", "type"),
    "restaurant": ("addr", "area", "food", "phone", "post", "price", "ref"),
    "taxi": ("car", "phone"),
    "train": ("arrive", "id", "leave", "ref", "ticket", "time"),
}
DOMAINS = tuple(SEARCH)
INFORMABLE = {domain: SEARCH[domain] + BOOKING[domain] for domain in DOMAINS}
BOOKABLE = tuple(domain for domain in DOMAINS if BOOKING[domain])
SEARCHABLE = tuple(domain for domain in DOMAINS if domain != "taxi")

SYSTEM_INTENTS = ("inform", "recommend", "request", "select", "nooffer", "offerbook", "book", "nobook")
GENERAL_INTENTS = ("bye", "greet", "reqmore", "welcome")
SINGLE_ACTS: tuple[SystemAct, ...] = (
    *((GENERAL, intent, NONE) for intent in GENERAL_INTENTS),
    *((domain, "inform", slot) for domain in DOMAINS for slot in REQUESTABLE[domain] if slot != "ref"),
    *((domain, "request", slot) for domain in DOMAINS for slot in INFORMABLE[domain]),
    *((domain, "nooffer", NONE) for domain in SEARCHABLE),
    *((domain, "book", NONE) for domain in BOOKABLE),
)

_SLOTS = {"address": "addr", "entrance fee": "fee", "postcode": "post", "pricerange": "price"}  # of places
_SLOTS |= {"arriveby": "arrive", "departure": "depart", "destination": "dest", "leaveat": "leave"}  # of journeys
_SLOTS |= {"car type": "car", "duration": "time", "trainid": "id"}
_VALUES = {"": NONE, "not mentioned": NONE} | dict.fromkeys(("do n't care", "don't care", "dont care"), DONTCARE)
_VALUES |= {name: name.replace(" ", "") for name in ("concert hall", "guest house", "night club", "swimming pool")}
_VALUES |= {"mutliple sports": "multiple sports", "portugese": "portuguese"}
_TIME = re.compile(r"(\d{1,2}):(\d\d)")


def slot_name(domain: str, name: str) -> str:
    """The act's name for a slot of a goal or a database."""
    name = name.lower()
    return "ticket" if (domain, name) == ("train", "price") else _SLOTS.get(name, name)


@functools.cache
def spelling(slot: str, value: str) -> str:
    """A value in lower case, with known variants joined and times padded. Of alternatives `a|b`, the first."""
    value = value.partition("|")[0].strip().lower()
    if value == "free" and slot in ("internet", "parking"):
        return "yes"
    return value.zfill(5) if _TIME.fullmatch(value) else _VALUES.get(value, value)


def minutes(time: str) -> int | None:
    """Minutes since midnight, or None for words such as `after lunch`."""
    found = _TIME.fullmatch(time)
    return 60 * int(found[1]) + int(found[2]) if found else None
