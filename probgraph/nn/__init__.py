"""Torch and PyG modules: the GTM aggregator, and the classifier network around it."""

from probgraph.nn.aggregation import GTMAggregation

__all__ = ["GTMAggregation"]
