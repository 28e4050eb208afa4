"""NumPyro twins of the Pyro models, for MCMC. Importing them loads JAX."""

from probgraph.models.twins.gtm import GTMTwin
from probgraph.models.twins.osbm import OSBMTwin

__all__ = ["GTMTwin", "OSBMTwin"]
