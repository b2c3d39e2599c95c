"""An agenda-based user, after Schatzmann et al. (2007) and simpler than ConvLab's."""

import numpy as np

from rl_lightning.envs.dialogue import ontology
from rl_lightning.envs.dialogue.goals import Goal
from rl_lightning.envs.dialogue.ontology import DONTCARE, GENERAL, NONE, Action, SystemAct, UserAct
from rl_lightning.envs.dialogue.tracker import Tracker

_ANSWERS = ("inform", "recommend")


class User:
    """Pursues a goal one errand at a time, with a stack of the slots that it has yet to say."""

    def __init__(self, goal: Goal, tracker: Tracker, rng: np.random.Generator) -> None:
        self.goal, self._tracker, self._rng = goal, tracker, rng
        self.satisfied = False  # every errand is done
        self.gave_up = False  # it was refused something for which it has no alternative
        self._answers, self._bookings = 0, 0
        self._supplied: set[tuple[str, str]] = set()
        self._unbooked = False
        self._begin(0)

    def ground(self, action: Action) -> list[SystemAct]:
        """What the action comes to: nothing is said of an entity that does not exist, and bookings can be refused."""
        acts = []
        for act in action:
            domain, intent, _ = act
            if intent in ("inform", "recommend", "book") and not self._tracker.matches[domain]:
                continue
            if intent == "book":
                if any(slot not in self._tracker.values[domain] for slot in ontology.BOOKING[domain]):
                    continue
                refused = self._errand.fail_book if domain == self._errand.domain else None
                if refused and self._tracker.holds(domain, refused):
                    act = (domain, "nobook", NONE)
            acts.append(act)
        return sorted(acts)

    def listen(self, acts: list[SystemAct]) -> None:
        """React to grounded acts. Those about another domain than the errand's have no effect."""
        errand = self._errand
        # An answer counts only if it is about the right entity, for which the system must have heard every constraint.
        ready = not self._on_fail_info and self._tracker.holds(errand.domain, errand.info)
        for domain, intent, slot in acts:
            if intent in _ANSWERS and slot in ontology.REQUESTABLE[domain]:
                self._supplied.add((domain, slot))
            if domain != errand.domain:
                continue
            if intent in _ANSWERS:
                if ready and slot in self._unanswered:
                    self._unanswered.remove(slot)
                    self._answers += 1
            elif intent in ("request", "select"):
                if slot in ontology.INFORMABLE[domain] and slot not in errand.requests:
                    self._push(slot)
            elif intent == "nooffer":
                self._relax_constraints()
            elif intent == "nobook":
                self._change_booking()
            elif intent == "book" and self._unbooked and ready and self._tracker.holds(domain, errand.book):
                self._unbooked = False
                self._bookings += 1
        if ready and not (self._unanswered or self._unbooked or self.gave_up):
            if self._position + 1 < len(self.goal):
                self._begin(self._position + 1)
            else:
                self.satisfied = True

    def speak(self) -> list[UserAct]:
        if self.satisfied or self.gave_up:
            return [(GENERAL, "thank" if self.satisfied else "bye", NONE, NONE)]
        domain = self._errand.domain
        if self._stack:
            count = min(1 + int(3 * self._rng.random()), len(self._stack))
            slots = [self._stack.pop() for _ in range(count)]
        elif self._on_fail_info:
            slots = list(self._constraints)
        elif self._unanswered:
            return [(domain, "request", slot, "?") for slot in self._unanswered]
        else:
            slots = list(self._booking or self._constraints)
        values = self._constraints | self._booking
        return [(domain, "inform", slot, values.get(slot, DONTCARE)) for slot in slots]

    def metrics(self) -> dict[str, float]:
        """How much of the goal was met. A share of nothing is 1, but silence is not precise when something is asked."""
        requests = sum(len(errand.requests) for errand in self.goal)
        bookings = sum(bool(errand.book) for errand in self.goal)
        wanted = {(errand.domain, slot) for errand in self.goal for slot in (*errand.requests, *errand.info)}
        wanted |= {(errand.domain, "ref") for errand in self.goal if errand.book}
        supplied = self._supplied
        return {
            "inform_recall": self._answers / requests if requests else 1.0,
            "inform_precision": len(supplied & wanted) / len(supplied) if supplied else float(not requests),
            "match": self._bookings / bookings if bookings else 1.0,
        }

    def _begin(self, position: int) -> None:
        errand = self.goal[position]
        self._position, self._errand = position, errand
        self._on_fail_info, self._on_fail_book = bool(errand.fail_info), bool(errand.fail_book)
        self._constraints, self._booking = errand.fail_info or errand.info, errand.book | errand.fail_book
        self._unanswered, self._unbooked = list(errand.requests), bool(errand.book)
        self._stack = sorted(self._constraints)
        self._rng.shuffle(self._stack)

    def _push(self, slot: str) -> None:
        if slot in self._stack:
            self._stack.remove(slot)
        self._stack.append(slot)

    def _relax_constraints(self) -> None:
        if not self._on_fail_info:
            self.gave_up = True
            return
        errand = self._errand
        self._on_fail_info, self._constraints = False, errand.info
        heard = self._tracker.values[errand.domain]
        # A constraint that only the first attempt had must be taken back, or nothing would ever match.
        withdrawn = {slot: DONTCARE for slot in errand.fail_info if slot in heard}
        stale = [slot for slot, value in (withdrawn | errand.info).items() if heard.get(slot) != value]
        for slot in sorted(stale, key=lambda slot: (slot in heard, slot)):  # corrections go on top, to be said first
            self._push(slot)

    def _change_booking(self) -> None:
        if self._on_fail_book:
            self._on_fail_book, self._booking = False, self._errand.book
            for slot in self._errand.fail_book:
                self._push(slot)
        elif self._unbooked:
            self.gave_up = True
