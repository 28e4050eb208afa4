import pickle
from concurrent.futures import ThreadPoolExecutor

import networkx as nx
import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from torch_geometric.data import Batch, Data

import probgraph
from probgraph import GraphClassifier, InputError
from probgraph.estimators import graph_features
from probgraph.files.records import as_records
from probgraph.nn import fused
from probgraph.nn.batching import Graphs, dense
from probgraph.nn.recipe import MODELS, SETTINGS
from tests.nn.graph_samples import LEARNING, QUICK, random_data, rings_and_stars

GRAPHS, LABELS = rings_and_stars()
NEW_GRAPHS, NEW_LABELS = rings_and_stars(seed=1)


def quick(model="gtm", **settings):
    return GraphClassifier(model, **{**QUICK, "random_state": 0, "device": "cpu", **settings})


@pytest.fixture(scope="module", params=LEARNING)
def preset(request):
    return request.param


@pytest.fixture(scope="module")
def fitted(preset):
    return quick(preset=preset).fit(GRAPHS, LABELS)


def columns(training, new=None, wanted=None):
    features, notes = graph_features.choose_features(as_records(training), wanted, True)
    return dense(Graphs.join(graph_features.pack(as_records(new or training), features, "cpu")).x), notes


def path_with(**attributes):
    graph = nx.path_graph(len(next(iter(attributes.values()))))
    for name, values in attributes.items():
        nx.set_node_attributes(graph, dict(enumerate(values)), name)
    return graph


@pytest.mark.parametrize("model", MODELS)
def test_each_model_learns_structure_unless_blind_and_survives_saving(model, preset, tmp_path):
    classifier = quick(model, **LEARNING[preset]).fit(GRAPHS, LABELS, validation=rings_and_stars(20, seed=2))
    accuracy = classifier.score(NEW_GRAPHS, NEW_LABELS)
    assert accuracy < 0.75 if model == "blind" else accuracy >= 0.9
    classifier.save(tmp_path / "model")
    for copy in probgraph.load(tmp_path / "model", "cpu"), pickle.loads(pickle.dumps(classifier)):
        np.testing.assert_array_equal(copy.predict_proba(NEW_GRAPHS), classifier.predict_proba(NEW_GRAPHS))
        assert copy.classes_.tolist() == ["ring", "star"] and copy.settings_ == classifier.settings_


def test_blind_ignores_edges(preset):
    classifier = quick("blind", preset=preset).fit(GRAPHS, LABELS)
    bare = [nx.create_empty_copy(graph) for graph in GRAPHS]
    np.testing.assert_array_equal(classifier.transform(bare), classifier.transform(GRAPHS))


def test_a_graph_is_predicted_alike_alone_in_a_batch_and_shuffled(fitted):
    graph, shuffled = NEW_GRAPHS[0], nx.MultiGraph()
    shuffled.add_nodes_from(list(graph.nodes(data=True))[::-1])
    shuffled.add_edges_from([*graph.edges, (0, 1), (2, 2)])  # a repeat and a loop
    batch = fitted.predict_proba([nx.Graph(), graph, shuffled, *NEW_GRAPHS, nx.Graph()])
    assert batch.shape == (44, 2)
    np.testing.assert_allclose(batch[[1, 2]], fitted.predict_proba([graph]).repeat(2, 0), atol=1e-4)
    np.testing.assert_allclose(batch[[0, -1]], fitted.predict_proba([nx.Graph()]).repeat(2, 0), atol=1e-6)
    np.testing.assert_allclose(batch.sum(1), 1)


@pytest.mark.parametrize("model", ["gtm", "som", "gin"])
@pytest.mark.parametrize(("sizes", "batch_size"), [([6] * 33, 32), ([0, 0, 0, 1, 0, 0, 1, 3, 0], 2)])
def test_awkward_batches_train(model, preset, sizes, batch_size):
    graphs = random_data(sizes)
    classifier = quick(model, preset=preset, batch_size=batch_size).fit(graphs, validation=(graphs[:2], None))
    assert np.isfinite(classifier.predict_proba(graphs)).all()


def test_one_seed_gives_one_result_even_in_threads_and_leaves_the_callers_state(preset):
    before, numpy_before = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    with ThreadPoolExecutor(3) as threads:
        first, second, other = threads.map(
            lambda seed: quick(preset=preset, random_state=seed).fit(GRAPHS, LABELS).predict_proba(GRAPHS),
            [3, 3, 4],
        )
    assert np.array_equal(first, second) and not np.array_equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)
    assert np.array_equal(np.random.get_state()[1], numpy_before)  # noqa: NPY002
    assert torch.tensor(1e-37) / 1000 > 0  # denormals are back


