"""probgraph demo"""

from pathlib import Path

from probgraph.cli.classify import classify
from probgraph.cli.common import Device, Out, Overwrite, RunFolder, Seed, say
from probgraph.cli.communities import communities
from probgraph.cli.map import map_table

_N_GRAPHS = 600
_INK = 4  # of 16: fainter pixels are no nodes


def demo(out: Out = None, seed: Seed = 0, device: Device = "auto", overwrite: Overwrite = False) -> None:
    """Run map, communities and classify on data that ship with scikit-learn and networkx."""
    folder = RunFolder(out, "demo", overwrite)
    inputs = folder.path / "inputs"
    table, network, graphs = _write_table(inputs), _write_network(inputs), _write_graphs(inputs)

    say("\n1. A map of 1,797 handwritten digits")
    say(f"$ probgraph map {table} --label digit --no-standardize")
    map_table(
        table,
        label="digit",
        standardize=False,
        out=folder.path / "map",
        seed=seed,
        device=device,
        overwrite=True,
    )

    say("\n2. Overlapping circles of characters in Les Misérables")
    say(f"$ probgraph communities {network}")
    communities(network, out=folder.path / "communities", seed=seed, device=device, overwrite=True)

    say(f"\n3. Classifying {_N_GRAPHS} digits as graphs of their inked pixels, with short training")
    say(f"$ probgraph classify {graphs} --folds 3 --epochs 30 --cycles 2")
    classify(
        str(graphs),
        folds=3,
        epochs=30,
        cycles=2,
        out=folder.path / "classify",
        seed=seed,
        device=device,
        overwrite=True,
    )

    say(f"\nThe pictures and tables are in the folders map, communities and classify under {folder.path}.")
    folder.finish({"seed": seed, "device": device}, {})


def _write_table(inputs: Path) -> Path:
    from sklearn.datasets import load_digits

    from probgraph.files.writing import write_csv

    write_csv(inputs / "digits.csv", load_digits(as_frame=True).frame.rename(columns={"target": "digit"}))
    return inputs / "digits.csv"


def _write_network(inputs: Path) -> Path:
    import networkx as nx

    from probgraph.files.writing import write_csv

    write_csv(
        inputs / "miserables.csv", nx.to_pandas_edgelist(nx.les_miserables_graph())[["source", "target"]]
    )
    return inputs / "miserables.csv"


def _write_graphs(inputs: Path) -> Path:
    """A TU folder in which touching pixels are linked. A node's attributes are its ink, row and column."""
    import numpy as np
    from scipy.spatial import KDTree
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = digits.images[:_N_GRAPHS]
    graph, row, column = np.nonzero(images >= _INK)
    edges = KDTree(np.column_stack([2 * graph, row, column])).query_pairs(1.5, output_type="ndarray")
    files = {
        "A": np.unique(np.concatenate([edges, edges[:, ::-1]]), axis=0) + 1,
        "graph_indicator": graph + 1,
        "graph_labels": digits.target[:_N_GRAPHS],
        "node_attributes": np.column_stack([images[graph, row, column], row, column]),
    }
    folder = inputs / "DIGITS"
    folder.mkdir(exist_ok=True)
    for name, values in files.items():
        np.savetxt(folder / f"DIGITS_{name}.txt", values, fmt="%d", delimiter=", ")
    return folder
