"""A block model in which distance also decides who is linked, fitted variationally and by MCMC."""

import arviz as az
import numpyro
import pyro
import pyro.distributions as dist
import torch

from probgraph import OSBM
from probgraph.inference import fit
from probgraph.models import NormalFactor, OSBMGuide, OSBMModel, planted_weights
from probgraph.models.twins import OSBMTwin


class WithDistance(OSBMModel):
    def __init__(self, n_clusters, distance):
        super().__init__(n_clusters, n_nodes=len(distance))
        self.register_buffer("distance", distance)  # (N, N), in the order of the graph's nodes

    def offset(self):
        return pyro.sample("slope", dist.Normal(0.0, 1.0)) * self.distance


class WithDistanceGuide(OSBMGuide):
    def __init__(self, n_clusters):
        super().__init__(n_clusters)
        self.slope = NormalFactor("slope")

    def forward(self, graph):
        super().forward(graph)
        self.slope()


class WithDistanceTwin(OSBMTwin):  # only MCMC needs this
    def offset(self):
        return numpyro.sample("slope", numpyro.distributions.Normal(0.0, 1.0)) * self.model.distance.numpy()


def simulate(n_nodes=100, weights=None, slope=-1.0):
    """Draw a graph from the model itself, with known parameters."""
    weights = torch.tensor(planted_weights("assortative", 2, bias=-2.5) if weights is None else weights)
    places = torch.randn(n_nodes, 1, dtype=torch.float64)
    model = WithDistance(len(weights) - 1, torch.cdist(places, places))
    truth = {
        "proportions": torch.full((len(weights) - 1,), 0.3),
        "weights": model.layout.to_free(weights),
        "slope": torch.tensor(slope),
    }
    trace = pyro.poutine.trace(pyro.condition(model, truth)).get_trace()
    return trace.nodes["edges"]["value"], model.distance, trace.nodes["memberships"]["value"]


if __name__ == "__main__":
    torch.manual_seed(0)
    graph, distance, _ = simulate()
    plain = OSBM(n_clusters=2, random_state=0).fit(graph)
    result = fit(WithDistance(2, distance), WithDistanceGuide(2), graph, init=plain, random_state=0)

    variational = result.sample_posterior(draws=200, random_state=0)
    sampled = result.sample_posterior(
        "mcmc", draws=300, warmup=100, twin=WithDistanceTwin(result.model), random_state=0
    )
    print("The true slope is -1.")
    print(az.summary(variational, var_names=["slope"], kind="stats"))
    print(az.summary(sampled, var_names=["slope"]))
