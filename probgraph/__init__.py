"""Probabilistic models for graphs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from probgraph.errors import InputError

__version__ = "0.1.0"

# Resolved on first use, so that importing the package does not pay for torch.
_HOMES = {
    "GTM": "probgraph.estimators.gtm",
    "GTMClassifier": "probgraph.estimators.gtm_landscapes",
    "GTMRegressor": "probgraph.estimators.gtm_landscapes",
    "OSBM": "probgraph.estimators.osbm",
    "GraphClassifier": "probgraph.estimators.graph_classifier",
    "load": "probgraph.estimators.base",
    "read_graph": "probgraph.files.graphs",
}

__all__ = [
    "GTM",
    "OSBM",
    "GTMClassifier",
    "GTMRegressor",
    "GraphClassifier",
    "InputError",
    "load",
    "read_graph",
]

if TYPE_CHECKING:
    from probgraph.estimators.base import load
    from probgraph.estimators.graph_classifier import GraphClassifier
    from probgraph.estimators.gtm import GTM
    from probgraph.estimators.gtm_landscapes import GTMClassifier, GTMRegressor
    from probgraph.estimators.osbm import OSBM
    from probgraph.files.graphs import read_graph


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'probgraph' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
