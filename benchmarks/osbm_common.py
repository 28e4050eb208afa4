"""What the block model's benchmarks share."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

from probgraph.files.writing import write_json
from probgraph.models.osbm_simulation import planted_graph, planted_weights

torch.set_num_threads(1)


def arguments(description, name, data=False):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / f"{name}.json")
    if data:
        parser.add_argument("--data", type=Path, required=True, help="the folder of real data sets")
    return parser


def timed(function, *args, **kwargs):
    """The result, and the CPU seconds that it took."""
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def record(rows, path, **row):
    """Print a row and save all so far, so that an interrupted run keeps its figures."""
    rows.append({key: round(value, 5) if isinstance(value, float) else value for key, value in row.items()})
    print(rows[-1], flush=True)
    write_json(path, rows)


def planted_with_degree(n_nodes, n_clusters, proportion, strength, arcs_per_node, seed):
    """A directed assortative graph whose bias gives the asked number of arcs."""
    shared = np.arange(n_clusters + 1)
    chances = binom.pmf(shared, n_clusters, proportion**2)
    bias = brentq(lambda b: n_nodes * chances @ expit(b + strength * shared) - arcs_per_node, -60, 10)
    weights = planted_weights("assortative", n_clusters, strength, bias)
    return planted_graph(n_nodes, [proportion] * n_clusters, weights, random_state=seed)
