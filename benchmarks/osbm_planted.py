"""Planted graphs: the default fit beside one from the truth, and how often "auto" finds the true Q."""

from itertools import product

import numpy as np
from osbm_common import arguments, record, timed

from probgraph import OSBM
from probgraph.metrics import bit_error
from probgraph.models.osbm_simulation import planted_graph, planted_weights

KINDS = [("assortative", True), ("hubs", True), ("cyclic", True), ("assortative", False)]


def draw(kind, directed, n_nodes, n_clusters, seed):
    proportions = np.resize([0.1, 0.3] if kind == "hubs" else [0.2], n_clusters)
    weights = planted_weights(kind, n_clusters, strength=3.5, bias=-np.log(n_nodes))
    return planted_graph(n_nodes, proportions, weights, directed=directed, random_state=seed)


parser = arguments(__doc__, "osbm_planted")
parser.add_argument("--seeds", type=int, default=1)
options, rows = parser.parse_args(), []

for seed in range(options.seeds):
    for (kind, directed), n_nodes in product(KINDS, (100, 200, 400, 800)):
        graph, truth = draw(kind, directed, n_nodes, 4, 1000 * seed + n_nodes)
        fit, seconds = timed(OSBM(4, device="cpu", random_state=seed).fit, graph)
        oracle = OSBM(4, init=truth, device="cpu").fit(graph)
        errors = [bit_error(truth, x.memberships_) for x in (fit, oracle)]
        record(
            rows, options.out, task="recovery", kind=kind, directed=directed, nodes=n_nodes, seed=seed,
            bit_error=errors[0], bit_error_from_truth=errors[1], elbo_gain=fit.elbo_ - oracle.elbo_,
            seconds=seconds,
        )  # fmt: skip
    for (kind, directed), n_clusters in [*product(KINDS, range(2, 7)), (KINDS[0], 0), (KINDS[-1], 0)]:
        graph, _ = draw(kind, directed, 300, n_clusters, 1000 * seed + 10 * n_clusters + len(kind))
        fit, seconds = timed(OSBM(device="cpu", random_state=seed).fit, graph)
        record(
            rows, options.out, task="auto", kind=kind, directed=directed, seed=seed,
            clusters=n_clusters, found=fit.n_clusters_, seconds=seconds,
        )  # fmt: skip

gaps = [row["bit_error"] - row["bit_error_from_truth"] for row in rows if row["task"] == "recovery"]
print(f"Within 0.01 of a fit from the truth: {sum(gap <= 0.01 for gap in gaps)} of {len(gaps)}")
hits = [row["found"] == row["clusters"] for row in rows if row["task"] == "auto" and row["clusters"]]
print(f"True number of clusters: {sum(hits)} of {len(hits)}")
