"""Converts the corpus's annotations into the acts that the tracker and the simulator use."""

from typing import NamedTuple

from rl_lightning.envs.dialogue import ontology
from rl_lightning.envs.dialogue.files import JsonObject
from rl_lightning.envs.dialogue.ontology import DOMAINS, GENERAL, NONE, Action, SystemAct, UserAct

_VENUES = ("hotel", "restaurant")
_WITHOUT_SLOT = ("book", "nobook", "offerbook", "nooffer")


class Exchange(NamedTuple):
    """A user's turn and the system's answer. Either may be empty."""

    user: tuple[UserAct, ...]
    system: Action


def exchanges(log: list[JsonObject]) -> tuple[Exchange, ...]:
    """A dialogue's turns in pairs."""
    turns = [_annotated(turn) for turn in log]
    converted, venue = [], None
    for user, system in zip(turns[::2], [*turns[1::2], []], strict=False):
        said = []
        for domain, intent, slot, value in user:
            if domain in DOMAINS or domain == GENERAL:
                said.append((domain, intent, slot, ontology.spelling(slot, value)))
                venue = domain if domain in _VENUES else venue
        converted.append(Exchange(tuple(said), _action(system, venue)))
    return tuple(converted)


def _annotated(turn: JsonObject) -> list[UserAct]:
    acts = []
    for name, pairs in (turn["dialog_act"] or {}).items():
        domain, _, intent = name.lower().partition("-")
        acts += [(domain, intent, slot.lower(), str(value)) for slot, value in pairs]
    return acts


def _action(annotated: list[UserAct], venue: str | None) -> Action:
    """The system's turn. `Booking-*` acts name no domain: they go to this turn's venue, or else the user's last."""
    named = [domain for domain, *_ in annotated if domain in _VENUES]
    if named and venue not in named:
        venue = named[0]
    acts: set[SystemAct] = set()
    general: set[SystemAct] = set()
    for domain, intent, slot, _ in annotated:
        if domain == "booking" and venue:
            domain, intent = venue, "offerbook" if intent == "inform" else intent
        if domain == GENERAL and intent in ontology.GENERAL_INTENTS:
            general.add((domain, intent, NONE))
        elif domain in DOMAINS and intent == "offerbooked":
            acts.add((domain, "book", NONE))
            if slot != "ref" and slot in ontology.REQUESTABLE[domain]:
                acts.add((domain, "inform", slot))
        elif domain in DOMAINS and intent in ontology.SYSTEM_INTENTS:
            acts.add((domain, intent, NONE if intent in _WITHOUT_SLOT else slot))
    return tuple(sorted(acts or general))
