"""Scripted experts. They keep no state, so they can label whatever a learner visits. Lengths are in metres."""

import numpy as np
from numpy.linalg import norm

from rl_lightning.envs.loan import STATES, is_sound, qualifies
from rl_lightning.parts import Part

_UP = np.array([0.0, 0.0, 1.0])
_OPEN, _CLOSE = 1.0, -1.0


def _move_by(offset: np.ndarray, fingers: float = 0.0) -> np.ndarray:
    return np.append(np.clip(10 * offset, -1, 1), fingers).astype(np.float32)


class FetchReachExpert(Part):
    """Moves the gripper to the goal."""

    def __call__(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        return _move_by(observation["desired_goal"] - observation["observation"][:3])


class FetchPickAndPlaceExpert(Part):
    """Hovers over the block, descends, grips it, and carries it to the goal."""

    def __call__(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        state = observation["observation"]
        block, to_block, opening = state[3:6], state[3:6] - state[:3], state[9] + state[10]
        if norm(to_block) < 0.02 and opening < 0.056:
            return _move_by(observation["desired_goal"] - block, _CLOSE)
        if norm(to_block[:2]) > 0.02:
            return _move_by(to_block + 0.05 * _UP, _OPEN)
        return _move_by(to_block, _OPEN if norm(to_block) > 0.015 else _CLOSE)


class FetchPushExpert(Part):
    """Goes over the block to a staging point behind it, descends, and pushes along the line to the goal."""

    def __call__(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        gripper, block = observation["observation"][:3], observation["observation"][3:6]
        to_goal, offset = (observation["desired_goal"] - block) * (1 - _UP), gripper - block
        distance = float(norm(to_goal))
        if distance < 0.02:
            return _move_by(np.zeros(3))
        direction = to_goal / distance
        along, height = offset @ direction, offset[2]
        sideways = offset * (1 - _UP) - along * direction
        to_staging = block - 0.065 * direction - gripper
        if along < -0.02 and norm(sideways) < 0.025:  # behind the block
            push = min(0.04, distance / 2) * direction - 1.5 * sideways - height * _UP
            return _move_by(to_staging if height > 0.02 else push)
        if along > -0.045:  # the block is in the way
            return _move_by((0.08 - height) * _UP if height < 0.045 else to_staging + 0.06 * _UP)
        return _move_by(to_staging)


class LoanExpert(Part):
    """Makes the right decision in `rl_lightning/Loan-v0`, in as few steps as the documents allow."""

    def __call__(self, observation: np.ndarray) -> int:
        credit, debt, missing, collateral = observation[len(STATES) : -1]
        match STATES[int(observation[: len(STATES)].argmax())]:
            case "Eligible":
                destination = "Applied" if qualifies(credit, debt) else "Rejected"
            case "Applied" if not qualifies(credit, debt):
                destination = "Eligible"
            case "PropertyCheck" if not is_sound(credit, debt, collateral):
                destination = "Rejected"
            case state if missing or state == "Rejected":
                destination = "Applied"
            case state:
                destination = STATES[min(STATES.index(state) + 1, STATES.index("Approved"))]
        return STATES.index(destination)
