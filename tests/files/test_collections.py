import json
import shutil

import networkx as nx
import numpy as np
import pytest
import torch_geometric.datasets

from probgraph import InputError
from probgraph.files import limits
from probgraph.files.collections import read_collection
from probgraph.files.splits import parse_splits, read_splits
from tests.nn.graph_samples import rings_and_stars, write_tu

GRAPHS, LABELS = rings_and_stars(4)


@pytest.fixture
def tu(tmp_path):
    return write_tu(tmp_path / "data" / "TOY", GRAPHS, LABELS)


@pytest.fixture
def folder(tmp_path):
    for name, graph in zip(["007", "7", "NA", "b"], GRAPHS, strict=True):
        nx.write_graphml(graph, tmp_path / f"{name}.graphml")
    return tmp_path


def assert_same_graphs(collection, graphs):
    for record, graph in zip(collection.graphs, graphs, strict=True):
        assert record.n_nodes == len(graph)
        assert sorted(map(tuple, record.arcs.T.tolist())) == sorted(graph.to_directed().edges)


def test_tu_folder_parent_and_zip(tu):
    archive = shutil.make_archive(tu.parents[1] / "packed", "zip", tu.parent)
    for source in tu, tu.parent, archive:
        collection = read_collection(source)
        assert_same_graphs(collection, GRAPHS)
        assert (collection.name, collection.labels, collection.ids) == (
            "TOY",
            [2, 1, 2, 1],
            ["1", "2", "3", "4"],
        )
        np.testing.assert_allclose(
            collection.graphs[2].attributes["attributes"][:, 0],
            [c for _, c in GRAPHS[2].nodes(data="charge")],
        )
    assert len(list(tu.iterdir())) == 5


def test_tu_with_empty_graphs_mixed_order_loops_repeats_and_one_way_edges(tmp_path):
    parts = {
        "A": "1,3\r\n1, 3\r\n2,2\r\n",
        "graph_indicator": "\ufeff3\n2\n3\n",
        "graph_labels": "1\n-1\n1\n-1\n\n",
        "node_labels": "-10\n5\n7\n",
    }
    for part, text in parts.items():
        (tmp_path / f"X_{part}.txt").write_text(text, encoding="utf-8")
    collection = read_collection(tmp_path)
    assert_same_graphs(collection, [nx.Graph(), nx.empty_graph(1), nx.path_graph(2), nx.Graph()])
    assert collection.graphs[2].attributes["label"].tolist() == [["-10"], ["7"]]
    assert [note.split()[1] for note in collection.notes[1:]] == ["loops:", "repeated", "missing"]
    assert read_collection(tmp_path, directed=True).graphs[2].arcs.tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("part", "text", "message"),
    [
        ("A", None, "lacks its edges"),
        ("A", "0, 1\n", "number the nodes from 1"),
        ("A", "1, 2\n1, 20\n", "row 2: the edge joins two different graphs"),
        ("A", "1 2\n", "TOY_A.txt must hold rows of whole numbers"),
        ("graph_labels", "1\n2\n", "one for each label"),
        ("node_labels", "1\n", "TOY_node_labels.txt has 1 rows"),
    ],
)
def test_broken_tu_files_are_named(tu, part, text, message):
    file = tu / f"TOY_{part}.txt"
    file.unlink() if text is None else file.write_text(text)
    with pytest.raises(InputError, match=message):
        read_collection(tu)


def test_bad_zips_are_refused(tu, tmp_path, monkeypatch):
    (tmp_path / "cut.zip").write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match="cannot be unpacked"):
        read_collection(tmp_path / "cut.zip")
    monkeypatch.setattr(limits, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="unpacks to"):
        read_collection(shutil.make_archive(tmp_path / "large", "zip", tu))


def test_a_name_is_downloaded_once_and_a_failure_leaves_nothing(tmp_path, monkeypatch):
    asked = []

    def download(root, name):
        asked.append(name)
        write_tu(tmp_path / root / name / "raw", GRAPHS, LABELS, name)
        if name == "TYPO":
            raise FileNotFoundError(name)

    monkeypatch.setattr(torch_geometric.datasets, "TUDataset", download)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for _ in range(2):
        assert_same_graphs(read_collection("TOY"), GRAPHS)
    with pytest.raises(InputError, match="could not download"):
        read_collection("TYPO")
    with pytest.raises(InputError, match="does not exist"):
        read_collection("TYPO.zip")
    assert asked == ["TOY", "TYPO"] and [path.name for path in (tmp_path / "probgraph").iterdir()] == ["TOY"]


