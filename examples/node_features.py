"""A block model whose clusters also shift the nodes' features, so that features help to find them."""

import pyro
import pyro.distributions as dist
import torch

from probgraph import OSBM
from probgraph.inference import fit
from probgraph.metrics import bit_error
from probgraph.models import NormalFactor, OSBMGuide, OSBMModel, PerPattern, planted_graph, planted_weights


class WithFeatures(OSBMModel):
    def __init__(self, n_clusters, features):
        super().__init__(n_clusters)
        self.register_buffer("features", features)

    def forward(self, graph):
        memberships = super().forward(graph)
        shape = (self.n_clusters, self.features.shape[1])
        loadings = pyro.sample("loadings", dist.Normal(0.0, 2.0).expand(shape).to_event(2))
        # PerPattern lets the ELBO sum over the memberships. A plain Normal of them would be refused.
        given_pattern = PerPattern(lambda z: dist.Normal(z @ loadings, 1.0).to_event(1), memberships)
        pyro.sample("features", given_pattern, obs=self.features)


class WithFeaturesGuide(OSBMGuide):
    def __init__(self, n_clusters, n_features):
        super().__init__(n_clusters)
        self.loadings = NormalFactor("loadings", (n_clusters, n_features))

    def forward(self, graph):
        super().forward(graph)
        self.loadings()


LOADINGS = torch.tensor([[3.0, 0.0, 2.0], [0.0, 3.0, -2.0]], dtype=torch.float64)


def simulate():
    """A graph too sparse to place every node, and features that tell the rest."""
    weights = planted_weights("assortative", 2, strength=2.5, bias=-5.5)
    graph, memberships = planted_graph(150, [0.35, 0.35], weights, random_state=0)
    return graph, torch.normal(torch.tensor(memberships) @ LOADINGS, 1.0), memberships


if __name__ == "__main__":
    torch.manual_seed(0)
    graph, features, memberships = simulate()
    plain = OSBM(n_clusters=2, random_state=0).fit(graph)
    result = fit(WithFeatures(2, features), WithFeaturesGuide(2, 3), graph, init=plain, random_state=0)

    draws = result.sample_posterior(draws=100, dims={"loadings": ["cluster", "feature"]}, random_state=0)
    means = draws.posterior["memberships"].mean(("chain", "draw")).values
    print(f"Wrong bits from the graph alone: {bit_error(memberships, plain.memberships_):.1%}")
    print(f"Wrong bits with the features: {bit_error(memberships, means):.1%}")
