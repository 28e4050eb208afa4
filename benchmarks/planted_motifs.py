"""Graphs with no node features, whose class is decided by a small motif hung on a random base."""

import networkx as nx
import numpy as np
from sklearn.metrics import roc_auc_score

HOUSE, RING, GRID = nx.house_graph(), nx.cycle_graph(5), nx.grid_2d_graph(3, 3)
# The motif of class 1, and that of class 0.
TASKS = {"house or nothing": (HOUSE, None), "house or ring": (HOUSE, RING), "grid or nothing": (GRID, None)}


def motif_graphs(task, n_graphs, seed):
    """Trees grown by preferential attachment, 20 to 39 nodes in either class. The motif's ids start with m."""
    generator, graphs, labels = np.random.default_rng(seed), [], np.arange(n_graphs) % 2
    for label in labels:
        motif = nx.convert_node_labels_to_integers(TASKS[task][1 - label] or nx.Graph())
        size = int(generator.integers(20, 40)) - len(motif)
        graph = nx.union(nx.barabasi_albert_graph(size, 1, seed=generator), motif, rename=("", "m"))
        if motif:
            graph.add_edge(str(generator.integers(size)), f"m{generator.integers(len(motif))}")
        graphs.append(graph)
    return graphs, labels


def motif_auc(classifier, graphs, measure="node_scores"):
    """The mean over the graphs, each explained for the class that it is predicted to have."""
    return np.mean([auc_of(graph, getattr(classifier.explain(graph), measure)) for graph in graphs])


def auc_of(graph, scores):
    return roc_auc_score([node[0] == "m" for node in graph], scores)
