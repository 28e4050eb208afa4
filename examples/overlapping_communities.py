"""Find overlapping communities in a planted graph, score them, and predict hidden links."""

import numpy as np
from sklearn.metrics import roc_auc_score

from probgraph import OSBM
from probgraph.metrics import overlapping_nmi
from probgraph.models import planted_graph, planted_weights

weights = planted_weights("assortative", 3, strength=3.5, bias=-4.0)
planted, truth = planted_graph(150, [0.3, 0.25, 0.2], weights, directed=False, random_state=0)
graph = planted.to_networkx()

hidden = np.random.default_rng(0).choice(150, size=(1_000, 2))
osbm = OSBM(n_clusters="auto", random_state=0).fit(graph, unobserved=hidden)

print(f"{osbm.n_clusters_} clusters, of sizes {[len(community) for community in osbm.communities_]}")
print(f"Overlapping NMI with the truth: {overlapping_nmi(truth, osbm.memberships_):.2f}")
auc = roc_auc_score([graph.has_edge(i, j) for i, j in hidden], osbm.predict_proba(hidden))
print(f"AUC on the hidden pairs: {auc:.2f}")
print(osbm.to_frame().round(2).head())
print(osbm.missing_links(5))
