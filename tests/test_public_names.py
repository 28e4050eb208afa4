"""Every name here is a promise for good. Adding one is a decision; removing one breaks users."""

import pkgutil
from importlib import import_module
from pathlib import Path

import pytest

import probgraph

MODULES = {
    "probgraph": "GTM GTMClassifier GTMRegressor GraphClassifier InputError OSBM load read_graph",
    "probgraph.diagnostics": "Diagnosis diagnose",
    "probgraph.experiments": "FoldsFailed Run compare_runs cross_validate load_run read_collection",
    "probgraph.inference": "FitResult JaakkolaJordanELBO fit",
    "probgraph.metrics": "best_match_f1 bit_error overlapping_nmi",
    "probgraph.models": "GTMGuide GTMModel NormalFactor OSBMGuide OSBMModel PerPattern WeightedRows "
    "planted_graph planted_weights",
    "probgraph.models.twins": "GTMTwin OSBMTwin",
    "probgraph.nn": "GTMAggregation",
    "probgraph.plots.communities": "plot_adjacency plot_evidence plot_network plot_overlaps plot_weights",
    "probgraph.plots.maps": "plot_density plot_features plot_landscape plot_magnification plot_means "
    "plot_modes plot_posterior",
}
MEMBERS = {
    "GTM": "centers_ fit impute inverse_transform lattice_ magnification occupancy partial_fit position_std "
    "precision_ predict predict_proba regularization_ sample sample_posterior save score score_samples search "
    "transform",
    "GTMClassifier": "fit from_map in_domain n_iter_ predict predict_proba save",
    "GTMRegressor": "fit from_map in_domain n_iter_ predict save",
    "GraphClassifier": "explain fit lattice_activity novelty predict predict_proba save transform",
    "OSBM": "fit missing_links predict_proba sample sample_posterior save to_frame to_networkx",
}


def test_modules_export_exactly_these_names():
    found = pkgutil.walk_packages([str(Path(probgraph.__file__).parent)], "probgraph.")
    modules = [probgraph, *(import_module(module.name) for module in found)]
    exported = {module.__name__: set(module.__all__) for module in modules if hasattr(module, "__all__")}
    assert exported == {module: set(names.split()) for module, names in MODULES.items()}
    assert all(hasattr(import_module(module), name) for module, names in exported.items() for name in names)


@pytest.mark.parametrize("estimator", MEMBERS)
def test_estimators_have_exactly_these_members(estimator):
    own = [cls for cls in getattr(probgraph, estimator).__mro__ if cls.__module__.startswith("probgraph")]
    names = {name for cls in own for name in vars(cls) if not name.startswith("_")}
    assert {name for name in names if not name.endswith("_request")} == set(MEMBERS[estimator].split())
