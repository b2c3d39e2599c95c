"""Sequences of observations, in the form in which they pass through a loss to a network that carries a state.

They stand where a batch has its observations, as a dictionary of the frames [sequences, time, ...] and the entries
below. A network gives one row of outputs for each entry of `ROWS`, so a loss reads as it does without recurrence.
"""

from typing import Any

from torch import Tensor

from rl_lightning.batch import Leaf, Tree, map_leaves, named_leaves

STATE = "/state"  # [sequences, size]: of all the agent's recurrent networks, before the first frame
BURN_IN = "/burn_in"  # optional, [sequences, time]: as `START`, for the first frames, which get no gradient
START = "/start"  # [sequences, time]: for each other frame, whether the state is set to zero before it
ROWS = "/rows"  # [sequences, rows]: the times whose outputs are wanted, counted from the end of the burn-in
_BESIDE_FRAMES = (STATE, BURN_IN, START, ROWS)

# The fields that a stored step has for this.
CARRIED, EPISODE_STEP = "carried_state", "episode_step"


def are_sequences(observation: Any) -> bool:
    return isinstance(observation, dict) and STATE in observation


def frames_of(sequences: dict[str, Leaf]) -> Tree[Leaf]:
    frames = {key: entry for key, entry in sequences.items() if key not in _BESIDE_FRAMES}
    return frames.get("", frames)


def with_frames(sequences: dict[str, Leaf], frames: Tree[Leaf]) -> dict[str, Leaf]:
    return named_leaves(frames) | {key: sequences[key] for key in _BESIDE_FRAMES if key in sequences}


def burn_in_of(sequences: dict[str, Tensor]) -> int:
    return sequences[BURN_IN].shape[1] if BURN_IN in sequences else 0


def pick_rows(values: Tensor, rows: Tensor) -> Tensor:
    """From [sequences, time, ...] to [sequences × rows, ...]."""
    index = rows.view(*rows.shape, *[1] * (values.ndim - 2)).expand(*rows.shape, *values.shape[2:])
    return values.gather(1, index).flatten(0, 1)


def picked_frames(sequences: dict[str, Tensor]) -> Tree[Tensor]:
    """The observations of the wanted rows, for a network that carries no state."""
    rows = sequences[ROWS] + burn_in_of(sequences)
    return map_leaves(lambda frames: pick_rows(frames, rows), frames_of(sequences))
