"""Each extension example is run as a user would run it, and held to its planted truth."""

import ast
import copy
import runpy
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import numpyro
import pyro
import pytest
import torch

from probgraph import GTM, OSBM, InputError
from probgraph.diagnostics import diagnose
from probgraph.inference import JaakkolaJordanELBO, fit
from probgraph.inference.alignment import align_clusters
from probgraph.metrics import bit_error
from probgraph.models.twins import OSBMTwin
from probgraph.runtime import seeded

FOLDER = Path(__file__).parents[1] / "examples"
EXTENSIONS = (
    "edge_covariate",
    "sender_receiver_effects",
    "sparse_weights_prior",
    "node_features",
    "student_t_gtm",
    "feature_relevance_gtm",
)


@cache
def example(name):
    with seeded(0):
        return SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__"))


def mean(posterior, name):
    return posterior.posterior[name].mean(("chain", "draw")).values


def test_edge_covariate():
    run = example("edge_covariate")
    variational, sampled = run.variational.posterior["slope"], run.sampled.posterior["slope"]
    assert abs(sampled.mean() + 1) < 3 * sampled.std() < 0.25
    assert abs(variational.mean() - sampled.mean()) < 0.3 * sampled.std()
    assert 0.8 < variational.std() / sampled.std() < 1.25
    assert diagnose(run.result, run.variational).passed


def test_a_missing_or_wrong_twin_is_refused():
    class Doubled(OSBMTwin):
        def offset(self):
            return 2 * numpyro.sample("slope", numpyro.distributions.Normal()) * self.model.distance.numpy()

    result = example("edge_covariate").result
    with pytest.raises(InputError, match="'slope' is in only one"):
        result.sample_posterior("mcmc")
    with pytest.raises(InputError, match="twin's log joint"):
        result.sample_posterior("mcmc", twin=Doubled(result.model))


def test_sender_and_receiver_effects():
    run = example("sender_receiver_effects")
    for name, other in (("sending", "receiving"), ("receiving", "sending")):
        assert run.draws.posterior[name].dims == ("chain", "draw", "node")
        assert np.corrcoef(mean(run.draws, name), run.truth[name])[0, 1] > 0.65
        assert np.corrcoef(mean(run.draws, name), run.truth[other])[0, 1] < 0.35
        low, high = np.quantile(run.draws.posterior[name], [0.05, 0.95], axis=(0, 1))
        assert np.mean((low < run.truth[name].numpy()) & (run.truth[name].numpy() < high)) > 0.75


def test_sparse_prior():
    run = example("sparse_weights_prior")
    sparse = [mean(run.draws, name) for name in ("memberships", "weights", "proportions")]
    plain = [run.plain.memberships_, run.plain.weights_, run.plain.proportions_]
    sparse, plain = (
        align_clusters(*found, run.memberships, complements=True)[1] for found in (sparse, plain)
    )
    assert np.abs(sparse - run.WEIGHTS).max() < 0.5
    assert np.abs(sparse[run.WEIGHTS == 0]).sum() < 0.9 * np.abs(plain[run.WEIGHTS == 0]).sum()


def test_node_features():
    run = example("node_features")
    with_features = bit_error(run.memberships, mean(run.draws, "memberships"))
    assert with_features < 0.02 < 0.04 < bit_error(run.memberships, run.plain.memberships_)
    loadings = mean(run.draws, "loadings")
    np.testing.assert_allclose(loadings[np.argsort(-loadings[:, 0])], run.LOADINGS, atol=0.45)


def test_student_t_noise():
    run = example("student_t_gtm")
    assert mean(run.draws, "precision") ** -0.5 == pytest.approx(0.1, abs=0.02)
    centers = run.result.model.centers(run.result.guide.weights_factor().mean).detach().numpy()
    truth = run.curve(np.linspace(-2.2, 2.2, 500))
    errors = [
        np.linalg.norm(found[:, None] - truth, axis=2).min(1).mean()
        for found in (centers, run.plain.centers_)
    ]
    assert errors[0] < 0.05 < errors[1]


def test_feature_relevance():
    relevance = (
        example("feature_relevance_gtm").draws.posterior["relevance"].mean(("chain", "draw")).to_series()
    )
    assert relevance[["u", "v", "saddle"]].min() > 4 * relevance[["noise 1", "noise 2"]].max()


def wide_scale(run):
    """The plain fit is within two nats of this model's optimum, so start the added site far from its own."""
    guide = run.SparseWeightsGuide(3)
    guide.scale.loc.data.fill_(2.0)
    return guide


FRESH_GUIDES = {
    "edge_covariate": lambda run: run.WithDistanceGuide(2),
    "sender_receiver_effects": lambda run: run.WithEffectsGuide(2, len(run.graph)),
    "sparse_weights_prior": wide_scale,
    "node_features": lambda run: run.WithFeaturesGuide(2, 3),
    "student_t_gtm": lambda run: run.GTMGuide(),
    "feature_relevance_gtm": lambda run: run.RelevanceGuide(5),
}


@pytest.mark.parametrize("name", EXTENSIONS)
def test_plain_svi_makes_most_of_the_gain_of_fit(name):
    run = example(name)
    model, data, guide = run.result.model, run.result.data, FRESH_GUIDES[name](run)
    guide.copy_from(run.plain.guide_)
    loss = JaakkolaJordanELBO(num_particles=10).loss
    with seeded(0):
        before = loss(model, guide, data)
        optimizer = pyro.optim.ClippedAdam({"lr": 0.08, "lrd": 0.985, "clip_norm": 1e9})
        svi = pyro.infer.SVI(model, guide, optimizer, JaakkolaJordanELBO())
        for _ in range(150):
            svi.step(data)
        assert before - loss(model, guide, data) > 0.7 * (before - loss(model, run.result.guide, data)) > 0


@pytest.mark.parametrize("name", EXTENSIONS)
def test_examples_use_public_names_only(name):
    tree = ast.parse((FOLDER / f"{name}.py").read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("probgraph"):
            assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)
        if isinstance(node, ast.Attribute):
            assert node.attr == "__init__" or not node.attr.startswith("_")


def test_a_start_that_does_not_match_is_refused():
    graphs, tables = example("sparse_weights_prior"), example("student_t_gtm")
    model, guide = copy.deepcopy((graphs.result.model, graphs.result.guide))
    with pytest.raises(InputError, match="other nodes"):
        fit(model, guide, torch.ones(5, 5).triu(), init=graphs.plain)
    for init in (OSBM(3), tables.plain):
        with pytest.raises(InputError, match="fitted estimator"):
            fit(model, guide, graphs.graph, init=init)
    with pytest.raises(InputError, match="grid="):
        fit(
            tables.result.model,
            tables.GTMGuide(),
            tables.rows,
            init=GTM(grid=(9,), basis=(5,)).fit(tables.rows),
        )
