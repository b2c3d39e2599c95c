"""Causal hierarchies (Fredslund and co-authors, 2021): tiers that choose where to be, over a mover that walks there."""

from rl_lightning.hierarchy.counterfactual import Counterfactual
from rl_lightning.hierarchy.experiments import causal_graph
from rl_lightning.hierarchy.graph import CausalGraph
from rl_lightning.hierarchy.teleporter import MetaTeleporter, Teleporter

__all__ = ["CausalGraph", "Counterfactual", "MetaTeleporter", "Teleporter", "causal_graph"]
