"""Time, memory and bit error of the default fit on planted graphs of 100,000 and 1,000,000 nodes."""

import resource

from osbm_common import arguments, planted_with_degree, record, timed

from probgraph import OSBM
from probgraph.inference.osbm_search import begin
from probgraph.inference.osbm_updates import Problem
from probgraph.metrics import bit_error

parser = arguments(__doc__, "osbm_scale")
parser.add_argument("--nodes", type=int, nargs="+", default=[100_000, 1_000_000])
options, rows = parser.parse_args(), []
OSBM(2, random_state=0).fit(planted_with_degree(200, 2, 0.2, 3.0, 10, seed=0)[0])  # pay for imports first

for n_nodes in options.nodes:
    (graph, truth), simulation = timed(planted_with_degree, n_nodes, 8, 0.1, 4.0, 5, seed=0)
    fit, seconds = timed(OSBM(8, device="cpu", random_state=0).fit, graph)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    oracle = begin(Problem.of(fit.model_, fit.guide_, graph), "truth", truth).updates
    first_five = timed(oracle.run, 5, tol=0)[1]
    oracle.run(fit.max_iter, fit.tol)
    record(
        rows,
        options.out,
        nodes=n_nodes,
        arcs=graph.edges.shape[1],
        simulation_seconds=simulation,
        fit_seconds=seconds,
        iteration_seconds=first_five / 5,
        peak_gb=peak,
        bit_error=bit_error(truth, fit.memberships_),
        bit_error_from_truth=bit_error(truth, oracle.factor.mean),
    )
