"""Learning which computation to run next (Callaway, Gul, Krueger, Griffiths and Lieder, 2018)."""

from rl_lightning.metareasoning.baselines import BlinkeredPolicy, FullDeliberationPolicy, MetaGreedyPolicy
from rl_lightning.metareasoning.bmps import BMPS
from rl_lightning.metareasoning.explanations import advise, policy_tree
from rl_lightning.metareasoning.information import features
from rl_lightning.metareasoning.people import compare_people, read_clicks
from rl_lightning.metareasoning.policies import BMPSPolicy, MaxQPolicy, PreferencePolicy
from rl_lightning.metareasoning.rollouts import read_rollouts, regress, write_rollouts
from rl_lightning.metareasoning.search import LearnedSearch, PriorityPolicy
from rl_lightning.metareasoning.simulation import exact_value, q_error, simulate
from rl_lightning.metareasoning.solver import OptimalExpert, solve

__all__ = ["BMPS", "BMPSPolicy", "LearnedSearch", "MaxQPolicy", "PreferencePolicy", "PriorityPolicy"]
__all__ += ["BlinkeredPolicy", "FullDeliberationPolicy", "MetaGreedyPolicy", "OptimalExpert"]
__all__ += ["advise", "exact_value", "features", "policy_tree", "q_error", "simulate", "solve"]
__all__ += ["compare_people", "read_clicks", "read_rollouts", "regress", "write_rollouts"]
