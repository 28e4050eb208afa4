import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
import torch
from numpyro.infer.util import log_density as twin_log_density
from scipy.special import softmax

from probgraph.inference import gibbs
from probgraph.inference.alignment import align_clusters
from probgraph.inference.arviz_compat import convergence
from probgraph.inference.traces import latent_values, log_density, run_with
from probgraph.models import GTMModel, OSBMModel, WeightedRows
from probgraph.models.osbm_data import GraphData
from probgraph.models.twins import GTMTwin, OSBMTwin
from probgraph.runtime import seeded


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


def case(n_nodes, n_clusters, directed, structure="full", hidden=None, offset=False):
    """A model, its twin, a random graph and a draw from the prior."""
    random = np.random.default_rng(0)
    graph = GraphData.from_rows(
        range(n_nodes), np.argwhere(random.random((n_nodes,) * 2) < 0.4).T, directed, hidden
    )
    model = OSBMModel(n_clusters, structure, weight_scale=0.7, proportion_prior=(2.0, 3.0))
    twin = OSBMTwin(model)
    if offset:
        offsets = random.normal(size=(n_nodes,) * 2)
        model.offset, twin.offset = lambda: torch.tensor(offsets), lambda: offsets
    with seeded(1):
        return model, twin, graph, latent_values(run_with(model, {}, graph))


def pyro_log_joint(model, values, data):
    return sum(map(log_density, run_with(model, values, data).values())).item()


def as_jax(values):
    return {name: jnp.asarray(value.numpy()) for name, value in values.items()}


VARIANTS = [{}, {"structure": "assortative"}, {"hidden": [[0], [2]], "offset": True}]


@pytest.mark.parametrize("directed", [True, False])
@pytest.mark.parametrize("options", VARIANTS)
def test_block_model_twin_has_the_same_log_joint(directed, options):
    model, twin, graph, values = case(9, 2, directed, **options)
    found = twin_log_density(twin, (graph,), {}, as_jax(values))[0]
    assert found == pytest.approx(pyro_log_joint(model, values, graph), rel=1e-11)


@pytest.mark.parametrize("missing", [False, True])
def test_gtm_twin_has_the_same_log_joint(missing):
    rows = np.random.default_rng(0).normal(50, [1, 5, 20], size=(20, 3))
    rows[::3, 1] = np.nan if missing else 0
    data = WeightedRows(rows, np.arange(20.0)) if missing else rows
    model = GTMModel((4, 3), (2, 2), regularization=0.3, standardize=missing)
    with seeded(0):
        values = latent_values(run_with(model, {}, data))
    found = twin_log_density(GTMTwin(model), (data,), {}, as_jax(values))[0]
    assert found == pytest.approx(pyro_log_joint(model, values, data), rel=1e-11)


def scores(twin, graph, values):
    values = as_jax(values)
    trace = numpyro.handlers.trace(numpyro.handlers.substitute(twin, values)).get_trace(graph)
    prior = jnp.broadcast_to(jax.scipy.special.logit(values["proportions"]), values["memberships"].shape)
    return (
        gibbs.edge_score(trace["edges"]["fn"], trace["edges"]["value"], prior),
        gibbs.joint_score(lambda z: twin_log_density(twin, (graph,), {}, values | {"memberships": z})[0]),
    )


@pytest.mark.parametrize("directed", [True, False])
@pytest.mark.parametrize("options", VARIANTS[::2])
def test_a_nodes_score_is_its_part_of_the_log_joint(directed, options):
    model, twin, graph, values = case(9, 2, directed, **options)
    z, candidates = values["memberships"], torch.tensor([[0.0, 0], [1, 0], [0, 1], [1, 1]]).double()
    changed = (z.index_put((torch.tensor(2),), candidate) for candidate in candidates)
    exact = softmax([pyro_log_joint(model, values | {"memberships": bits}, graph) for bits in changed])
    for score in scores(twin, graph, values):
        found = jax.jit(score)(jnp.asarray(z.numpy()), 2, jnp.asarray(candidates.numpy()))
        np.testing.assert_allclose(softmax(found), exact, rtol=1e-9)


