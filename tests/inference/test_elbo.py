import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from probgraph import OSBM, InputError
from probgraph.inference import JaakkolaJordanELBO, fit
from probgraph.inference.traces import log_density, run_with
from probgraph.models import NormalFactor, OSBMGuide, OSBMModel, PerPattern, planted_graph, planted_weights
from probgraph.runtime import seeded

FEATURES = torch.tensor([0.3, -1.0, 2.0, 0.5], dtype=torch.float64)
OFFSETS = torch.tensor(np.random.default_rng(0).normal(size=(4, 4)))


def tiny_graph(directed=True):
    matrix = np.array([[0, 1, 1, 0], [0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 1, 0]])
    return matrix if directed else np.maximum(matrix, matrix.T)


def started(model, graph, guide=None, **options):
    guide = guide or OSBMGuide(2, **options)
    with seeded(0):
        guide.initialize(model, graph)
    return guide


def enumerated_elbo(model, guide, graph):
    """The exact ELBO under a point guide, summed over all 2^8 memberships."""
    points = {name: site["value"] for name, site in run_with(guide, {}, graph).items()}
    factor, total = guide.memberships_factor(), 0.0
    for bits in itertools.product([0.0, 1.0], repeat=8):
        z = torch.tensor(bits, dtype=torch.float64).view(4, 2)
        log_joint = sum(map(log_density, run_with(model, points | {"memberships": z}, graph).values()))
        total = total + factor.log_prob(z).exp() * (log_joint - factor.log_prob(z))
    return total


class WithOffsets(OSBMModel):
    def offset(self):
        return OFFSETS


class WithFeatures(OSBMModel):
    def forward(self, graph):
        z = super().forward(graph)
        pyro.sample("features", PerPattern(lambda z: dist.Normal(z[0] - 2 * z.prod(), 1.0), z), obs=FEATURES)


@pytest.mark.parametrize("directed", [True, False])
def test_offsets_give_a_bound_that_is_all_but_exact(directed):
    model, graph = WithOffsets(2, "full"), tiny_graph(directed)
    guide = started(model, graph, estimate="point")
    exact, bound = (
        enumerated_elbo(model, guide, graph),
        -JaakkolaJordanELBO().differentiable_loss(model, guide, graph),
    )
    assert 0 <= exact - bound < 0.01
    gradients = [torch.autograd.grad(value, guide.membership_logits)[0] for value in (exact, bound)]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=0)


@pytest.mark.parametrize("bound", ["pattern", "pairwise"])
def test_node_features_add_their_exact_expectation_and_gradient(bound):
    graph, plain, extended = tiny_graph(), OSBMModel(2), WithFeatures(2)
    guide, loss = (
        started(plain, graph, estimate="point", bound=bound),
        JaakkolaJordanELBO().differentiable_loss,
    )
    found = loss(plain, guide, graph) - loss(extended, guide, graph)
    exact = enumerated_elbo(extended, guide, graph) - enumerated_elbo(plain, guide, graph)
    torch.testing.assert_close(found, exact)
    torch.testing.assert_close(
        *(torch.autograd.grad(value, guide.membership_logits)[0] for value in (found, exact))
    )


def test_per_pattern_draws_each_node_from_its_own_pattern():
    z = torch.tensor([[0.0, 1], [1, 1], [0, 1], [0, 0]])
    draws = PerPattern(lambda z: dist.Delta(z * 3, event_dim=1), z).sample((5,))
    assert torch.equal(draws, (z * 3).expand(5, 4, 2))


def child(name, make):
    class Extended(OSBMModel):
        def forward(self, graph):
            pyro.sample(name, make(super().forward(graph)).to_event(1), obs=FEATURES)

    return Extended(2)


class OffsetFromMemberships(OSBMModel):
    def forward(self, graph):
        self.trace = pyro.poutine.trace()
        with self.trace:
            super().forward(graph)

    def offset(self):
        return self.trace.trace.nodes["memberships"]["value"][:, :1]


class Unguided(OSBMModel):
    def offset(self):
        return pyro.sample("slope", dist.Normal(0.0, 1.0)) * OFFSETS


