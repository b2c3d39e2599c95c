"""Learning from experts: behavioural cloning, DAgger, and scripted experts."""

from rl_lightning.imitation.bc import BC
from rl_lightning.imitation.dagger import DAgger
from rl_lightning.imitation.experts import FetchPickAndPlaceExpert, FetchPushExpert, FetchReachExpert, LoanExpert

__all__ = ["BC", "DAgger", "FetchPickAndPlaceExpert", "FetchPushExpert", "FetchReachExpert", "LoanExpert"]
