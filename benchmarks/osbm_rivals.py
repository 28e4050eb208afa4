"""Overlapping methods from PyPI on the Facebook circles, at their defaults. Needs cdlib and networkit.

Also checks our overlapping NMI against cdlib's on every cover found.
"""

import networkit
from cdlib import algorithms
from cdlib.evaluation.internal.onmi import onmi
from osbm_common import arguments, record, timed
from osbm_facebook import NODES, read_ego

from probgraph.metrics import overlapping_nmi


def lfm(graph):
    converted = networkit.nxadapter.nx2nk(graph)
    cover = networkit.community.LFM(converted, networkit.scd.LFMLocal(converted)).run().getCover()
    return [cover.getMembers(subset) for subset in cover.getSubsetIds()]


METHODS = {
    "networkit LFM": lfm,
    "cdlib SLPA": lambda graph: algorithms.slpa(graph).communities,
    "cdlib core expansion": lambda graph: algorithms.core_expansion(graph).communities,
}

options, rows = arguments(__doc__, "osbm_rivals", data=True).parse_args(), []
networkit.setNumberOfThreads(1)
networkit.setSeed(0, False)
for name, method in METHODS.items():
    for ego in NODES:
        graph, circles = read_ego(options.data, ego)
        found, seconds = timed(method, graph.copy())
        found = [set(community) for community in found if len(community) > 1]
        nmi = overlapping_nmi(circles, found, graph)
        gap = abs(nmi - onmi(circles, found, set(graph), variant="MGH"))
        record(rows, options.out, method=name, ego=ego, nmi=100 * nmi, gap_to_cdlib=gap, seconds=seconds)
