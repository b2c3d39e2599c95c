"""Names for what Gymnasium's `reset` and `step` take and return."""

from typing import Any

import numpy as np
from gymnasium.core import ObsType

Info = dict[str, Any]
Options = dict[str, Any]  # of `reset`
Choice = int | np.integer  # an action of a Discrete space
ResetResult = tuple[ObsType, Info]
StepResult = tuple[ObsType, float, bool, bool, Info]