@pytest.mark.parametrize(
    ("model", "site"),
    [
        (child("direct", lambda z: dist.Normal(z[:, 0], 1.0)), "direct"),
        (child("through_numpy", lambda z: dist.Normal(torch.tensor(z.numpy()[:, 0]), 1.0)), "through_numpy"),
        (child("symmetric", lambda z: dist.Normal((z[:, 0] == z[:, 1]).double(), 1.0)), "symmetric"),
        (
            child("hidden", lambda z: dist.Normal(z[:, 0] * pyro.param("zero", torch.zeros(())), 1.0)),
            "hidden",
        ),
        (OffsetFromMemberships(2), "edges"),
        (Unguided(2), "slope"),
    ],
)
def test_an_extension_with_a_wrong_bound_is_refused_by_name(model, site):
    with pytest.raises(InputError, match=f"'{site}'"):
        fit(model, OSBMGuide(2), tiny_graph(), random_state=0)


def test_plain_svi_is_refused_every_time():
    model, graph = child("direct", lambda z: dist.Normal(z[:, 0], 1.0)), tiny_graph()
    svi = pyro.infer.SVI(model, started(model, graph), pyro.optim.Adam({}), JaakkolaJordanELBO())
    for _ in range(3):
        with pytest.raises(InputError, match="'direct'"):
            svi.step(graph)


def test_memberships_smuggled_into_per_pattern_are_refused():
    class Smuggled(OSBMModel):
        def forward(self, graph):
            z = super().forward(graph)
            pyro.sample("features", PerPattern(lambda _: dist.Normal(z.mean(), 1.0), z), obs=FEATURES)

    with pytest.raises(InputError, match="'features'"):
        fit(Smuggled(2), OSBMGuide(2), tiny_graph(), random_state=0)


def test_an_added_discrete_site_is_refused():
    def model(rows):
        pyro.sample("rows", dist.Normal(pyro.sample("switch", dist.Bernoulli(0.5)), 1.0), obs=rows)

    with pytest.raises(InputError, match="'switch'"):
        fit(model, lambda _: pyro.sample("switch", dist.Bernoulli(0.5)), torch.ones(()))


def conjugate_model(rows):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("row", len(rows)):
        pyro.sample("rows", dist.Normal(mean, 1.0), obs=rows)


def param_guide(_):
    scale = pyro.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
    pyro.sample("mean", dist.Normal(pyro.param("loc", torch.tensor(0.0)), scale))


def test_any_model_reaches_its_conjugate_posterior_and_leaves_the_global_store_alone():
    with pyro.get_param_store().scope():
        pyro.param("loc", torch.tensor(7.0))
        result = fit(conjugate_model, param_guide, FEATURES, tol=0, max_iter=600, random_state=0)
        assert dict(pyro.get_param_store().items()) == {"loc": 7.0}
    assert result.params["loc"].item() == pytest.approx(FEATURES.sum().item() / 5, abs=0.08)
    assert result.params["scale"].item() == pytest.approx(5**-0.5, abs=0.08)
    evidence = stats.multivariate_normal(cov=np.eye(4) + 1).logpdf(FEATURES)
    assert result.history[-200:].mean() == pytest.approx(evidence, abs=0.2)


def test_stock_elbos_find_a_guides_own_parameters():
    class Guide(OSBMGuide):
        def __init__(self):
            super().__init__(2)
            self.slope = NormalFactor("slope")

        def forward(self, graph):
            super().forward(graph)
            self.slope()

    model, graph = Unguided(2), tiny_graph()
    guide = started(model, graph, Guide())
    before = [parameter.clone() for parameter in guide.parameters()]
    with seeded(0), pyro.get_param_store().scope():
        pyro.infer.SVI(model, guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO()).step(graph)
        assert not pyro.get_param_store().keys()
    assert not any(map(torch.equal, before, guide.parameters()))


@pytest.mark.parametrize("bound", ["pattern", "pairwise"])
def test_a_node_that_starts_sure_and_wrong_is_moved(bound):
    graph, _ = planted_graph(60, [0.4, 0.4], planted_weights("assortative", 2, 5.0, -3.0), random_state=0)
    osbm, guide = OSBM(2, random_state=0).fit(graph), OSBMGuide(2, bound)
    guide.copy_from(osbm.guide_)
    guide.membership_logits.data[0] = (
        guide.membership_logits.data[0].flip(0)
        if bound == "pattern"
        else 50 - 100 * torch.tensor(osbm.memberships_[0])
    )
    assert np.abs(guide.memberships_factor().mean[0].detach().numpy() - osbm.memberships_[0]).min() > 0.99
    fit(OSBMModel(2), guide, graph, tol=0, max_iter=40, learning_rate=0.01, random_state=0)
    np.testing.assert_allclose(guide.memberships_factor().mean[0].detach(), osbm.memberships_[0], atol=0.05)
