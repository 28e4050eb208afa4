import copy

import numpy as np
import pytest
import torch
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal
from torch_geometric.data import Batch
from torch_geometric.nn import MultiAggregation, SAGEConv
from torch_geometric.nn.aggr import Aggregation

from probgraph import InputError
from probgraph.nn import GTMAggregation
from tests.nn.graph_samples import random_data

SMALL = {"grid": (4, 5), "basis": (3, 3)}


def sheet(n=300, seed=0):
    """Points near a curved sheet in three dimensions."""
    generator = torch.Generator().manual_seed(seed)
    u = torch.rand(n, 2, generator=generator) * 2 - 1
    return torch.cat([u, u[:, :1] ** 2], dim=1) + 0.05 * torch.randn(n, 3, generator=generator)


def log_joint(aggr, x):
    """log p(x, k) in the data's units, by SciPy."""
    centers, variance = aggr.centers * aggr.scale + aggr.origin, float(aggr.scale**2 / aggr.precision)
    return np.stack([multivariate_normal(c, variance).logpdf(x) for c in centers], 1) - np.log(len(centers))


def density(aggr, x):
    return logsumexp(log_joint(aggr, x), axis=1).mean()


@pytest.fixture
def fitted():
    return GTMAggregation(3, **SMALL).fit(sheet())


def test_responsibilities_are_the_posterior(fitted):
    x = sheet(20, seed=1)
    assert isinstance(fitted, Aggregation)
    np.testing.assert_allclose(fitted.responsibilities(x), softmax(log_joint(fitted, x), axis=1), atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"estimate": "bayes"}, {"regularization": 0}, {"regularization": "1/beta"}]
)
@pytest.mark.parametrize("start", ["pca", "random"])
def test_em_beats_one_gaussian_on_held_out_rows(options, start):
    x, held_out = sheet(), sheet(100, seed=1)
    aggr = GTMAggregation(3, (6, 6), basis=(4, 4), **options).fit(x, held_out, start=start, patience=10)
    assert density(aggr, held_out) > multivariate_normal(x.mean(0), x.T.cov()).logpdf(held_out).mean() + 0.3
    if "estimate" not in options:
        assert max(aggr.history_) == pytest.approx(density(aggr, held_out), abs=1e-3)


def test_repeated_rows_count_as_often_as_they_occur():
    x = torch.cat([sheet(60), sheet(60)[:5].repeat(30, 1)])
    jitter = 1e-6 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    merged, apart = (GTMAggregation(3, **SMALL).fit(rows, max_epochs=3) for rows in (x, x + jitter))
    torch.testing.assert_close(merged.centers, apart.centers, atol=1e-3, rtol=0)


def test_units_do_not_matter(fitted):
    moved = GTMAggregation(3, **SMALL).fit(sheet() * 50 + 1000)
    x = sheet(20, seed=1)
    torch.testing.assert_close(moved(x * 50 + 1000), fitted(x), atol=2e-3, rtol=0)


@pytest.mark.parametrize("reduce", ["mean", "sum", "max"])
def test_order_index_or_ptr_and_empty_groups(reduce):
    aggr = GTMAggregation(3, reduce=reduce, **SMALL).fit(sheet())
    x, ptr = sheet(12, seed=1).requires_grad_(), torch.tensor([0, 0, 5, 5, 12, 12])
    index, order = torch.repeat_interleave(ptr.diff()), torch.randperm(12)
    out = aggr(x, ptr=ptr)
    torch.testing.assert_close(aggr(x[order], index[order], dim_size=5), out)
    torch.testing.assert_close(
        out[1], getattr(aggr.responsibilities(x[:5]), reduce.replace("max", "amax"))(0)
    )
    assert out.shape == (5, 20) and not out[[0, 2, 4]].any()
    out.square().sum().backward()
    assert x.grad.isfinite().all() and x.grad.any()
    assert not aggr(x[:0], index[:0], dim_size=2).any()


