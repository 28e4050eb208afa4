"""One call that fits a user's own model and guide."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from pyro.params.param_store import ParamStoreDict
from pyro.poutine.messenger import Messenger
from sklearn.exceptions import ConvergenceWarning

from probgraph.errors import InputError
from probgraph.inference.svi import maximize_elbo
from probgraph.inference.traces import Program, Site
from probgraph.models import GTMGuide, OSBMGuide
from probgraph.runtime import RandomState, resolve_seed, seeded


class PrivateParams(Messenger):
    """Keeps what a model or guide declares with `pyro.param` out of the global store."""

    def __init__(self, store: ParamStoreDict) -> None:
        super().__init__()
        self.store = store

    def _pyro_param(self, msg: Site) -> None:
        name, *start = msg["args"]
        if isinstance(name, str) and (name in self.store or (start and start[0] is not None)):
            msg["value"] = self.store.get_param(*msg["args"], **msg["kwargs"])


@dataclass(frozen=True, eq=False)
class FitResult:
    """What `fit` returns. ``model`` and ``guide`` are the objects that it was given, now trained."""

    model: Any
    guide: Any
    data: Any = field(repr=False)
    """The data as the model takes it."""
    history: np.ndarray = field(repr=False)
    """The ELBO at each step; an estimate, where added sites are sampled."""
    converged: bool
    params: ParamStoreDict = field(default_factory=ParamStoreDict, repr=False)
    """The values of any `pyro.param` in the model or guide."""
    _names: dict[str, Any] = field(default_factory=dict, repr=False)

    def sample_posterior(
        self,
        method: str = "vi",
        draws: int = 1000,
        chains: int = 2,
        *,
        twin: Program | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        **options: Any,
    ) -> Any:
        """Draws in ArviZ's container, with the ``options`` of the estimators' ``sample_posterior``.

        ``method="mcmc"`` needs a ``twin``: a NumPyro model with the same log joint, which is checked.
        ``dims`` names the dimensions of added sites, as in ``{"sender": ["node"]}``.
        """
        from probgraph.inference.posterior import sample_posterior

        with PrivateParams(self.params):
            return sample_posterior(
                self.model,
                self.guide,
                self.data,
                method=method,
                draws=draws,
                chains=chains,
                twin=twin,
                dims=dims,
                **self._names,
                **options,
            )


def table_names(table: Any) -> dict[str, Any]:
    """A DataFrame's row ids and column names, as `sample_posterior` takes them."""
    return (
        {"row_ids": list(table.index), "columns": list(table.columns)}
        if isinstance(table, pd.DataFrame)
        else {}
    )


def fit(
    model: Any,
    guide: Any,
    data: Any,
    *,
    init: Any = None,
    max_iter: int = 3000,
    tol: float = 1e-5,
    learning_rate: float = 0.05,
    random_state: RandomState = None,
    progress: bool = False,
) -> FitResult:
    """Maximise `JaakkolaJordanELBO` over the parameters of ``model`` and ``guide``, in place.

    ``init`` is a fitted `OSBM`, `GTM` or `FitResult` whose guide gives the built-in sites their start. Give one
    to a block model: from random memberships it stalls. The fit runs on the device that ``model`` is on.
    """
    if not (isinstance(max_iter, Integral) and max_iter >= 1 and tol >= 0 and learning_rate > 0):
        raise InputError("max_iter and learning_rate must be positive, and tol must not be negative.")
    names, params = table_names(data), ParamStoreDict()
    data = model.prepare(data) if hasattr(model, "prepare") else data
    device = next((buffer.device for buffer in getattr(model, "buffers", list)()), None)
    with seeded(resolve_seed(random_state), device), PrivateParams(params):
        if init is not None:
            _copy_start(init, model, guide, data)
        if hasattr(guide, "initialize"):
            guide.to(device).initialize(model, data)
        ascent = maximize_elbo(
            model, guide, data, max_iter=max_iter, tol=tol, learning_rate=learning_rate, progress=progress
        )
    if tol > 0 and not ascent.converged:
        message = f"The ELBO was still rising after max_iter={max_iter} steps. Raise it."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return FitResult(model, guide, data, np.array(ascent.history), ascent.converged, params, names)


def _copy_start(init: Any, model: Any, guide: Any, data: Any) -> None:
    is_result = isinstance(init, FitResult)
    fitted_model, fitted_guide = (
        getattr(init, name if is_result else f"{name}_", None) for name in ("model", "guide")
    )
    if not any(isinstance(guide, kind) and isinstance(fitted_guide, kind) for kind in (OSBMGuide, GTMGuide)):
        raise InputError("init must be a fitted estimator, or a FitResult, of the same kind as the guide.")
    for setting in ("grid", "basis", "basis_width", "standardize"):
        if getattr(model, setting, None) != getattr(fitted_model, setting, None):
            raise InputError(
                f"The model has {setting}={getattr(model, setting)}, and init has {getattr(fitted_model, setting)}."
            )
    nodes = init.data.nodes if is_result and hasattr(data, "nodes") else getattr(init, "nodes_", None)
    if nodes is not None and list(nodes) != list(data.nodes):
        raise InputError("init was fitted to other nodes, or to the same ones in another order.")
    guide.copy_from(fitted_guide)
