"""Small labelled graphs for the classifier's tests."""

import networkx as nx
import numpy as np
import torch
from torch_geometric.data import Data

QUICK = {"hidden": 6, "grid": (4, 5), "basis": (3, 3), "epochs": 2, "patience": 2}
_LONGER = {**QUICK, "epochs": 20, "patience": 20, "dropout": 0.1}
LEARNING = {
    "paper": {**_LONGER, "preset": "paper", "pretrain_rate": 0.02, "readout_rate": 0.02},
    "tuned": {**_LONGER, "cycles": 2, "rate": 0.02},
}


def rings_and_stars(n_graphs=40, seed=0):
    """Only the edges tell the classes apart: sizes, atoms and charges are random."""
    generator = np.random.default_rng(seed)
    graphs, labels = [], []
    for index in range(n_graphs):
        size = int(generator.integers(5, 10))
        graph = nx.cycle_graph(size) if index % 2 else nx.star_graph(size - 1)
        for values in graph.nodes.values():
            values.update(atom=str(generator.choice(["C", "N", "O"])), charge=float(generator.normal(5, 2)))
        graphs.append(graph)
        labels.append("ring" if index % 2 else "star")
    return graphs, labels


def random_data(sizes, width=5, directed=False, one_hot=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    graphs = []
    for index, size in enumerate(sizes):
        linked = (torch.rand(size, size, generator=generator) < 0.25).fill_diagonal_(False)
        x = torch.randn(size, width, generator=generator)
        x = torch.eye(width)[x.argmax(1)] if one_hot else x
        graphs.append(
            Data(x, (linked if directed else linked | linked.T).nonzero().T, y=torch.tensor([index % 2]))
        )
    return graphs


def write_tu(folder, graphs, labels, name="TOY"):
    folder.mkdir(parents=True)
    union = nx.disjoint_union_all(graphs)
    classes = sorted(set(labels))
    lines = {
        "A": [f"{source + 1}, {target + 1}" for source, target in union.to_directed().edges],
        "graph_indicator": [number for number, graph in enumerate(graphs, 1) for _ in graph],
        "graph_labels": [classes.index(label) + 1 for label in labels],
        "node_labels": ["CNO".index(atom) for _, atom in union.nodes(data="atom")],
        "node_attributes": [charge for _, charge in union.nodes(data="charge")],
    }
    for part, rows in lines.items():
        (folder / f"{name}_{part}.txt").write_text("".join(f"{row}\n" for row in rows))
    return folder
