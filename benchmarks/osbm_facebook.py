"""Overlapping NMI × 100 with the circles of six Facebook ego networks, given their true number."""

import networkx as nx
import numpy as np
from osbm_common import arguments, record, timed

from probgraph import OSBM
from probgraph.metrics import best_match_f1, overlapping_nmi

NODES = {348: 227, 414: 159, 686: 170, 698: 66, 1684: 792, 1912: 755}  # the edge files omit isolated nodes


def read_ego(folder, ego):
    graph = nx.empty_graph(NODES[ego])
    graph.add_edges_from(
        np.loadtxt(folder / "facebook" / f"fb_{ego}.edges.tsv", skiprows=1, dtype=int).tolist()
    )
    lines = (folder / "facebook" / f"fb_{ego}.communities.txt").read_text().splitlines()
    return graph, [set(map(int, line.split())) for line in lines]


def main():
    parser = arguments(__doc__, "osbm_facebook", data=True)
    parser.add_argument("--graph-seeds", type=int, default=3)
    parser.add_argument("--free-seeds", type=int, default=1)
    options, rows = parser.parse_args(), []
    for guide, seeds in (("graph", options.graph_seeds), ("free", options.free_seeds)):
        for seed in range(seeds):
            for ego in NODES:
                graph, circles = read_ego(options.data, ego)
                fit, seconds = timed(
                    OSBM(len(circles), guide=guide, device="cpu", random_state=seed).fit, graph
                )
                record(
                    rows, options.out, guide=guide, ego=ego, seed=seed,
                    nmi=100 * overlapping_nmi(circles, fit.communities_, graph),
                    f1=100 * best_match_f1(circles, fit.communities_), circles=len(circles),
                    used=sum(map(bool, fit.communities_)), start=fit.start_, seconds=seconds,
                )  # fmt: skip
        if seeds:
            print(guide, np.mean([row["nmi"] for row in rows if row["guide"] == guide]))


if __name__ == "__main__":
    main()
