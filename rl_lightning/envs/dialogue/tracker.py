"""The state of a dialogue, from its acts alone. Recorded and simulated dialogues go through the same tracker."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from rl_lightning.envs.dialogue import ontology
from rl_lightning.envs.dialogue.database import Database
from rl_lightning.envs.dialogue.ontology import DOMAINS, DONTCARE, GENERAL, NONE, SystemAct, UserAct

_names: list[str] = []


def _bits(prefix: str, *endings: str) -> int:
    """Add bits to the observation, and return the position of the first."""
    _names.extend(f"{prefix} {ending}" for ending in endings)
    return len(_names) - len(endings)


def _bin_names(bins: tuple[int, ...]) -> list[str]:
    spans = [str(most) if most == below + 1 else f"{below + 1} to {most}" for below, most in pairwise((-1, *bins))]
    return [*spans, f"{bins[-1] + 1} or more"]


# The largest number of matches in each bin but the last.
_BINS = {domain: (0, 2, 5, 10, 40) if domain == "train" else (0, 1, 2, 3, 4) for domain in ontology.SEARCHABLE}
_INFORMABLE = [(domain, slot) for domain in DOMAINS for slot in ontology.INFORMABLE[domain]]
_REQUESTABLE = [(domain, slot) for domain in DOMAINS for slot in ontology.REQUESTABLE[domain]]

# The observation, in order. A group of several bits is one-hot.
STATUS = {key: _bits("-".join(key), "unset", DONTCARE, "set") for key in _INFORMABLE}
PENDING = {key: _bits("pending", "-".join(key)) for key in _REQUESTABLE}
INFORMED = {key: _bits("user informs", "-".join(key)) for key in _INFORMABLE}
_REQUESTED = {key: _bits("user requests", "-".join(key)) for key in _REQUESTABLE}
_THANKED = _bits("user", "thanks or says bye")
DOMAIN = {domain: _bits("domain", domain) for domain in DOMAINS}
BOOKED = {domain: _bits("booked", domain) for domain in ontology.BOOKABLE}
MATCHES = {domain: _bits(f"{domain} matches", *_bin_names(bins)) for domain, bins in _BINS.items()}
_REPEATS = _bits("user repeats", "0", "1", "2", "3", "4 or more")
_SYSTEM = {intent: _bits("system", intent) for intent in (*ontology.SYSTEM_INTENTS, GENERAL)}
BIT_NAMES = tuple(_names)

_OPENING = bytes(name.endswith(" unset") for name in BIT_NAMES)
_ONE_HOT = {width: [bytes(i == hot for i in range(width)) for hot in range(width)] for width in (3, 6)}


class Tracker:
    def __init__(self, database: Database) -> None:
        self.values: dict[str, dict[str, str]] = {domain: {} for domain in DOMAINS}  # each slot as the user last said
        self.matches: dict[str, int] = {}  # for each domain, the entities that meet those values
        self._database = database
        self._lasting = bytearray(_OPENING)  # the bits that outlive a turn
        self._user_bits: list[int] = []
        self._system_bits: list[int] = []
        self._domain: str | None = None
        self._said: set[tuple[str, str, str]] | None = None
        self._repeats = 0
        for domain in DOMAINS:
            self._search(domain)

    def hear_user(self, acts: Sequence[UserAct]) -> None:
        """Informs overwrite values, and requests become pending."""
        self._user_bits, changed = [], set()
        for domain, intent, slot, value in acts:
            key = (domain, slot)
            if domain == GENERAL:
                if intent in ("thank", "bye"):
                    self._user_bits.append(_THANKED)
                continue
            self._domain = domain
            if intent == "inform" and key in STATUS and value != NONE:
                self.values[domain][slot] = value
                self._lasting[STATUS[key] : STATUS[key] + 3] = _ONE_HOT[3][1 if value == DONTCARE else 2]
                self._user_bits.append(INFORMED[key])
                changed.add(domain)
            elif intent == "request" and key in PENDING:
                self._lasting[PENDING[key]] = 1
                self._user_bits.append(_REQUESTED[key])
        for domain in changed:
            self._search(domain)
        said = {act[:3] for act in acts}
        self._repeats = self._repeats + 1 if said == self._said else 0
        self._said = said

    def hear_system(self, acts: Iterable[SystemAct]) -> None:
        """Informing or recommending answers a request, and booking answers that for a reference."""
        self._system_bits = []
        for domain, intent, slot in acts:
            self._system_bits.append(_SYSTEM[GENERAL if domain == GENERAL else intent])
            if intent in ("inform", "recommend") and (domain, slot) in PENDING:
                self._lasting[PENDING[domain, slot]] = 0
            elif intent == "book" and domain in BOOKED:
                self._lasting[BOOKED[domain]] = 1
                self._lasting[PENDING[domain, "ref"]] = 0

    def holds(self, domain: str, values: dict[str, str]) -> bool:
        """Whether the user's latest values include all of these."""
        return values.items() <= self.values[domain].items()

    def observation(self) -> np.ndarray:
        """A new array with a bit for each of `BIT_NAMES`."""
        bits = self._lasting.copy()
        for position in self._user_bits + self._system_bits:
            bits[position] = 1
        if self._domain:
            bits[DOMAIN[self._domain]] = 1
        bits[_REPEATS + min(self._repeats, 4)] = 1
        return np.frombuffer(bits, np.int8)

    def _search(self, domain: str) -> None:
        self.matches[domain] = found = self._database.query(domain, self.values[domain])
        if domain in MATCHES:
            start = MATCHES[domain]
            self._lasting[start : start + 6] = _ONE_HOT[6][bisect_left(_BINS[domain], found.bit_count())]
