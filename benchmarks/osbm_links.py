"""AUC on a held-out tenth of the edges and as many non-edges, beside Adamic–Adar."""

from itertools import product

import networkx as nx
import numpy as np
from osbm_common import arguments, record, timed
from sklearn.metrics import roc_auc_score

from probgraph import OSBM, read_graph

parser = arguments(__doc__, "osbm_links", data=True)
parser.add_argument("--clusters", type=int, nargs="+", default=[8, 16])
parser.add_argument("--seeds", type=int, default=1)
options, rows = parser.parse_args(), []

CASES = [("blogs", False, "assortative"), ("blogs", False, "full"), ("email", True, "full")]
for n_clusters, (name, directed, structure) in product(options.clusters, CASES):
    graph = read_graph(options.data / name / "edges.tsv", directed=directed)
    for seed in range(options.seeds):
        random, count = np.random.default_rng(seed), graph.number_of_edges() // 10
        kinds = [
            sorted(tuple(pair if directed else sorted(pair)) for pair in pairs)
            for pairs in (graph.edges, nx.non_edges(graph))
        ]
        hidden = [pairs[k] for pairs in kinds for k in random.choice(len(pairs), count, replace=False)]
        labels, seen = np.repeat([1, 0], count), graph.copy()
        seen.remove_edges_from(hidden[:count])
        osbm = OSBM(n_clusters, structure=structure, device="cpu", random_state=seed)
        seconds = timed(osbm.fit, seen, unobserved=hidden)[1]
        # Adamic–Adar has no direction.
        baseline = [score for _, _, score in nx.adamic_adar_index(seen.to_undirected(), hidden)]
        record(
            rows, options.out, graph=name, structure=structure, seed=seed, clusters=osbm.n_clusters_, seconds=seconds,
            auc=roc_auc_score(labels, osbm.predict_proba(hidden)), adamic_adar=roc_auc_score(labels, baseline),
        )  # fmt: skip
