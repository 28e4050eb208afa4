"""The little that differs between ArviZ 0.23 and 1.x."""

import warnings
from typing import Any

import numpy as np
import xarray as xr

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.0 on import
    import arviz as az


def container(groups: dict[str, xr.Dataset]) -> Any:
    """`InferenceData` on ArviZ 0.x, and a `DataTree` on 1.x."""
    tree = xr.DataTree.from_dict(groups)
    return az.from_datatree(tree) if az.__version__.startswith("0.") else tree


def netcdf_bytes(posterior: Any) -> memoryview:
    """Made in memory, since HDF5 does not recover from a failed write."""
    tree = posterior if isinstance(posterior, xr.DataTree) else posterior.to_datatree()
    encoding = {
        node.path: {name: {"zlib": True} for name in node.data_vars} for node in tree.children.values()
    }
    return tree.to_netcdf(engine="h5netcdf", encoding=encoding)


def group(posterior: Any, name: str) -> xr.Dataset:
    found = posterior[name]
    return found.to_dataset() if isinstance(found, xr.DataTree) else found


def pareto_k(log_weights: np.ndarray) -> np.ndarray:
    """Pareto k-hat of each row of importance weights.

    The two versions' ``psislw`` expect opposite signs, but both versions' ``loo`` weight by 1 / likelihood.
    """
    centered = log_weights - log_weights.mean(1, keepdims=True)
    as_likelihood = xr.Dataset({"weights": (("chain", "draw", "row"), -centered.T[None])})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a high k-hat is the answer here, not a fault
        draws = container({"posterior": as_likelihood, "log_likelihood": as_likelihood})
        return np.asarray(az.loo(draws, pointwise=True, reff=1.0).pareto_k)


def convergence(draws: np.ndarray) -> dict[str, np.ndarray]:
    """Rank-normalised R-hat and bulk ESS of (chain, draw, quantity)."""
    dataset = xr.Dataset({"x": (("chain", "draw", "quantity"), draws)})
    return {"r_hat": np.asarray(az.rhat(dataset)["x"]), "ess": np.asarray(az.ess(dataset)["x"])}
