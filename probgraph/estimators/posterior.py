"""Posterior draws from a fitted estimator."""


class PosteriorMixin:
    """For estimators that hold their fit in ``model_`` and ``guide_``."""