def test_gradient_matches_finite_differences(fitted):
    x = sheet(6, seed=1).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: fitted.double()(x, torch.tensor([0, 0, 1, 1, 1, 2])), x)


def test_a_fitted_map_stays_fixed_and_travels_in_the_state_dict(fitted):
    x = sheet(30, seed=1)
    expected = fitted.train()(x)
    fitted(x + 5)
    fresh = GTMAggregation(3, **SMALL)
    fresh.load_state_dict(fitted.state_dict())
    for aggr in fitted, fresh, fresh.eval():
        assert torch.equal(aggr(x), expected)


def test_reset_forgets_everything_and_refits_in_training(fitted):
    fitted.reset_parameters()
    with pytest.raises(InputError, match="no map yet"):
        fitted.eval()(sheet())
    fresh = GTMAggregation(3, **SMALL)
    for seed in range(30):
        assert torch.equal(fitted.train()(sheet(64, seed) + 3), fresh(sheet(64, seed) + 3))
    x = sheet(seed=99) + 3
    assert density(fresh, x) > density(GTMAggregation(3, **SMALL).fit(sheet() + 3), x) - 0.3


def test_a_following_map_tracks_drift_and_resumes_from_its_state_dict():
    aggr = GTMAggregation(3, **SMALL)
    for step in range(250):
        aggr(sheet(32, step) + min(step / 25, 4))
    assert density(aggr, sheet() + 4) > density(GTMAggregation(3, **SMALL).fit(sheet()), sheet()) - 0.5
    resumed = GTMAggregation(3, **SMALL)
    resumed.load_state_dict(copy.deepcopy(aggr.state_dict()))
    assert torch.equal(resumed(sheet()), aggr(sheet()))
    before = aggr.centers.clone()
    aggr.eval()(sheet() - 9)
    assert torch.equal(aggr.centers, before)


@pytest.mark.parametrize("x", [torch.ones(1, 3), torch.ones(40, 3), torch.eye(3)[:2].repeat(20, 1)])
def test_degenerate_rows_give_finite_output(x):
    for aggr in GTMAggregation(3, **SMALL), GTMAggregation(3, **SMALL).fit(x):
        assert [aggr(x).sum(), aggr(sheet()).sum()] == pytest.approx([1, 1], abs=1e-4)


def test_inside_a_layer_and_a_multi_aggregation():
    batch = Batch.from_data_list(random_data([8, 9, 10]))
    conv = SAGEConv(5, 6, aggr=GTMAggregation(5, out_channels=5, **SMALL))
    readout = MultiAggregation(["mean", GTMAggregation(6, out_channels=6, **SMALL)])
    outputs = [readout(conv(batch.x, batch.edge_index), batch.batch) for _ in range(2)]
    assert outputs[0].shape == (3, readout.get_out_channels(6))
    sum(outputs)[:, 6:].square().sum().backward()  # the map has moved since the first output
    assert conv.aggr_module.projection.weight.grad.any()
    conv.reset_parameters()
    with pytest.raises(InputError, match="no map yet"):
        conv.eval()(batch.x, batch.edge_index)


def test_leading_and_inner_axes(fitted):
    x, index = sheet(24).view(2, 12, 3), torch.arange(12) // 4
    torch.testing.assert_close(fitted(x, index)[1], fitted(x[1], index))
    torch.testing.assert_close(fitted(x.transpose(0, 1), index, dim=0)[:, 1], fitted(x[1], index))


def test_compiles_without_a_break_once_fitted(fitted):
    x, index = sheet(12), torch.arange(12) // 4
    compiled = torch.compile(lambda x: fitted(x, index, dim_size=3), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), fitted(x, index))


