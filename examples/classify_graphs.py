"""Cross-validate the GTM network beside one that sees no edges, then save a model and use it."""

from pathlib import Path
from tempfile import TemporaryDirectory

import networkx as nx
import numpy as np

from probgraph import GraphClassifier, load
from probgraph.experiments import compare_runs, cross_validate

generator = np.random.default_rng(0)


def make_graph(kind):
    size, seed = int(generator.integers(10, 20)), int(generator.integers(2**31))
    if kind == "hubs":
        graph = nx.barabasi_albert_graph(size, 2, seed=seed)
    else:
        graph = nx.watts_strogatz_graph(size, 4, 0.1, seed=seed)
    for values in graph.nodes.values():
        values["color"] = generator.choice(["red", "green", "blue"])
    return graph


labels = ["hubs", "small world"] * 30
graphs = [make_graph(kind) for kind in labels]

# Small and short, to finish in seconds. On real data, start with no settings.
settings = {"hidden": 12, "epochs": 12, "cycles": 2, "batch_size": 8}

with TemporaryDirectory() as folder:
    runs = {
        model: cross_validate(
            GraphClassifier(model, **settings), graphs, labels, folds=3, out=Path(folder, model)
        )
        for model in ("blind", "gtm")
    }
    print(
        compare_runs(runs)[["run", "accuracy_mean", "difference", "difference_low", "difference_high"]].round(
            1
        )
    )

    GraphClassifier(**settings, random_state=0).fit(graphs, labels).save(Path(folder, "model.probgraph"))
    print(load(Path(folder, "model.probgraph")).predict([make_graph("hubs"), make_graph("small world")]))