@pytest.mark.parametrize(
    "table",
    [
        "file,label\n7.graphml,=1+1\n007.graphml,NA\nNA.graphml,01\n",
        "\ufeffMy graphs\r\nClass;Note;Graph\r\n=1+1;x;7\r\n\r\nNA;y;007\r\n01;z;NA\r\n",
        "molecule\tactivity\n7\t=1+1\n007\tNA\nNA\t01\n",
    ],
)
def test_graph_files_with_a_table_of_labels(folder, table):
    (folder / "labels.csv").write_text(table, encoding="utf-8")
    collection = read_collection(folder)
    assert_same_graphs(collection, [GRAPHS[1], GRAPHS[0], GRAPHS[2]])
    assert collection.labels == ["=1+1", "NA", "01"]
    assert collection.ids == ["7.graphml", "007.graphml", "NA.graphml"]
    assert set(collection.graphs[0].attributes) == {"atom", "charge"}
    assert any("does not list: 1, such as b.graphml" in note for note in collection.notes)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label\nb,x\nc,y\n", "row 3: no files in the folder match 'c'"),
        ("file,label\nb,x\nb.graphml,y\n", "listed twice"),
        ("file,label\nb,\n7,y\n", "row 2: 'b' has no label"),
        ("b,x\nNA,y\n", "needs a header row"),
        ("7,0\n007,1\n", "needs a header row"),
        ("file,size,kind\nb,1,x\n", "no column 'label'"),
    ],
)
def test_broken_label_tables_are_named(folder, table, message):
    (folder / "labels.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        read_collection(folder)


def test_unlabelled_files(folder):
    assert read_collection(folder).labels is None and len(read_collection(folder).graphs) == 4
    assert_same_graphs(read_collection(folder / "b.graphml"), GRAPHS[3:])


def test_splits_in_either_form(tmp_path):
    folds = [{"test": [0], "model_selection": [{"train": [3, 1], "validation": [2]}]}, {"test": [1, 2]}]
    (tmp_path / "splits.json").write_text(json.dumps(folds))
    assert read_splits(tmp_path / "splits.json", 4) == [([3, 1], [2], [0]), ([0, 3], None, [1, 2])]


@pytest.mark.parametrize(
    ("folds", "message"),
    [
        ({"test": [0]}, "must be a list of folds"),
        ([{"test": [0], "train": [0, 1]}], "graph 0 is in test and again in train"),
        ([{"test": [0]}, {"test": [4]}], "fold 2: test lists graph 4"),
        ([{"test": [-1]}], "lists graph -1"),
        ([{"test": []}], "not empty"),
        ([{"test": [0, 1, 2, 3]}], "no graph to train on"),
    ],
)
def test_bad_splits_are_named(folds, message):
    with pytest.raises(InputError, match=message):
        parse_splits(folds, 4)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("ENZYMES", (600, 19580, 37282)), ("IMDB-BINARY", (1000, 19773, 96531)), ("PTC_MR", (344, 4915, 5054))],
)
def test_real_collections(shared_data, name, counts):
    graphs = read_collection(shared_data / "tu" / f"{name}.zip").graphs
    assert (len(graphs), sum(g.n_nodes for g in graphs), sum(g.arcs.shape[1] for g in graphs) / 2) == counts


def test_a_tiny_molecule_keeps_gml_labels_that_all_differ(tmp_path):
    for name, atoms in {"monoxide": "CO", "water": "HOH"}.items():
        nodes = " ".join(f'node [ id {at} label "{atom}" ]' for at, atom in enumerate(atoms))
        (tmp_path / f"{name}.gml").write_text(f"graph [ {nodes} edge [ source 0 target 1 ] ]")
    assert ["".join(g.attributes["label"][:, 0]) for g in read_collection(tmp_path).graphs] == ["CO", "HOH"]


def test_accents_in_file_names_and_labels_that_look_alike(folder):
    (folder / "b.graphml").rename(folder / "e\u0301.graphml")
    (folder / "labels.csv").write_text("file,label\né.graphml,toxic\n7,Toxic\n", encoding="utf-8")
    collection = read_collection(folder)
    assert_same_graphs(collection, [GRAPHS[3], GRAPHS[1]])
    assert any("'toxic' and 'Toxic'" in note for note in collection.notes)