def test_trains_under_compile_as_it_does_eagerly():
    def losses(prepare):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            embed, aggr = torch.nn.Linear(3, 3), GTMAggregation(3, out_channels=1, **SMALL)
        model = prepare(lambda x: aggr(embed(x), torch.arange(64) // 16, dim_size=4))
        optimizer = torch.optim.SGD([*embed.parameters(), *aggr.parameters()], 0.1)
        for seed in range(5):
            optimizer.zero_grad()
            (loss := (model(sheet(64, seed)) - 1).square().mean()).backward()
            optimizer.step()
            yield loss.item()

    eager = list(losses(lambda model: model))
    assert list(losses(lambda model: torch.compile(model, backend="aot_eager"))) == pytest.approx(
        eager, rel=1e-3
    )
    assert eager[-1] < eager[0] / 2


def test_temperature_softens_the_output_and_leaves_the_map_and_its_likelihood():
    x = sheet() * 7 + 2
    plain, warm = (GTMAggregation(3, temperature=t, **SMALL).fit(x) for t in (1, 4))
    centers, variance = plain.centers * plain.scale + plain.origin, float(plain.scale**2 / plain.precision)
    logs = np.transpose([multivariate_normal(center, variance).logpdf(x) for center in centers])
    np.testing.assert_allclose(warm.responsibilities(x), softmax(logs / 4, axis=1), atol=1e-4)
    np.testing.assert_allclose(warm.log_likelihood(x), logsumexp(logs, axis=1) - np.log(20), atol=1e-3)


@pytest.mark.parametrize("first", [sheet() * 0 + 3, sheet() * 1e-7 + 1, sheet() * 1e-4, sheet() * 100])
def test_a_following_map_recovers_from_an_odd_first_batch(first):
    odd, usual = GTMAggregation(3, **SMALL), GTMAggregation(3, **SMALL)
    odd(first)
    for seed in range(150):
        odd(sheet(64, seed)), usual(sheet(64, seed))
    assert density(odd, sheet()) > density(usual, sheet()) - 0.3


def test_a_map_survives_weight_averaging():
    aggr = GTMAggregation(3, out_channels=2, **SMALL)
    averaged, x = torch.optim.swa_utils.AveragedModel(aggr), sheet()
    aggr(x)
    averaged.update_parameters(aggr)
    torch.testing.assert_close(averaged.eval()(x), aggr.eval()(x))
    torch.testing.assert_close(averaged.train()(x + 0.1), aggr.train()(x + 0.1))


def test_partial_fit_moves_a_fixed_map_as_far_as_its_rows_warrant(fitted):
    before = density(fitted, sheet())
    fitted.partial_fit(sheet(5, seed=2))
    assert density(fitted, sheet()) > before - 0.2
    moved = sheet(seed=1) + 1
    before = fitted.eval().log_likelihood(moved).mean()
    for _ in range(5):
        fitted.partial_fit(moved)
    assert fitted.log_likelihood(moved).mean() > before + 5


def test_fit_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    GTMAggregation(3, **SMALL).fit(sheet(), start="random")
    assert torch.equal(torch.get_rng_state(), before)


def test_mistakes_are_named_and_leave_the_map(fitted):
    before = fitted.centers.clone()
    for message, mistake in {
        "2 channels": lambda: fitted(torch.zeros(4, 2)),
        "NaN": lambda: fitted.fit(torch.full((4, 3), torch.nan)),
        "at least one row": lambda: fitted.fit(torch.zeros(0, 3)),
        "max_epochs": lambda: fitted.fit(sheet(), max_epochs=0),
        "last axis": lambda: fitted(torch.zeros(3, 3), dim=1),
        "reduce must be": lambda: GTMAggregation(3, reduce="median"),
        "temperature": lambda: GTMAggregation(3, temperature=0),
        "no map yet": lambda: GTMAggregation(3).log_likelihood(sheet()),
        "out_channels": lambda: GTMAggregation(3, out_channels=0),
    }.items():
        with pytest.raises(InputError, match=message):
            mistake()
    assert torch.equal(fitted.centers, before)


@pytest.mark.gpu
def test_a_map_moves_to_the_gpu_and_fits_there(fitted):
    x = sheet(seed=1)
    expected = fitted(x)
    torch.testing.assert_close(fitted.cuda()(x.cuda()).cpu(), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(fitted.fit(sheet().cuda())(x.cuda()).cpu(), expected, atol=1e-2, rtol=0)
