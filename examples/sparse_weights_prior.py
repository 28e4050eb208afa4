"""A block model with a Laplace prior of unknown scale, which pulls needless weights to zero."""

import pyro
import pyro.distributions as dist
import torch

from probgraph import OSBM
from probgraph.inference import fit
from probgraph.models import NormalFactor, OSBMGuide, OSBMModel, planted_graph, planted_weights


class SparseWeights(OSBMModel):
    def weights_prior(self):
        scale = pyro.sample("scale", dist.LogNormal(-1.0, 0.5))
        scales = torch.cat([scale.expand(self.layout.size - 1), torch.tensor([4.0])])  # the bias comes last
        return dist.Laplace(0.0, scales).to_event(1)


class SparseWeightsGuide(OSBMGuide):
    def __init__(self, n_clusters):
        super().__init__(n_clusters)
        self.scale = NormalFactor("scale", positive=True)

    def forward(self, graph):
        self.scale()
        super().forward(graph)


WEIGHTS = planted_weights("assortative", 3, bias=-3.0)

if __name__ == "__main__":
    graph, memberships = planted_graph(80, [0.3] * 3, WEIGHTS, random_state=0)
    plain = OSBM(n_clusters=3, random_state=0).fit(graph)
    result = fit(SparseWeights(3), SparseWeightsGuide(3), graph, init=plain, random_state=0)

    draws = result.sample_posterior(draws=100, random_state=0)
    print("Gaussian prior:", plain.weights_.round(2), sep="\n")
    print("Laplace prior:", draws.posterior["weights"].mean(("chain", "draw")).values.round(2), sep="\n")
