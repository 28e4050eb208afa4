"""Posterior draws from a fitted estimator."""

from typing import Any

from sklearn.utils.validation import check_is_fitted

from probgraph.runtime import RandomState


class PosteriorMixin:
    """For estimators that hold their fit in ``model_`` and ``guide_``."""

    model_: Any
    guide_: Any
    progress: bool
    random_state: RandomState

    def sample_posterior(
        self,
        data: Any,
        method: str = "vi",
        draws: int = 1000,
        chains: int = 2,
        *,
        warmup: int = 500,
        max_observations: int = 10_000,
        random_state: RandomState = None,
        progress: bool | None = None,
    ) -> Any:
        """Draw from the posterior given ``data``, the graph or table that was fitted.

        ``"vi"`` gives independent draws from the variational fit. They always pass R-hat, so judge them by
        ``posterior.attrs["pareto_k"]`` or against ``"mcmc"``, whose chains start from the fit, dispersed, and
        discard ``warmup`` steps. The result is the installed ArviZ's own container. Its log-likelihood and
        replicates cover a fixed random subset of at most ``max_observations`` pairs or rows, and of twice as many
        table cells. ``random_state`` and ``progress`` default to the estimator's.
        """
        from probgraph.inference.posterior import sample_posterior

        check_is_fitted(self)
        prepared, names = self._fitted_data(data)
        return sample_posterior(
            self.model_,
            self.guide_,
            prepared,
            method=method,
            draws=draws,
            chains=chains,
            warmup=warmup,
            max_observations=max_observations,
            random_state=self.random_state if random_state is None else random_state,
            progress=self.progress if progress is None else progress,
            **names,
        )

    def _fitted_data(self, data: Any) -> tuple[Any, dict[str, Any]]:
        """``data`` as ``model_`` takes it, and any ``row_ids`` and ``columns``. Refuses other data."""
        return self.model_.prepare(data), {}