def test_scikit_learn_conventions():
    assert set(SETTINGS) < set(GraphClassifier().get_params())
    assert clone(quick(grid=[3, 4])).grid == [3, 4]
    assert cross_val_score(quick("gin", **LEARNING["tuned"]), GRAPHS, LABELS, cv=2).mean() > 0.8
    with pytest.raises(NotFittedError):
        quick().predict(GRAPHS)


def test_transform_feeds_the_head_and_activity_has_the_lattices_shape(fitted):
    vectors = torch.from_numpy(fitted.transform(GRAPHS))
    network = fitted.network_.members[-1] if fitted.preset == "tuned" else fitted.network_
    logits = network(Graphs.join(fitted._pack(as_records(GRAPHS)))).view(-1, 40, 2)[-1]
    torch.testing.assert_close(network.head([vectors], None), logits)
    activity = fitted.lattice_activity(GRAPHS)
    assert activity.shape == (40, 3, 4, 5) and activity.max() <= 1 and activity.sum((2, 3)).min() > 0.999


def test_pyg_and_networkx_forms_of_a_graph_agree():
    data = random_data([5, 6, 7, 8] * 3, directed=True)
    classifier = quick().fit(Batch.from_data_list(data), torch.tensor([-1, 5] * 6))
    graph = nx.DiGraph()
    graph.add_nodes_from((node, {"x": row}) for node, row in enumerate(data[3].x.tolist()))
    graph.add_edges_from(data[3].edge_index.T.tolist())
    np.testing.assert_allclose(classifier.transform([graph]), classifier.transform(data[3:4]), atol=1e-5)
    assert not np.allclose(classifier.transform([graph.reverse()]), classifier.transform([graph]), atol=1e-3)
    assert classifier.classes_.tolist() == [-1, 5]


def test_class_weights_move_the_decision(preset):
    settings = {**LEARNING[preset], "model": "blind", "epochs": 8}
    for label in "ring", "star":
        predicted = quick(**settings, class_weight={label: 100}).fit(GRAPHS, LABELS).predict(NEW_GRAPHS)
        assert (predicted == label).mean() > 0.9
    rare = ["rare"] * 8 + ["common"] * 32
    balanced, explicit = (
        quick(class_weight=weights).fit(GRAPHS, rare, validation=(GRAPHS, rare)).predict_proba(GRAPHS)
        for weights in ("balanced", {"rare": 2.5, "common": 0.625})
    )
    np.testing.assert_array_equal(balanced, explicit)


def test_search_keeps_the_trial_with_the_best_validation_score(preset):
    classifier = quick(preset=preset, search=3).fit(GRAPHS, LABELS, validation=(NEW_GRAPHS, NEW_LABELS))
    best = min(classifier.trials_, key=lambda trial: trial["validation_loss"])
    assert len({trial["validation_loss"] for trial in classifier.trials_}) == 3
    assert {trial["hidden"] for trial in classifier.trials_} == {QUICK["hidden"]}
    again = quick(**{**classifier.settings_, "search": 0}).fit(
        GRAPHS, LABELS, validation=(NEW_GRAPHS, NEW_LABELS)
    )
    assert again.validation_loss_ == classifier.validation_loss_ == best["validation_loss"]


@pytest.mark.parametrize("atoms", [["C", "O", "B"], [6, 8, 5]])
def test_an_unseen_atom_type_shifts_no_column(atoms):
    x, _ = columns([path_with(atom=atoms[:2])], [path_with(atom=atoms[::-1])])
    assert x.tolist() == [[0, 0], [0, 1], [1, 0]]


def test_graphs_without_features_get_degrees_and_are_told():
    for star in (
        nx.star_graph(3),
        Data(edge_index=torch.tensor([[0, 0, 0, 1, 2, 3], [1, 2, 3, 0, 0, 0]]), num_nodes=4),
    ):
        x, notes = columns([star])
        np.testing.assert_allclose(x, [[0, 1, 3**0.5]] + [[1, 0, -(3**-0.5)]] * 3, rtol=1e-6)
        assert notes == ["Node features: degree (3, one-hot and its logarithm)."]


def test_numbers_are_scaled_by_the_training_nodes_and_indicators_are_not():
    training = path_with(x=[[10.0, 0, 7], [30.0, 1, 7]])
    assert columns([training], [path_with(x=[[50.0, 1, 8]])])[0].tolist() == [[3, 1, 1]]


