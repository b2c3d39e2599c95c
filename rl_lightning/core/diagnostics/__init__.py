"""What a run logs so that its curves can explain it."""

from rl_lightning.core.diagnostics.callback import Diagnostics
from rl_lightning.core.diagnostics.measures import ValueUnits

__all__ = ["Diagnostics", "ValueUnits"]
