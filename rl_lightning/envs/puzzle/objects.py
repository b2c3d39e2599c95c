"""The kinds of object. A board is an array [height, width] whose cells have one bit for each kind."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

# In the order of their bits and planes, each with its symbol in a map. A monster's heading has none.
SYMBOLS = {
    "player": "P",
    "wall": "#",
    "goal": "G",
    "gold": "$",
    "dirt": ":",
    "yellow_key": "y",
    "yellow_door": "Y",
    "red_key": "r",
    "red_door": "R",
    "blue_key": "b",
    "blue_door": "B",
    "parcel": "p",
    "depot": "D",
    "rock": "O",
    "coconut": "c",
    "monster": "M",
    **{f"monster_{heading}": "" for heading in ("right", "down", "left", "up")},
    **{f"gem_{number}": str(number) for number in range(1, 10)},
}
BITS = {name: 1 << i for i, name in enumerate(SYMBOLS)}

PLAYER, WALL, GOAL, GOLD, DIRT = (BITS[name] for name in ("player", "wall", "goal", "gold", "dirt"))
YELLOW_KEY, RED_KEY, BLUE_KEY = (BITS[f"{colour}_key"] for colour in ("yellow", "red", "blue"))
YELLOW_DOOR, RED_DOOR, BLUE_DOOR = (BITS[f"{colour}_door"] for colour in ("yellow", "red", "blue"))
PARCEL, DEPOT, ROCK, COCONUT, MONSTER = (BITS[name] for name in ("parcel", "depot", "rock", "coconut", "monster"))
FIRST_HEADING, FIRST_GEM, N_GEMS = BITS["monster_right"], BITS["gem_1"], 9
KEYS, HEADINGS = YELLOW_KEY | RED_KEY | BLUE_KEY, 15 * FIRST_HEADING

DX, DY = (1, 0, -1, 0), (0, 1, 0, -1)  # right, down, left, up; y grows downwards


def gems(*numbers: int) -> int:
    """The bits of some gems, which are numbered from 1."""
    return sum(FIRST_GEM << (number - 1) for number in set(numbers))


@dataclass(frozen=True)
class Level:
    """A family of boards, and what wins on them."""

    generate: Callable[[np.ndarray, np.random.Generator], np.ndarray]  # a board, from a copy of the frame
    objects: int  # the kinds that can appear
    frame: np.ndarray  # a board with only the walls around it
    max_steps: int = 200
    needs: dict[int, int] = field(default_factory=dict)  # for a gem's number, the gems that must be gone before it
    all_gone: int = 0  # to win, beside gold and coconuts
    one_gone: int = 0

    @property
    def planes(self) -> list[str]:
        """The names of the observation's planes."""
        return [name for name, bit in BITS.items() if bit & self.objects]
