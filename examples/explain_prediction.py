"""Which atoms made a molecule toxic, and which molecules are unlike any seen in training?"""

import networkx as nx
import numpy as np

from probgraph import GraphClassifier

generator = np.random.default_rng(0)


def molecule(toxic):
    """A tree of random atoms, with one more N and two more O. They make a nitro group only if it is toxic."""
    graph = nx.random_labeled_tree(15, seed=int(generator.integers(2**31)))
    nx.set_node_attributes(graph, {node: generator.choice(list("CCCNO")) for node in graph}, "atom")
    graph.add_nodes_from((name, {"atom": name[0]}) for name in ("N", "O1", "O2"))
    graph.add_edges_from([("N", 0), ("O1", "N" if toxic else 1), ("O2", "N" if toxic else 2)])
    return graph


labels = ["toxic", "safe"] * 80
graphs = [molecule(label == "toxic") for label in labels]
classifier = GraphClassifier(epochs=30, cycles=2, random_state=0).fit(graphs, labels)

explanation = classifier.explain(molecule(toxic=True))
print(explanation.label, explanation.to_frame().head(4), explanation.regions(top=1), sep="\n")
explanation.plot(graphs, attribute="atom").savefig("explanation.png", dpi=90)

cage = nx.dodecahedral_graph()
nx.set_node_attributes(cage, "C", "atom")
print("Novelty of a new tree, and of a cage:", classifier.novelty([molecule(toxic=False), cage]).round(1))
