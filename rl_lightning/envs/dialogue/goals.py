"""What the simulated users want: the goals that the corpus's users were given."""

from collections.abc import Container
from dataclasses import dataclass, field

from rl_lightning.envs.dialogue.acts import Exchange
from rl_lightning.envs.dialogue.database import Database
from rl_lightning.envs.dialogue.files import JsonObject
from rl_lightning.envs.dialogue.ontology import BOOKING, DOMAINS, NONE, REQUESTABLE, SEARCH, slot_name, spelling

_TAXI_ENDS = {"depart": "the first place", "dest": "the second place"}


@dataclass(frozen=True)
class Errand:
    """A goal's part in one domain."""

    domain: str
    info: dict[str, str]  # constraints that some entity meets
    requests: tuple[str, ...] = ()  # the slots to ask for
    book: dict[str, str] = field(default_factory=dict)  # the booking to make, if any
    fail_info: dict[str, str] = field(default_factory=dict)  # constraints to try first, which no entity meets
    fail_book: dict[str, str] = field(default_factory=dict)  # booking values to try first, which are refused


Goal = tuple[Errand, ...]


def domains_of(written: JsonObject) -> list[str]:
    """The domains that a goal of the corpus uses, supported or not."""
    return [name for name, part in written.items() if part and name not in ("message", "topic")]


def usable_goal(written: JsonObject, dialogue: tuple[Exchange, ...], database: Database) -> Goal | None:
    """The goal, in the order that its user took; None if it needs another domain, or no entity can meet it."""
    domains = domains_of(written)
    if not domains or any(domain not in DOMAINS for domain in domains):
        return None
    mentions = [act[0] for exchange in dialogue for act in exchange.user] + list(DOMAINS)
    domains.sort(key=lambda domain: (domain == "taxi", mentions.index(domain)))
    goal = tuple(_errand(domain, written[domain], database) for domain in domains)
    return goal if all(errand.info and database.query(errand.domain, errand.info) for errand in goal) else None


def _errand(domain: str, written: JsonObject, database: Database) -> Errand:
    def values(key: str, slots: Container[str]) -> dict[str, str]:
        named = {slot_name(domain, name): value for name, value in (written.get(key) or {}).items()}
        spelled = {slot: spelling(slot, str(value)) for slot, value in sorted(named.items()) if slot in slots}
        return {slot: value for slot, value in spelled.items() if value != NONE}

    info, fail_info = values("info", SEARCH[domain]), values("fail_info", SEARCH[domain])
    book, fail_book = values("book", BOOKING[domain]), values("fail_book", BOOKING[domain])
    asked = {slot_name(domain, name) for name in written.get("reqt") or ()}
    return Errand(
        domain,
        info={**_TAXI_ENDS, **info} if domain == "taxi" else info,
        requests=tuple(slot for slot in REQUESTABLE[domain] if slot in asked and slot != "ref"),
        book=book,
        fail_info={} if database.query(domain, fail_info) else fail_info,
        fail_book={slot: value for slot, value in fail_book.items() if book.get(slot, value) != value},
    )
