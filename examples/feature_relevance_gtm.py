"""A GTM with a prior scale for each feature, which shrinks for features that the map does not need."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

from probgraph import GTM
from probgraph.inference import fit
from probgraph.models import GTMGuide, GTMModel, NormalFactor


class RelevanceGTM(GTMModel):
    def weights_prior(self, precision):
        n_features = self.weights_shape[1]
        relevance = pyro.sample("relevance", dist.LogNormal(-1.0, 2.0).expand([n_features]).to_event(1))
        return dist.Normal(0.0, relevance).expand(self.weights_shape).to_event(2)


class RelevanceGuide(GTMGuide):
    def __init__(self, n_features):
        super().__init__()
        self.relevance = NormalFactor("relevance", (n_features,), positive=True)

    def forward(self, rows):
        self.relevance()
        super().forward(rows)


LATTICE = {"grid": (10, 10), "basis": (3, 3)}


def simulate():
    """Three columns that lie on a surface, and two of noise alone."""
    random = np.random.default_rng(0)
    u, v = random.uniform(-1, 1, (2, 400))
    table = pd.DataFrame({"u": u, "v": v, "saddle": u * v, "noise 1": 0.0, "noise 2": 0.0})
    return table + 0.1 * random.normal(size=table.shape)


if __name__ == "__main__":
    table = simulate()
    plain = GTM(**LATTICE).fit(table)
    result = fit(RelevanceGTM(**LATTICE), RelevanceGuide(5), table, init=plain, random_state=0)

    draws = result.sample_posterior(draws=100, dims={"relevance": ["feature"]}, random_state=0)
    print(draws.posterior["relevance"].mean(("chain", "draw")).to_series().round(2))
