"""A whole default fit beside the paper's algorithm: 5,000 nodes, four clusters, mean degree ten."""

from osbm_common import arguments, planted_with_degree, record, timed

from probgraph import OSBM
from probgraph.metrics import bit_error

options, rows = arguments(__doc__, "osbm_speed").parse_args(), []
OSBM(2, random_state=0).fit(planted_with_degree(200, 2, 0.2, 3.0, 10, seed=0)[0])  # pay for imports first
graph, truth = planted_with_degree(5_000, 4, 0.2, 3.0, 10, seed=0)
for bound in ("pattern", "pairwise"):
    fit, seconds = timed(OSBM(4, bound=bound, device="cpu", random_state=0).fit, graph)
    record(rows, options.out, bound=bound, seconds=seconds, bit_error=bit_error(truth, fit.memberships_))
