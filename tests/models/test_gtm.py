import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from scipy import stats
from scipy.special import logsumexp, softmax

from probgraph import InputError
from probgraph.inference.elbo import JaakkolaJordanELBO
from probgraph.models import gtm_maths
from probgraph.models.gtm import GTMGuide, GTMModel, WeightedRows
from probgraph.models.gtm_weights import SharedCovarianceNormal
from probgraph.runtime import seeded


@pytest.fixture
def rows():
    rows = np.random.default_rng(0).normal(size=(12, 3)) * [1, 5, 0.3] + 100
    rows[0, 1] = rows[3, :2] = np.nan
    return rows


def started(rows, **settings):
    model, guide = GTMModel((4, 3), (2, 2), **settings), GTMGuide()
    guide.initialize(model, rows)
    return model, guide


def log_joint(rows, centers, noise):
    """(..., N, K): log p(row, node) by SciPy, over the known cells."""
    cells = stats.norm.logpdf(rows[:, None], centers[..., None, :, :], noise[..., None, :, :])
    return np.nansum(cells, -1) - np.log(centers.shape[-2])


@pytest.mark.parametrize("standardize", [False, True])
def test_density_agrees_with_scipy(rows, standardize):
    model, guide = started(rows, standardize=standardize)
    with seeded(0):
        weights, precision = guide.weights_factor().sample((2,)), guide.precision_factor().sample((2,))
    expected = logsumexp(
        log_joint(rows, model.centers(weights).numpy(), model.noise_scale(precision).numpy()), -1
    )
    for draws in (0, slice(None)):
        fixed = poutine.condition(model, {"weights": weights[draws], "precision": precision[draws]})
        site = poutine.trace(fixed).get_trace(rows).nodes["rows"]
        np.testing.assert_allclose(site["fn"].row_log_prob(site["value"]), expected[draws])
        np.testing.assert_allclose(site["fn"].log_prob(site["value"]), expected[draws].sum(-1))


def test_elbo_and_responsibilities_agree_with_monte_carlo(rows):
    counts = np.arange(12) / 6
    data = WeightedRows(rows, counts)
    model, guide = started(data)
    with seeded(0), torch.no_grad():
        guide.root_change.normal_(0, 0.2)
        on_weights, on_precision = guide.weights_factor(), guide.precision_factor()
        weights, precision = on_weights.sample((20_000,)), on_precision.sample((20_000,))
        expected = log_joint(rows, model.centers(weights).numpy(), model.noise_scale(precision).numpy()).mean(
            0
        )
        prior = stats.norm.logpdf(weights, 0, 0.1**-0.5).sum((1, 2)) + stats.expon.logpdf(
            precision, scale=1e3
        )
        divergence = (on_weights.log_prob(weights) + on_precision.log_prob(precision)).numpy() - prior
        np.testing.assert_allclose(guide.responsibilities(model, data), softmax(expected, 1), atol=0.01)
    elbo = counts @ logsumexp(expected, 1) - divergence.mean()
    assert -JaakkolaJordanELBO().loss(model, guide, data) == pytest.approx(elbo, abs=0.15)


def test_weights_factor_agrees_with_scipy():
    rng = np.random.default_rng(0)
    loc, root, value = rng.normal(size=(4, 2)), rng.normal(size=(4, 4)), rng.normal(size=(4, 2))
    factor = SharedCovarianceNormal(torch.tensor(loc), torch.tensor(root))
    reference = stats.matrix_normal(loc, root @ root.T, np.eye(2))
    assert factor.log_prob(torch.tensor(value)) == pytest.approx(reference.logpdf(value))
    assert factor.entropy() == pytest.approx(reference.entropy())


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_have_the_mixture_moments(rows, parallel):
    model, guide = started(rows, standardize=True)
    point = GTMGuide("point")
    point.copy_from(guide)
    with seeded(0):
        draws = Predictive(model, guide=point, num_samples=2, parallel=parallel)(None, 20_000)["rows"]
    assert draws.shape == (2, 20_000, 3)
    centers, noise = (
        model.centers(point.weights_factor().mean),
        model.noise_scale(point.precision_factor().mean),
    )
    spread = (centers.var(0, correction=0) + noise[0] ** 2).sqrt().detach()
    np.testing.assert_allclose(draws[1].std(0), spread, rtol=0.02)
    assert ((draws[1].mean(0) - centers.mean(0)).abs() < 0.03 * spread).all()


def test_stock_svi_trains_the_guide_and_leaves_the_store_empty(rows):
    model, guide = started(rows)
    before = JaakkolaJordanELBO().loss(model, guide, rows)
    with pyro.get_param_store().scope(), seeded(0):
        svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.03}), JaakkolaJordanELBO())
        for _ in range(20):
            svi.step(rows)
        assert not list(pyro.get_param_store().keys())
    assert JaakkolaJordanELBO().loss(model, guide, rows) < before - 0.5


def test_a_stock_elbo_takes_the_model(rows):
    model, guide = started(rows)
    point = GTMGuide("point")
    point.copy_from(guide)
    assert Trace_ELBO().loss(model, point, rows) == pytest.approx(
        JaakkolaJordanELBO().loss(model, point, rows)
    )


def test_a_copied_guide_is_equal_and_separate(rows):
    model, guide = started(rows)
    with seeded(0), torch.no_grad():
        for parameter in guide.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    copy, loss = GTMGuide(), JaakkolaJordanELBO().loss(model, guide, rows)
    copy.copy_from(guide)
    guide.shift.data += 1
    assert JaakkolaJordanELBO().loss(model, copy, rows) == pytest.approx(loss)


def test_gradients_agree_with_finite_differences():
    with seeded(0):
        inputs = [
            torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 2), (4, 2), ())
        ]
    assert torch.autograd.gradcheck(gtm_maths.log_density, inputs)
    for shares in (gtm_maths.responsibilities, gtm_maths.relative_responsibilities):
        assert torch.autograd.gradcheck(lambda *parts, f=shares: f(gtm_maths.logits(*parts)), inputs)


def test_misuse_is_named(rows):
    with pytest.raises(InputError, match="prepare"):
        GTMModel()(None)
    with pytest.raises(InputError, match="initialize"):
        GTMGuide()(rows)
    with pytest.raises(InputError, match="3 columns, but the data have 2"):
        started(rows)[0](rows[:, :2])