def test_names_and_partial_attributes_are_left_out_and_kinds_can_be_chosen():
    graph = path_with(count=[1, 2, 1, 2, 1, 2], name=list("abcdef"), mass=[1.5, 2.5])
    x, notes = columns([graph])
    assert x.shape == (6, 2) and "'mass'" in notes[1] and "'name'" in notes[2]
    assert columns([graph], wanted={"count": "number"})[0].flatten().tolist() == [-1, 1] * 3
    assert columns([graph], wanted=["name", "degree"])[0].shape == (6, 9)


def test_mistakes_are_named(fitted, monkeypatch):
    rate = "rate" if fitted.preset == "tuned" else "pretrain_rate"
    for message, mistake in {
        "2 to 1,000 classes": lambda: quick().fit(GRAPHS, ["a"] * 40),
        "40 and 39": lambda: quick().fit(GRAPHS, LABELS[1:]),
        "Give y": lambda: quick().fit(GRAPHS),
        "Graph 1 has no label": lambda: quick().fit(GRAPHS[:2], [1, np.nan]),
        "regression": lambda: quick().fit(GRAPHS[:2], [0.5, 1.5]),
        "one label for each": lambda: quick().fit(GRAPHS[:2], np.eye(2)),
        "'cube' is on no training": lambda: quick().fit(GRAPHS, LABELS, validation=(GRAPHS[:1], ["cube"])),
        "class_weight names 'cube'": lambda: quick(class_weight={"cube": 2}).fit(GRAPHS, LABELS),
        "model must be": lambda: quick("svm").fit(GRAPHS, LABELS),
        "preset must be": lambda: quick(preset="paper:MUTAG").fit(GRAPHS, LABELS),
        "not finite": lambda: quick(preset=fitted.preset, **{rate: 1e30}).fit(GRAPHS, LABELS),
        "readout_rate is for training in phases": lambda: quick(readout_rate=0.1).fit(GRAPHS, LABELS),
        "cycles is for training in cycles": lambda: quick(preset="paper", cycles=2).fit(GRAPHS, LABELS),
        "'mass'.*atom, charge": lambda: quick(node_features=["mass"]).fit(GRAPHS, LABELS),
        r"\[graph\]": lambda: fitted.predict(GRAPHS[0]),
        "Graph 0 is a ndarray": lambda: fitted.predict([np.eye(3)]),
        "edge_index": lambda: fitted.predict([Data(torch.ones(2, 1), torch.tensor([[0], [2]]))]),
        "lacks the attribute 'atom'": lambda: fitted.predict([nx.path_graph(3)]),
        "NaN": lambda: fitted.predict([path_with(atom=["C"], charge=[np.nan])]),
        "had 1 in training": lambda: fitted.predict([path_with(atom=["C"], charge=[[1.0, 2.0]])]),
    }.items():
        with pytest.raises(InputError, match=message):
            mistake()
    monkeypatch.setattr(graph_features, "MAX_CELLS", 100)
    with pytest.raises(InputError, match="past the limit"):
        fitted.predict(GRAPHS)


@pytest.mark.parametrize("model", ["gtm", "som", "gin"])
def test_no_tensor_is_made_on_the_default_device(model, preset, monkeypatch):
    """The GPU's code path, on the CPU. A tensor that ignores the data's device lands on "meta" and fails."""
    monkeypatch.setattr(fused, "has_kernels", lambda x: False)
    classifier = quick(
        model, preset=preset, class_weight="balanced", map_start="random" if model == "gtm" else "pca"
    )
    expected = clone(classifier).fit(GRAPHS, LABELS).predict_proba(GRAPHS)
    with torch.device("meta"):
        np.testing.assert_array_equal(classifier.fit(GRAPHS, LABELS).predict_proba(GRAPHS), expected)
        assert np.isfinite(classifier.explain(GRAPHS[0]).node_scores).all()


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["gtm", "som", "pooling", "gin"])
def test_the_gpu_learns_and_agrees_with_the_cpu(model, preset, tmp_path):
    classifier = quick(model, **LEARNING[preset], device="cuda").fit(GRAPHS, LABELS)
    assert all(parameter.is_cuda for parameter in classifier.network_.parameters())
    assert classifier.score(NEW_GRAPHS, NEW_LABELS) >= 0.9
    classifier.save(tmp_path / "model")
    on_cpu = probgraph.load(tmp_path / "model", "cpu")
    np.testing.assert_allclose(on_cpu.predict_proba(GRAPHS), classifier.predict_proba(GRAPHS), atol=1e-2)
    np.testing.assert_allclose(
        *(own.explain(GRAPHS[0]).node_scores for own in (on_cpu, classifier)), atol=0.05
    )
