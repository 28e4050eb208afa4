"""How models are fitted."""

from probgraph.inference.elbo import JaakkolaJordanELBO
from probgraph.inference.extension import FitResult, fit

__all__ = ["FitResult", "JaakkolaJordanELBO", "fit"]
