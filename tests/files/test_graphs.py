import networkx as nx
import pandas as pd
import pytest

from probgraph import InputError, read_graph
from probgraph.files.graphs import read_pairs
from probgraph.files.spellings import find_nodes

PATH_EDGES = [("a", "b"), ("b", "c"), ("c", "d")]


@pytest.fixture
def read(tmp_path):
    def read_text(text, name="graph.txt", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_graph(tmp_path / name, **options)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        "a b\nb c\nc d",
        "a\tb\r\nb\tc\r\n\r\nc\td\r\n",
        "\ufeffSource,Target\na,b\n,\nb,c\nc,d\n",
        "TARGET;SOURCE;Weight\nb;a;0,5\nc;b;1,5\nd;c;2,5\n",
        "My network\n\nsource,target\na,b\nb,c\nc,d\n",
        "My network\nsource target\na b\nb c\nc d\n",
        "# a comment, with a comma\n#source target\na  b\n  b c # why\n% more\nc d\n",
        "a b {}\nb c {'weight': 4}\nc d {}\n",
        ",source,target\n0,a,b\n1,b,c\n2,c,d\n",
        "regulator,gene,score\na,b,1\nb,c,2\nc,d,3\n",
        'from, to\n"a", "b"\nb, c\nc, d\n',
        "sep=;\nnode1;node2\na;b\nb;c\nc;d\n",
    ],
)
def test_edge_lists_as_people_save_them(read, text):
    graph = read(text, directed=True)
    assert list(graph) == list("abcd")
    assert list(graph.edges) == PATH_EDGES


@pytest.mark.parametrize(
    ("text", "nodes"),
    [
        ("0 1\n7 8\n", ["0", "1", "7", "8"]),
        ("NA,007\n7,007\n", ["NA", "007", "7"]),
        ("i j\n9 3\n3 1\n", ["9", "3", "1"]),
        ("node1,node2\nnode3,node4\n", ["node1", "node2", "node3", "node4"]),
        ("New York,San Jose\nSan Jose,Los Angeles\n", ["New York", "San Jose", "Los Angeles"]),
        ('"#ai",=1+1\n=1+1,<script>\n', ["#ai", "=1+1", "<script>"]),
    ],
)
def test_ids_come_back_as_given(read, text, nodes):
    assert list(read(text)) == nodes


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("target,weight\na,1\nb,2\n", "g.csv", "only one of the columns"),
        ("", "g.txt", "no edges"),
        ("boss,worker\na,b\nb,c\n", "g.csv", "header or an edge"),
        ("a,b\nb,c\nc\nc,d\n", "g.csv", "line 3 has 1 cells"),
        ("a,b\nb,c\nc,\n", "g.csv", "line 3 lacks a node id"),
        ("a,b\n#ai,b\n", "g.csv", "comment or an edge"),
        ("0,1,0,0,1\n" * 5, "g.csv", "adjacency matrix"),
        ("é,b\nb,c".encode("latin-1"), "g.csv", "UTF-8"),
        ("<graphml", "g.graphml", "cannot be read as GraphML"),
        ("graph [ node [", "g.gml", "cannot be read as GML"),
        ('*Vertices 2\n1 "a"\n2 "a"\n*Edges\n1 2\n', "g.net", "same label"),
        ("%%MatrixMarket matrix coordinate pattern general\n2 3 1\n1 2\n", "g.mtx", "square"),
        ("%%MatrixMarket matrix coordinate pattern general\n99999999 99999999 1\n1 2\n", "g.mtx", "limit"),
    ],
)
def test_bad_files_name_the_cause(read, text, name, message):
    with pytest.raises(InputError, match=message):
        read(text, name)


def test_what_was_dropped_is_said(read):
    graph = read("source,target,weight\na,b,1\nb,a,2\nc,c,1\n")
    assert (list(graph), list(graph.edges)) == (["a", "b", "c"], [("a", "b")])
    notes = " ".join(graph.graph["notes"])
    assert "Ignored weight" in notes and "loops: 1" in notes and "either direction: 1" in notes


@pytest.mark.parametrize("text", ["# Directed graph: x\n1 2\n", "Source,Target,Type\n1,2,Directed\n"])
def test_a_file_can_say_that_it_is_directed(read, text):
    assert read(text).is_directed()
    assert not read(text, directed=False).is_directed()


@pytest.mark.parametrize(
    "listing",
    ["Far Away\nb\na\n", "Label,Id\nx,Far Away\ny,b\nz,a\n", "My nodes\nId,Age\nFar Away,1\nb,2\na,3\n"],
)
def test_node_list_adds_isolated_nodes_and_sets_the_order(read, tmp_path, listing):
    (tmp_path / "nodes.csv").write_text(listing)
    assert list(read("a b\n", nodes=tmp_path / "nodes.csv")) == ["Far Away", "b", "a"]