@pytest.mark.parametrize(
    ("n_nodes", "n_clusters", "directed", "block"), [(3, 2, True, 4), (6, 1, False, 4), (2, 3, True, 2)]
)
def test_the_sweep_visits_states_as_often_as_enumeration_says(
    monkeypatch, n_nodes, n_clusters, directed, block
):
    monkeypatch.setattr(gibbs, "_BLOCK", block)
    model, twin, graph, values = case(n_nodes, n_clusters, directed)
    states = (
        torch.tensor(list(itertools.product([0.0, 1.0], repeat=6))).double().view(64, n_nodes, n_clusters)
    )
    exact = softmax([pyro_log_joint(model, values | {"memberships": z}, graph) for z in states])
    score = scores(twin, graph, values)[0]
    keys = jax.random.split(jax.random.PRNGKey(0), 40_000)
    visited = jax.lax.scan(
        lambda z, key: (gibbs.sweep(key, z, score),) * 2, jnp.zeros(states.shape[1:]), keys
    )[1]
    codes = np.asarray(visited).reshape(-1, 6) @ 2 ** np.arange(6)[::-1]
    assert np.abs(np.bincount(codes.astype(int), minlength=64) / len(codes) - exact).sum() / 2 < 0.025


def chain_around(bits, weights, random):
    noisy = np.abs(bits - (random.random((200, *bits.shape)) < 0.02)).astype(np.int8)
    return (
        noisy,
        weights + 0.1 * random.normal(size=(200, 4, 4)),
        noisy.mean(1) + 0.02 * random.normal(size=(200, 3)),
    )


def logits(bits, weights):
    first = np.concatenate([bits, np.ones((*bits.shape[:-1], 1))], -1)
    return first @ weights @ first.swapaxes(-1, -2)


def largest_r_hat(weights):
    return convergence(weights.reshape(2, 200, -1))["r_hat"].max()


def test_relabelled_chains_pass_and_other_modes_do_not():
    random = np.random.default_rng(0)
    bits, weights = (random.random((40, 3)) < 0.3).astype(np.int8), random.normal(0, 2, (4, 4))
    first, (z, w, alpha) = chain_around(bits, weights, random), chain_around(bits, weights, random)
    # The second chain calls cluster 0 by its complement, and then rotates the names.
    z[..., 0], alpha[:, 0] = 1 - z[..., 0], 1 - alpha[:, 0]
    w[:, 3], w[:, 0] = w[:, 3] + w[:, 0], -w[:, 0]
    w[:, :, 3], w[:, :, 0] = w[:, :, 3] + w[:, :, 0], -w[:, :, 0]
    order = [1, 2, 0, 3]
    relabelled = [
        np.stack(pair)
        for pair in zip(
            first, (z[..., order[:3]], w[:, order][:, :, order], alpha[:, order[:3]]), strict=True
        )
    ]
    assert largest_r_hat(relabelled[1]) > 1.5

    aligned = align_clusters(*relabelled, bits, complements=True)
    assert largest_r_hat(aligned[1]) < 1.03
    np.testing.assert_allclose(logits(*aligned[:2]), logits(*relabelled[:2]), atol=1e-12)
    np.testing.assert_allclose(aligned[2].mean(1), [bits.mean(0)] * 2, atol=0.03)
    assert largest_r_hat(align_clusters(*relabelled, bits, complements=False)[1]) > 1.5

    elsewhere = chain_around(random.permutation(bits), random.normal(0, 2, (4, 4)), random)
    modes = [np.stack(pair) for pair in zip(first, elsewhere, strict=True)]
    assert largest_r_hat(align_clusters(*modes, bits, complements=True)[1]) > 1.5
