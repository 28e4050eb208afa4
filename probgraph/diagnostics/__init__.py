"""Whether a fit can be trusted: sampler diagnostics, posterior predictive checks, and a verdict."""

from probgraph.diagnostics.verdict import Diagnosis, diagnose

__all__ = ["Diagnosis", "diagnose"]
