"""Writes goals and turns as lines of text."""

from collections.abc import Iterable
from itertools import groupby

from rl_lightning.envs.dialogue.database import Database
from rl_lightning.envs.dialogue.goals import Errand
from rl_lightning.envs.dialogue.ontology import GENERAL, NONE, SystemAct, UserAct
from rl_lightning.envs.dialogue.tracker import Tracker


def goal_line(errand: Errand) -> str:
    """`Goal:   hotel: find area=east; ask for phone`."""

    def attempts(first: dict[str, str], final: dict[str, str]) -> str:
        return f"{_listed(final.items())} (first trying {_listed(first.items())})" if first else _listed(final.items())

    parts = [f"find {attempts(errand.fail_info, errand.info)}"]
    if errand.requests:
        parts.append(f"ask for {', '.join(errand.requests)}")
    if errand.book:
        parts.append(f"book {attempts(errand.fail_book, errand.book)}")
    return f"Goal:   {errand.domain}: {'; '.join(parts)}"


def user_line(acts: list[UserAct]) -> str:
    """`User:   hotel inform(area=east, stars=4)`."""
    return f"User:   {_sentence([(*act[:3], act[3] if act[1] == 'inform' else '') for act in acts])}"


def system_line(acts: list[SystemAct], tracker: Tracker, database: Database) -> str:
    """`System: hotel inform(phone=01223315702)`, with the values of the first entity that matches."""
    spoken = []
    for domain, intent, slot in acts:
        value = ""
        if intent in ("inform", "recommend"):
            found = tracker.matches[domain]
            known = {**tracker.values[domain], **database.first(domain, found), "choice": str(found.bit_count())}
            value = known.get(slot, "?").replace("?", "unknown")
        spoken.append((domain, intent, slot, value))
    return f"System: {_sentence(spoken) or '(nothing that the database bears out)'}"


def _sentence(acts: list[UserAct]) -> str:
    phrases = []
    for (domain, intent), group in groupby(acts, key=lambda act: act[:2]):
        slots = _listed((slot, value) for _, _, slot, value in group if slot != NONE)
        phrases.append((intent if domain == GENERAL else f"{domain} {intent}") + (f"({slots})" if slots else ""))
    return "; ".join(phrases)


def _listed(pairs: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f"{slot}={value}" if value else slot for slot, value in pairs)
