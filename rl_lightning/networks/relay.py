"""The inputs of a policy that learns by relay hindsight (Luo et al., 2023): one goal for each of its two tasks."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_lightning.batch import Tree, named_leaves
from rl_lightning.errors import SettingError
from rl_lightning.networks.moments import Standardizer
from rl_lightning.networks.observations import Observations
from rl_lightning.networks.preprocessing import Preprocessor

OBSERVED, ACHIEVED, DESIRED = "observation", "achieved_goal", "desired_goal"
RELAYED = "/relayed"  # an optional entry of an observation, [batch]: whether its goal is one for the gripper


class RelayPreprocessor(Preprocessor):
    """Makes `desired_goal` twice as wide: the way from the object to its goal, then that from the gripper to its own.

    The one that is not pursued is zero. The paper gives the goals themselves.
    """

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
        goal, standardizer = given[DESIRED].float(), self.steps[self.keys.index(OBSERVED)].standardizer
        relayed = given[RELAYED][:, None] if RELAYED in given else torch.zeros_like(goal, dtype=torch.bool)
        ways = torch.stack(
            [(goal - given[ACHIEVED]) * ~relayed, (goal - given[OBSERVED][:, self.gripper]) * relayed], 1
        )
        if isinstance(standardizer, Standardizer):  # in units of the gripper's own deviation
            ways = (ways * standardizer.scale[self.gripper]).clamp(-standardizer.clip, standardizer.clip)
        return prepared | {DESIRED: ways.flatten(1).float()}
