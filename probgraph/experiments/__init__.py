"""Cross-validated classification runs that survive a crash, and comparisons between them."""

from probgraph.experiments.comparison import compare_runs
from probgraph.experiments.protocol import cross_validate
from probgraph.experiments.runs import FoldsFailed, Run, load_run
from probgraph.files.collections import read_collection

__all__ = ["FoldsFailed", "Run", "compare_runs", "cross_validate", "load_run", "read_collection"]
