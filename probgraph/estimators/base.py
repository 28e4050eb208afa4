"""What every estimator shares: saving and loading."""

import os
from inspect import signature
from numbers import Integral
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

import probgraph
from probgraph.errors import InputError
from probgraph.files.archive import read_archive, write_archive

_SAVED_KINDS = ("GTM", "GTMClassifier", "GTMRegressor", "OSBM", "GraphClassifier")


class Estimator(BaseEstimator):
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator to one file, which `probgraph.load` opens on any device."""
        check_is_fitted(self)
        settings = self.get_params(deep=False)
        del settings["device"]
        if not isinstance(settings["random_state"], Integral):
            settings["random_state"] = None
        # A subclass is saved as the class that `load` can build, without its own settings.
        kind = next(cls for cls in type(self).__mro__ if cls.__name__ in _SAVED_KINDS)
        settings = {name: settings[name] for name in signature(kind).parameters if name in settings}
        write_archive(path, {"kind": kind.__name__, "settings": settings, "state": self._export_state()})

    def _export_state(self) -> dict[str, Any]:
        """Everything that `fit` learnt, in the types that `write_archive` takes."""
        raise NotImplementedError

    def _restore_state(self, state: dict[str, Any]) -> None:
        """Become fitted, on ``self.device``, from what `_export_state` returned."""
        raise NotImplementedError


def load(path: str | os.PathLike[str], device: str = "auto") -> Any:
    """Open an estimator written by its ``save`` method."""
    saved = read_archive(path)
    if saved.get("kind") not in _SAVED_KINDS:
        raise InputError(f"{path} does not hold a probgraph estimator.")
    try:
        estimator = getattr(probgraph, saved["kind"])(**saved["settings"], device=device)
        estimator._restore_state(saved["state"])
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or a newer probgraph saved it: {error!r}.") from error
    return estimator
