"""How good the posterior draws are. Run from the repository root: python -m benchmarks.posterior PART..."""

import argparse
import json
import time
from pathlib import Path

import jax
import numpy as np
import torch
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs

from examples.edge_covariate import WithDistance, WithDistanceGuide, simulate
from probgraph import GTM, OSBM
from probgraph.inference import fit
from probgraph.inference.alignment import align_clusters
from probgraph.inference.arviz_compat import convergence
from probgraph.metrics import bit_error
from probgraph.models import planted_graph, planted_weights
from probgraph.models.twins import OSBMTwin

GRAPHS = 50
KINDS = ("assortative", "cyclic")
STRENGTHS = {"strong": 3.0, "weak": 1.25}


def planted(n_clusters, seed, kind="assortative", strength=3.0, bias=-4.0):
    weights = planted_weights(kind, n_clusters, strength, bias)
    graph, memberships = planted_graph(200, [0.25] * n_clusters, weights, random_state=seed)
    return graph, memberships, weights, OSBM(n_clusters, random_state=seed).fit(graph)


def flat(draws):
    return np.asarray(draws).reshape(*draws.shape[:2], -1)


def spread(draws):
    return flat(draws).std((0, 1))


def agreement(**graph_settings):
    """Standard deviations of the variational draws, and of the bound's own Gaussian, over MCMC's."""
    graph, _, _, osbm = planted(3, seed=0, **graph_settings)
    variational, sampled = (osbm.sample_posterior(graph, method) for method in ("vi", "mcmc"))
    exact = spread(sampled.posterior["weights"])
    ratios = spread(variational.posterior["weights"]) / exact
    own = osbm.guide_.weights_factor().stddev.detach().numpy() / exact
    gap = flat(variational.posterior["weights"] - sampled.posterior["weights"]).mean((0, 1)) / exact
    return {
        "largest_r_hat": convergence(flat(sampled.posterior["weights"]))["r_hat"].max(),
        "divergences": int(sampled.sample_stats["diverging"].sum()),
        "sd_ratio": np.quantile(ratios, [0, 0.5, 1]).tolist(),
        "bound_sd_ratio": np.quantile(own, [0, 0.5, 1]).tolist(),
        "largest_gap_of_means_in_sd": np.abs(gap).max(),
        "pareto_k": variational.posterior.attrs["pareto_k"],
    }


def gtm_agreement():
    random = np.random.default_rng(0)
    u, v = random.uniform(-1, 1, (2, 500))
    rows = np.column_stack([u, v, u * v, u**2]) + 0.1 * random.normal(size=(500, 4))
    gtm = GTM(grid=(10, 10), basis=(3, 3), random_state=0).fit(rows)
    posteriors = [gtm.sample_posterior(rows, method).posterior for method in ("vi", "mcmc")]
    results = {"pareto_k": posteriors[0].attrs["pareto_k"]}
    for name in ("weights", "precision"):
        results[f"{name}_largest_r_hat"] = convergence(flat(posteriors[1][name]))["r_hat"].max()
        results[f"{name}_median_sd_ratio"] = np.median(
            spread(posteriors[0][name]) / spread(posteriors[1][name])
        )
    return results


def covered(draws, truth):
    low, high = np.quantile(draws, [0.05, 0.95], axis=(0, 1))
    return float(((low <= truth) & (truth <= high)).mean())


def weight_figures(posterior, memberships, weights):
    names = ("memberships", "weights", "proportions")
    bits, aligned, _ = align_clusters(
        *(posterior[name].values for name in names), memberships, complements=True
    )
    return {
        "weights_covered": covered(aligned, weights),
        "bit_error": bit_error(memberships, bits.mean((0, 1))),
        "pareto_k_over_0.7": float(posterior.attrs["pareto_k"] > 0.7),
    }


def plain_trial(seed, strength):
    graph, memberships, weights, osbm = planted(3, seed, KINDS[seed % 2], strength)
    posterior = osbm.sample_posterior(graph, draws=100, chains=2, max_observations=1).posterior
    return weight_figures(posterior, memberships, weights)


def covariate_trial(seed, strength):
    torch.manual_seed(seed)
    weights = planted_weights(KINDS[seed % 2], 2, strength, bias=-2.5)
    graph, distance, memberships = simulate(100, weights, slope=-1.0)
    start = OSBM(2, random_state=seed).fit(graph)
    result = fit(WithDistance(2, distance), WithDistanceGuide(2), graph, init=start, random_state=seed)
    posterior = result.sample_posterior(draws=100, chains=2, max_observations=1, random_state=seed).posterior
    figures = weight_figures(posterior, memberships.numpy(), weights)
    return {"slope_covered": covered(posterior["slope"].values, -1.0), **figures}


def coverage(trial):
    """The share of 90% intervals that hold the truth, averaged over planted graphs."""
    results = {}
    for signal, strength in STRENGTHS.items():
        trials = [trial(seed, strength) for seed in range(GRAPHS)]
        results[signal] = {name: np.mean([figures[name] for figures in trials]) for name in trials[0]}
        print(signal, results[signal], flush=True)
    return results


def efficiency():
    """Effective draws of the weights for each CPU second, compilation and warm-up included."""
    graph, _, _, osbm = planted(4, seed=0)
    start = time.process_time()
    ours = osbm.sample_posterior(graph, "mcmc", draws=1000, chains=2, warmup=500, max_observations=1)
    runs = {"probgraph": (flat(ours.posterior["weights"]), time.process_time() - start)}

    # The baseline gets the same twin, whose density is fast, and starts from the same fit.
    start = time.process_time()
    layout, chains = osbm.model_.layout, []
    with jax.enable_x64():
        sampler = MCMC(
            DiscreteHMCGibbs(NUTS(OSBMTwin(osbm.model_))),
            num_warmup=500,
            num_samples=1000,
            progress_bar=False,
        )
        for seed in range(2):
            initial = {
                "memberships": jax.numpy.asarray((osbm.memberships_ > 0.5).astype(int)),
                "weights": jax.numpy.asarray(layout.to_free(torch.tensor(osbm.weights_)).numpy()),
                "proportions": jax.scipy.special.logit(osbm.proportions_),
            }
            sampler.run(jax.random.PRNGKey(seed), graph, init_params=initial)
            chains.append(np.asarray(sampler.get_samples()["weights"]))
    runs["DiscreteHMCGibbs"] = (np.stack(chains), time.process_time() - start)

    results = {}
    for name, (draws, seconds) in runs.items():
        found = convergence(draws)
        results[name] = {
            "seconds": seconds,
            "median_ess": np.median(found["ess"]),
            "least_ess": found["ess"].min(),
            "largest_r_hat": found["r_hat"].max(),
        }
    rates = [figures["median_ess"] / figures["seconds"] for figures in results.values()]
    return {**results, "ratio": rates[0] / rates[1]}


PARTS = {
    "agreement": agreement,
    "sparse_agreement": lambda: agreement(strength=4.0, bias=-5.5),
    "gtm_agreement": gtm_agreement,
    "coverage": lambda: coverage(plain_trial),
    "covariate_coverage": lambda: coverage(covariate_trial),
    "efficiency": efficiency,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for part in arguments.parts:
        text = json.dumps(PARTS[part](), indent=1)
        print(part, text, flush=True)
        (arguments.out / f"posterior_{part}.json").write_text(text + "\n")