def test_a_node_list_finds_accented_ids_and_does_not_take_a_title_for_a_node(read, tmp_path):
    listing = tmp_path / "nodes.csv"
    listing.write_text("Lone\nZoe\u0308\nname\n", encoding="utf-8")
    graph = read("source,target\nZo\u00eb,name\n", nodes=listing)
    assert list(graph) == ["Lone", "Zo\u00eb", "name"]
    assert "Isolated nodes from the node list: 1, such as 'Lone'." in graph.graph["notes"]
    listing.write_text("Our members\n\nID\na\n")
    with pytest.raises(InputError, match="line 3: 'ID' could be a node, or a header under a title"):
        read("a b\n", nodes=listing)


def test_pajek_edges_after_arcs_run_both_ways(read):
    graph = read("*Vertices 3\n*Arcs\n1 2\n*Edges\n2 3\n", "g.net")
    assert sorted(graph.edges) == [("1", "2"), ("2", "3"), ("3", "2")]


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph])
@pytest.mark.parametrize(
    ("suffix", "write"),
    [("graphml", nx.write_graphml), ("gml", nx.write_gml), ("gexf", nx.write_gexf), ("net", nx.write_pajek)],
)
def test_formats_keep_nodes_edges_and_direction(tmp_path, kind, suffix, write):
    graph = kind(PATH_EDGES)
    graph.add_node("007")
    write(graph, tmp_path / f"g.{suffix}")
    back = read_graph(tmp_path / f"g.{suffix}")
    assert (type(back), list(back), list(back.edges)) == (kind, list(graph), PATH_EDGES)


@pytest.mark.parametrize(("suffix", "method"), [("xlsx", "to_excel"), ("parquet", "to_parquet")])
def test_edge_tables(tmp_path, suffix, method):
    getattr(pd.DataFrame({"Source": [1, 2], "Target": [2, 30]}), method)(
        tmp_path / f"g.{suffix}", index=False
    )
    assert list(read_graph(tmp_path / f"g.{suffix}").edges) == [("1", "2"), ("2", "30")]


def test_pairs_keep_order_and_repeats(tmp_path):
    (tmp_path / "pairs.csv").write_text("ann,bo\ncy,di\ncy,di\n")
    assert read_pairs(tmp_path / "pairs.csv") == [("ann", "bo"), ("cy", "di"), ("cy", "di")]


@pytest.mark.parametrize(
    ("name", "nodes", "edges", "directed"),
    [
        ("USAir97.net", 332, 2126, False),
        ("football.net", 35, 118, True),
        ("celegansneural.gml", 297, 2345, True),
        ("polbooks.gml", 105, 441, False),
        ("LesMiserables.gexf", 77, 254, None),
        ("quakers-network.graphml", 96, 162, None),
        ("airlines.graphml", 235, 1297, False),
        ("karate.mtx", 34, 78, False),
        ("crisis-edges.csv", 96, 273, False),
        ("as20000102.txt", 6474, 13895 - 1323, False),
    ],
)
def test_published_files(shared_data, name, nodes, edges, directed):
    graph = read_graph(shared_data / "formats" / name)
    assert (len(graph), graph.number_of_edges()) == (nodes, edges)
    assert directed in (None, graph.is_directed())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Zoë", "Zoe\u0308"),
        ("A B", "A\xa0B"),
        ("ann", "Ann"),
        ("ann", "ann."),
        ("an", "ａｎ"),
        ("12", "12.0"),
        ("1004", "1,004"),
        ("7", "007"),
    ],
)
def test_ids_that_look_alike_stay_apart_and_are_pointed_out(read, one, other):
    graph = read(f"source;target\n{one};x\nx;{other}\n")
    assert list(graph) == [one, "x", other]
    assert graph.graph["notes"][-1].startswith("Kept apart node ids that look alike: 1,")


def test_ids_that_differ_get_no_note(read):
    assert len(read("1 10\n10 -1\n1.5 15\n12345678901234567890 12345678901234567891\n").graph["notes"]) == 1


def test_another_file_finds_nodes_by_what_a_reader_sees():
    assert find_nodes(["Zoe\u0308", "A\xa0B", "7"], ["Zoë", "A B", 7], "pairs") == ["Zoë", "A B", 7]
    with pytest.raises(InputError, match=r"pairs: node '007' is not in the graph\. Compare '007' and '7'"):
        find_nodes(["007"], ["7"], "pairs")


def test_a_node_table_needs_every_id(read, tmp_path):
    (tmp_path / "nodes.csv").write_text("id,age\na,1\n,2\n")
    with pytest.raises(InputError, match="line 3 lacks a node id"):
        read("a b\n", nodes=tmp_path / "nodes.csv")


@pytest.mark.parametrize(("mark", "end"), [("\ufeff", "\r\n"), ("", "\r")])
def test_matrix_market_as_editors_save_it(read, mark, end):
    lines = "%%MatrixMarket matrix coordinate pattern symmetric", "3 3 1", "2 1", ""
    graph = read(mark + end.join(lines), "g.mtx")
    assert (list(graph), list(graph.edges)) == (["1", "2", "3"], [("1", "2")])
