import copy

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch_geometric.data import Batch
from torch_geometric.nn import GINConv

from benchmarks.stock_network import StockNetwork
from probgraph.estimators.graph_features import choose_features, pack
from probgraph.files.records import as_records
from probgraph.nn import fused
from probgraph.nn.batching import Graphs, SparseRows
from probgraph.nn.building import build_network
from probgraph.nn.network import GINBlock
from probgraph.nn.phases import PhaseTrainer
from probgraph.nn.recipe import Recipe
from probgraph.nn.training import Labeled
from tests.nn.graph_samples import QUICK, random_data

SIZES = [0, 9, 14, 1, 30, 7, 12, 22, 11, 0]


def prepared(model="gtm", dropout=0.0, **kind):
    data = random_data(SIZES, width=12, **kind)
    records = as_records(data)
    graphs = pack(records, choose_features(records, None, False)[0], torch.device("cpu"))
    labeled = Labeled(graphs, torch.cat([graph.y for graph in data]))
    recipe = Recipe(**QUICK, dropout=dropout)
    trainer = PhaseTrainer(build_network(model, recipe, 12, 2, seed=0), recipe, labeled, labeled, seed=0)
    trainer.network.eval()
    trainer.fit_maps(patience=2)
    for lattice in trainer.network.maps if model == "gtm" else ():
        lattice.precision.clamp_(max=10)  # soft enough that gradients are well above rounding
    return trainer, Graphs.join(graphs), Batch.from_data_list(data)


@pytest.mark.parametrize("kind", [{}, {"directed": True}, {"one_hot": True}])
@pytest.mark.parametrize("output", ["pretraining_logits", "forward"])
@pytest.mark.parametrize("training", [True, False])
def test_outputs_gradients_and_running_moments_match_stock_pyg(kind, output, training):
    trainer, graphs, batch = prepared(**kind)
    assert isinstance(graphs.x, SparseRows) == ("one_hot" in kind)
    network = trainer.network.train(training)
    for module in network.modules():
        module.batches_seen = 10  # past the first batches, which weigh more than torch's 0.1
    stock = StockNetwork(network).train(training)
    ours, theirs = getattr(network, output)(graphs), getattr(stock, output)(batch)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)

    cross_entropy(ours, batch.y).backward()
    cross_entropy(theirs, batch.y).backward()
    torch.testing.assert_close(
        dict(StockNetwork(network).named_buffers()),
        {name: value * 0 if "tracked" in name else value for name, value in stock.named_buffers()},
        rtol=1e-3,
        atol=1e-5,
    )
    for parameter in network.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    for ours, theirs in zip(StockNetwork(network).parameters(), stock.parameters(), strict=True):
        expected = torch.zeros_like(theirs) if theirs.grad is None else theirs.grad
        assert (ours - expected).norm() <= 2e-3 * expected.norm() + 1e-6


@pytest.mark.parametrize("model", ["gtm", "som", "pooling"])
def test_kernels_match_plain_torch_under_dropout(model, monkeypatch):
    def gradients():
        trainer, graphs, batch = prepared(model, dropout=0.3, directed=True)
        trainer.network.load_state_dict(state)
        cross_entropy(trainer.network.train()(graphs, trainer.noise), batch.y).backward()
        return torch.cat([p.grad.flatten() for p in trainer.network.parameters() if p.grad is not None])

    state = copy.deepcopy(prepared(model, directed=True)[0].network.state_dict())
    fast = gradients()
    monkeypatch.setattr(fused, "has_kernels", lambda x: False)
    plain = gradients()
    assert (fast - plain).norm() < 1e-3 * plain.norm()


def test_fine_tuning_reaches_every_convolution_through_the_maps():
    trainer, graphs, batch = prepared()
    before = copy.deepcopy(trainer.network.maps.state_dict())
    cross_entropy(trainer.network.train()(graphs), batch.y).backward()
    assert all(layer.weight.grad.norm() > 1e-3 for layer in trainer.network.encoder)
    torch.testing.assert_close(trainer.network.maps.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("model", ["gtm", "som", "pooling"])
def test_frozen_activations_give_the_same_outputs_in_any_order(model):
    trainer, graphs, _ = prepared(model)
    frozen = trainer.frozen(trainer.training).graphs
    assert all(graph.activations for graph in frozen)
    torch.testing.assert_close(trainer.network(Graphs.join(frozen[::-1])).flip(0), trainer.network(graphs))


def test_gin_layer_is_pygs():
    _, graphs, batch = prepared("gin")
    block = GINBlock(12, 7)
    stock = GINConv(block.perceptron)
    torch.testing.assert_close(block(graphs.x, graphs).nodes, stock(batch.x, batch.edge_index))


def test_dropout_drops_its_share_and_keeps_the_mean():
    x = torch.ones(500, 200)
    dropped = fused.Mask.draw(x, 0.3, torch.Generator().manual_seed(0)).apply(x)
    assert (dropped == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)


def test_fast_tanh_is_tanh():
    x = torch.linspace(-30, 30, 200_001)[None]
    assert (fused.tanh(x) - x.double().tanh()).abs().max() < 1e-6
    assert fused.tanh(x).abs().max() <= 1
