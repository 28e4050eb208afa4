"""GTM beside ugtm and ChemographyKit: CPU time on one thread, scored by one independent likelihood.

pip install ugtm==2.3.0 tqdm && pip install --no-deps chemographykit==0.2.1
python benchmarks/gtm_speed.py ten          # ten iterations; a few minutes
python benchmarks/gtm_speed.py converged    # to ugtm's final likelihood; up to ten minutes
python benchmarks/gtm_speed.py scale        # a million rows; needs no other package, but Linux
"""

import argparse
import io
import json
import time
import warnings
from contextlib import redirect_stderr
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

import numpy as np
import torch
from scipy.special import logsumexp
from sklearn.metrics.pairwise import euclidean_distances
from threadpoolctl import threadpool_limits

from probgraph import GTM

ROWS, COLUMNS, NODES, BASES = 20_000, 100, 20, 8


def curved_sheet(n_rows):
    """A two-dimensional sheet, bent through all columns, with noise. Rows have about one likely node each."""
    rng = np.random.default_rng(0)
    frequencies, phases = rng.normal(size=(2, COLUMNS)) * 1.5, rng.uniform(0, 2 * np.pi, COLUMNS)
    rows = np.empty((n_rows, COLUMNS))
    for part in np.array_split(rows, n_rows // 10_000):
        part[:] = np.sin(rng.uniform(-1, 1, (len(part), 2)) @ frequencies + phases)
        part += 0.2 * rng.normal(size=part.shape)
    return rows


def noisy_clusters(n_rows):
    """Ten clusters in heavy noise. Each row has dozens of likely nodes, so sparsity is of little help."""
    rng = np.random.default_rng(0)
    return 0.5 * rng.normal(size=(10, COLUMNS))[rng.integers(10, size=n_rows)] + rng.normal(
        size=(n_rows, COLUMNS)
    )


def log_likelihood(rows, centers, precision):
    """Nats a row of the equal mixture of Gaussians, by SciPy."""
    exponents = -0.5 * precision * euclidean_distances(rows, centers, squared=True)
    normalizer = 0.5 * rows.shape[1] * np.log(precision / (2 * np.pi)) - np.log(len(centers))
    return float(logsumexp(exponents, axis=1).mean() + normalizer)


def fit_probgraph(rows, iterations, tol=0.0, estimate="bayes"):
    gtm = GTM((NODES, NODES), (BASES, BASES), max_iter=iterations, tol=tol, estimate=estimate, device="cpu")
    gtm.fit(rows)
    return gtm.centers_, gtm.precision_


def fit_ugtm(rows, iterations):
    import ugtm

    # s=1 is probgraph's basis_width=1.
    fit = ugtm.optimize(rows, ugtm.initialize(rows, NODES, BASES, s=1.0), 0.1, iterations, verbose=False)
    fit_ugtm.converged = bool(fit.converged)
    return fit.matY.T, 1 / fit.betaInv


def fit_chemographykit(rows, iterations):
    from chemographykit.gtm import GTM as Rival

    settings = {"num_nodes": NODES**2, "num_basis_functions": BASES**2, "basis_width": 1.0, "reg_coeff": 0.1}
    fit = Rival(**settings, max_iter=iterations + 1, tolerance=0)  # its last iteration has no M-step
    with redirect_stderr(io.StringIO()):  # its progress bar
        fit.fit(torch.from_numpy(rows))
    return (fit.phi @ fit.weights).numpy(), float(fit.beta)


def bare_products(rows, iterations):
    """X Cᵀ and RᵀX for each iteration, in float32 chunks of 2,000 rows, and nothing else."""
    chunks, centers = torch.from_numpy(rows).float().split(2000), torch.rand(NODES**2, COLUMNS)
    logits = torch.empty(2000, NODES**2)

    def run():
        for chunk in chunks * iterations:
            torch.mm(chunk, centers.T, out=logits).T @ chunk

    return run


def timed(function):
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def race(rows, quick, slow):
    """Each slow contestant runs once. The quick ones run before and after each, and give their median."""
    times, fits = {name: [] for name in (*quick, *slow)}, {}
    for run in quick.values():
        run()
    for rival in (*slow, None):
        for name in [*quick] * 3 + [rival] * (rival is not None):
            seconds, fits[name] = timed({**quick, **slow}[name])
            times[name].append(seconds)
    return {
        name: {"seconds": median(times[name]), "log_likelihood": fit and log_likelihood(rows, *fit)}
        for name, fit in fits.items()
    }


def ten_iterations():
    import chemographykit.gtm  # noqa: F401 (imported outside the timing)
    import ugtm  # noqa: F401

    results = {"versions": {name: version(name) for name in ("ugtm", "chemographykit", "torch")}}
    for make in (curved_sheet, noisy_clusters):
        rows = make(ROWS)
        quick = {
            "probgraph": partial(fit_probgraph, rows, 10),
            "probgraph, point estimate": partial(fit_probgraph, rows, 10, estimate="point"),
            "two bare products": bare_products(rows, 10),
        }
        slow = {"ugtm": partial(fit_ugtm, rows, 10), "chemographykit": partial(fit_chemographykit, rows, 10)}
        results[make.__name__] = race(rows, quick, slow)
    return results


def to_convergence():
    import ugtm  # noqa: F401 (imported outside the timing)

    rows = curved_sheet(ROWS)
    quick = {"probgraph, own stopping rule": partial(fit_probgraph, rows, 200, 1e-4)}
    results = race(rows, quick, {"ugtm": partial(fit_ugtm, rows, 200)})
    results["ugtm"]["converged"] = fit_ugtm.converged
    for iterations in (10, 15, 20, 25, 30, 40, 50, 60, 80, 100, 150, 200):
        run = partial(fit_probgraph, rows, iterations)
        if log_likelihood(rows, *run()) >= results["ugtm"]["log_likelihood"]:
            name = "probgraph, until ugtm's likelihood"
            results[name] = race(rows, {name: run}, {})[name] | {"iterations": iterations}
            break
    return results


def resident_megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def scale():
    rows = curved_sheet(1_000_000)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = resident_megabytes("VmRSS")
    small, large = [], []
    for _ in range(2):
        large.append(timed(partial(fit_probgraph, rows, 10))[0])
        small += [timed(partial(fit_probgraph, rows[:100_000], 10))[0] for _ in range(2)]
    return {
        "seconds_100000_rows": median(small),
        "seconds_1000000_rows": median(large),
        "peak_megabytes_of_fit": resident_megabytes("VmHWM") - before,
        "megabytes_of_libraries": before - rows.nbytes / 1e6,
        "megabytes_of_data": rows.nbytes / 1e6,
    }


if __name__ == "__main__":
    parts = {"ten": ten_iterations, "converged": to_convergence, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with threadpool_limits(1):
        report = json.dumps(parts[arguments.part](), indent=1)
    print(report)
    (arguments.out / f"gtm_speed_{arguments.part}.json").write_text(report + "\n")
