"""A block model in which each node has its own tendency to send and to receive arcs."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from probgraph import OSBM
from probgraph.inference import fit
from probgraph.models import NormalFactor, OSBMGuide, OSBMModel, planted_weights


class WithEffects(OSBMModel):
    def offset(self):
        effects = dist.Normal(torch.zeros(self.n_nodes), 0.5).to_event(1)
        return pyro.sample("sending", effects)[:, None] + pyro.sample("receiving", effects)


class WithEffectsGuide(OSBMGuide):
    def __init__(self, n_clusters, n_nodes):
        super().__init__(n_clusters)
        self.sending = NormalFactor("sending", (n_nodes,))
        self.receiving = NormalFactor("receiving", (n_nodes,))

    def forward(self, graph):
        super().forward(graph)
        self.sending()
        self.receiving()


def simulate(n_nodes=80):
    model = WithEffects(2, n_nodes=n_nodes)
    weights = model.layout.to_free(torch.tensor(planted_weights("assortative", 2, bias=-2.0)))
    planted = pyro.condition(model, {"proportions": torch.full((2,), 0.35), "weights": weights})
    sites = pyro.poutine.trace(planted).get_trace().nodes
    return {name: sites[name]["value"] for name in ("edges", "sending", "receiving")}


if __name__ == "__main__":
    torch.manual_seed(0)
    truth = simulate()
    graph = truth["edges"]
    plain = OSBM(n_clusters=2, random_state=0).fit(graph)
    result = fit(WithEffects(2), WithEffectsGuide(2, len(graph)), graph, init=plain, random_state=0)

    draws = result.sample_posterior(
        draws=100, dims={"sending": ["node"], "receiving": ["node"]}, random_state=0
    )
    for name in ("sending", "receiving"):
        correlation = np.corrcoef(draws.posterior[name].mean(("chain", "draw")), truth[name])[0, 1]
        print(f"{name}: correlation with the true effects {correlation:.2f}")
