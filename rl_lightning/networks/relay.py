"""The inputs of a policy that learns by relay hindsight (Luo et al., 2023): one goal for each of its two tasks."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_lightning.batch import Tree, named_leaves
from rl_lightning.errors import SettingError
from rl_lightning.networks.observations import Observations
from rl_lightning.networks.preprocessing import Preprocessor

OBSERVED, ACHIEVED, DESIRED = "observation", "achieved_goal", "desired_goal"
RELAYED = "/relayed"  # an optional entry of an observation, [batch]: whether its goal is one for the gripper


class RelayPreprocessor(Preprocessor):
    """Makes `desired_goal` twice as wide: the object's goal, then the gripper's. The one not pursued is zero."""

    gripper: Tensor

    def __init__(
        self, observations: Observations, gripper: list[int], normalize: bool, clip: float, min_std: float
    ) -> None:
        """`gripper` lists the entries of `observation` that hold the gripper's position."""
        super().__init__(observations, normalize, clip, min_std)
        shapes: list[tuple[int, ...]] = [
            getattr(observations.leaves.get(key), "shape", ()) for key in (OBSERVED, ACHIEVED, DESIRED)
        ]
        vectors = all(isinstance(observations.leaves.get(key), spaces.Box) for key in (OBSERVED, ACHIEVED, DESIRED))
        if not vectors or set(map(len, shapes)) != {1}:
            raise SettingError(
                f"relay needs a Dict of the vectors {OBSERVED}, {ACHIEVED} and {DESIRED}, not {observations.space}."
            )
        if (len(gripper),) != shapes[2] or max(gripper) >= shapes[0][0]:
            raise SettingError(
                f"relay must list {shapes[2][0]} entries of {OBSERVED}, from 0 to {shapes[0][0] - 1}, not {gripper}. "
                "They hold the gripper's position, in the coordinates of the goals."
            )
        assert isinstance(self.space, spaces.Dict)
        self.space[DESIRED] = spaces.Box(-np.inf, np.inf, (2 * len(gripper),))
        self.register_buffer("gripper", torch.tensor(gripper), persistent=False)

    def forward(self, observation: Tree[Tensor]) -> Tree[Tensor]:
        given, prepared = named_leaves(observation), named_leaves(super().forward(observation))
        if RELAYED not in given:
            return prepared | {DESIRED: torch.cat([prepared[DESIRED], torch.zeros_like(prepared[DESIRED])], -1)}
        # The gripper goes where no real goal lies, so its goal is standardised as its position is.
        inputs = given[OBSERVED].float().index_copy(-1, self.gripper, given[DESIRED].float())
        own, relayed = self.steps[self.keys.index(OBSERVED)](inputs)[:, self.gripper], given[RELAYED][:, None]
        return prepared | {DESIRED: torch.cat([prepared[DESIRED] * ~relayed, own * relayed], -1)}
