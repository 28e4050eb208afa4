"""What is assumed: distributions, Pyro models and their hand-written guides."""

from probgraph.models.gtm import GTMGuide, GTMModel, WeightedRows
from probgraph.models.osbm import OSBMGuide, OSBMModel
from probgraph.models.osbm_simulation import planted_graph, planted_weights
from probgraph.models.parameters import NormalFactor
from probgraph.models.per_pattern import PerPattern

__all__ = [
    "GTMGuide",
    "GTMModel",
    "NormalFactor",
    "OSBMGuide",
    "OSBMModel",
    "PerPattern",
    "WeightedRows",
    "planted_graph",
    "planted_weights",
]
