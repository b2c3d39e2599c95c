"""A loan workflow over synthetic applicants: a teaching example of a state machine, and no lending model."""

import numpy as np
from gymnasium import spaces

from rl_lightning import settings
from rl_lightning.envs.state_machine import Data, StateMachineEnv, Transition
from rl_lightning.envs.text import TextMode

STATES = ("Eligible", "Applied", "DocVerified", "PropertyCheck", "Approved", "Rejected")


def qualifies(credit: float, debt: float) -> bool:
    """Compared in float32, as they are observed."""
    return bool(np.float32(credit) >= np.float32(0.3) and np.float32(debt) <= np.float32(0.7))


def is_sound(credit: float, debt: float, collateral: float) -> bool:
    return qualifies(credit, debt) and bool(np.float32(collateral) >= np.float32(0.4))


def _applicant(rng: np.random.Generator) -> Data:
    credit, debt, collateral = rng.random(3).tolist()
    missing = int(rng.integers(3))
    return {"credit": credit, "debt": debt, "collateral": collateral, "missing": missing, "checked": False}


def _features(data: Data) -> list[float]:
    return [data["credit"], data["debt"], data["missing"] / 2, data["collateral"] * data["checked"], data["checked"]]


def _supply_document(data: Data, source: str) -> None:
    if source != "Eligible":
        data["missing"] = max(data["missing"] - 1, 0)


def _decision(name: str, sources: list[str]) -> Transition:
    def is_right(data: Data) -> bool:
        sound = is_sound(data["credit"], data["debt"], data["collateral"])
        return sound and not data["missing"] if name == "Approved" else not sound

    def reward(data: Data) -> float:
        if not is_right(data):
            return -1.0
        return 0.0 if data.get("right") else 1.0  # or rejecting one who reapplies would be rewarded again and again

    return Transition(name, sources, name, effect=lambda data, _: data.update(right=is_right(data)), reward=reward)


class LoanEnv(StateMachineEnv):
    """Approve the sound applicants once their documents are complete, and reject the others."""

    @settings.checked
    def __init__(self, allow_reapply: bool = False, strict: bool = False, render_mode: TextMode | None = None) -> None:
        """
        Args:
            allow_reapply: A rejection does not end the episode, and leads on to Applied.
            strict: Raise on an illegal action.
            render_mode: "ansi" or "human".
        """
        again = ["Rejected"] if allow_reapply else []
        transitions = [
            Transition("Eligible", ["Eligible", "Applied"], "Eligible"),
            Transition("Applied", [*STATES[:4], *again], "Applied", effect=_supply_document),
            Transition("DocVerified", ["Applied"], "DocVerified"),
            Transition("PropertyCheck", ["DocVerified"], "PropertyCheck"),
            _decision("Approved", ["PropertyCheck"]),
            _decision("Rejected", ["Eligible", "PropertyCheck"]),
        ]
        super().__init__(
            STATES,
            transitions,
            start="Eligible",
            final=["Approved"] if again else ["Approved", "Rejected"],
            step_reward=-0.01,
            strict=strict,
            initial_data=_applicant,
            features=_features,
            success=lambda data: data.get("right", False),
            on_enter={"PropertyCheck": lambda data: data.update(checked=True)},
            render_mode=render_mode,
        )
        self.observation_space = spaces.Box(0, 1, self.observation_space.shape)
