"""Do the explanations find a planted motif, and does novelty find a class that training never saw?

python -m benchmarks.classifier_explanations motifs
python -m benchmarks.classifier_explanations novelty --data DIR
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from benchmarks.classifier_accuracy import read_folds
from benchmarks.planted_motifs import TASKS, auc_of, motif_auc, motif_graphs
from probgraph import GraphClassifier
from probgraph.files.writing import write_json


def motifs(data):
    """The method was developed on seeds from 100."""
    for task in TASKS:
        for seed in range(3):
            graphs, labels = motif_graphs(task, 300, seed)
            classifier = GraphClassifier(random_state=seed).fit(graphs[:200], labels[:200])
            accuracy = classifier.score(graphs[200:], labels[200:])
            for motif, own in ("first", graphs[201::2]), ("second", graphs[200::2] if TASKS[task][1] else []):
                if own:
                    aucs = {
                        name: motif_auc(classifier, own, name) for name in ("node_scores", "node_enrichment")
                    }
                    degree = np.mean([auc_of(graph, [count for _, count in graph.degree]) for graph in own])
                    yield {
                        "task": task,
                        "seed": seed,
                        "motif": motif,
                        "accuracy": accuracy,
                        **aucs,
                        "degree": degree,
                    }


def novelty(data):
    """Each class of ENZYMES in turn is left out, against the other classes' graphs in two test folds."""
    graphs, labels, folds = read_folds(data, "ENZYMES")
    tested = np.isin(range(len(labels)), folds[0].split.test + folds[1].split.test)
    for left_out in np.unique(labels).tolist():
        is_new = labels == left_out
        training, test = np.flatnonzero(~is_new & ~tested), np.flatnonzero(is_new | tested)
        known, others = ([graphs[i] for i in side] for side in (training, test))
        yield {"left_out": left_out, **_aucs(known, labels[training], others, is_new[test])}
    for seed in range(5):
        graphs, labels = motif_graphs("house or ring", 300, seed)
        grids = motif_graphs("grid or nothing", 200, seed + 10)[0][1::2]
        yield {
            "seed": seed,
            "left_out": "planted grid",
            **_aucs(graphs[:200], labels[:200], graphs[200:] + grids, np.arange(200) >= 100),
        }


def _aucs(training, labels, graphs, is_new):
    classifier = GraphClassifier(random_state=0).fit(training, labels)
    roots = (classifier.lattice_activity(own).reshape(len(own), -1) ** 0.5 for own in (graphs, training))
    return {
        "novelty_auc": roc_auc_score(is_new, classifier.novelty(graphs)),
        "low_confidence_auc": roc_auc_score(is_new, -classifier.predict_proba(graphs).max(1)),
        "nearest_activity_auc": roc_auc_score(is_new, cdist(*roots).min(1)),
    }


if __name__ == "__main__":
    parts = {"motifs": motifs, "novelty": novelty}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path, help="holds tu/ENZYMES.zip and splits/ENZYMES_splits.json")
    arguments, rows = parser.parse_args(), []
    for row in parts[arguments.part](arguments.data):
        print(row, flush=True)
        rows.append(row)
    write_json(Path(__file__).parent / "results" / f"classifier_{arguments.part}.json", rows)
