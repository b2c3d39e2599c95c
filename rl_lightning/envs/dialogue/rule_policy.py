"""A hand-written system for the dialogue task."""

import numpy as np
from numpy.typing import ArrayLike

from rl_lightning.envs.dialogue import corpus
from rl_lightning.envs.dialogue.ontology import BOOKING, GENERAL, NONE, REQUESTABLE, SystemAct
from rl_lightning.envs.dialogue.tracker import BIT_NAMES, BOOKED, DOMAIN, INFORMED, MATCHES, PENDING, STATUS
from rl_lightning.envs.dialogue.vocabulary import Vocabulary
from rl_lightning.errors import SettingError
from rl_lightning.parts import Part

_REQMORE = [(GENERAL, "reqmore", NONE)]


class RulePolicy(Part):
    """An expert for `rl_lightning/Dialogue-v0`. It decides from the observation alone, so it can label any state.

    In the domain that the user last mentioned, it does the first that applies: say that nothing matches; answer the
    pending requests; complete a booking that the user has begun; ask whether there is anything else.
    """

    def __init__(self) -> None:
        self._vocabulary: Vocabulary | None = None  # found at the first call, so that a checkpoint loads without data

    def __call__(self, observation: ArrayLike) -> int:
        bits = np.asarray(observation)
        if bits.shape != (len(BIT_NAMES),):
            raise SettingError(
                f"RulePolicy needs one observation of rl_lightning/Dialogue-v0, of shape ({len(BIT_NAMES)},), "
                f"not one of shape {bits.shape}."
            )
        if self._vocabulary is None:
            self._vocabulary = corpus.load().vocabulary
        action = self._vocabulary.nearest(tuple(sorted(_choose(bits.tolist()))))
        assert action is not None  # each act that the rules choose is an action by itself
        return action


def _choose(bits: list[int]) -> list[SystemAct]:
    domain = next((domain for domain, position in DOMAIN.items() if bits[position]), None)
    if domain is None:
        return _REQMORE
    if domain in MATCHES and bits[MATCHES[domain]]:
        return [(domain, "nooffer", NONE)]
    # A reference comes with the booking.
    if pending := [slot for slot in REQUESTABLE[domain] if slot != "ref" and bits[PENDING[domain, slot]]]:
        return [(domain, "inform", slot) for slot in pending]
    begun = any(bits[STATUS[domain, slot] + 2] for slot in BOOKING[domain])  # unset, dontcare, set
    # A user who gives booking values again has not accepted the booking: another policy may have made it too early.
    if begun and (not bits[BOOKED[domain]] or any(bits[INFORMED[domain, slot]] for slot in BOOKING[domain])):
        unset = [slot for slot in BOOKING[domain] if bits[STATUS[domain, slot]]]
        return [(domain, "request", slot) for slot in unset] or [(domain, "book", NONE)]
    return _REQMORE
