"""Turning diagnostics into plain findings, each with what to do next."""

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr

from probgraph.diagnostics.checks import Check, Histogram, check_graph, check_table
from probgraph.errors import InputError
from probgraph.inference.arviz_compat import convergence, group
from probgraph.inference.extension import FitResult, PrivateParams
from probgraph.runtime import RandomState, resolve_seed, seeded

MAX_R_HAT = 1.05
MIN_ESS = 100
MAX_PARETO_K = 0.7


class Finding(NamedTuple):
    topic: str
    passed: bool
    text: str
    advice: str = ""


@dataclass(frozen=True, eq=False)
class Diagnosis:
    findings: list[Finding]
    intervals: pd.DataFrame = field(repr=False)
    """Mean, sd, 5% and 95% points, R-hat and ESS of every free continuous value."""
    checks: list[Check] = field(repr=False)
    histograms: list[Histogram] = field(repr=False)
    history: np.ndarray = field(repr=False)
    facts: dict[str, Any] = field(repr=False)

    @property
    def passed(self) -> bool:
        return all(finding.passed for finding in self.findings)

    @property
    def verdict(self) -> str:
        failed = {finding.topic for finding in self.findings if not finding.passed}
        if not failed:
            return "No problem found: the fit converged, and data drawn from it look like the real data."
        sentences = []
        if "Predictive checks" in failed:
            sentences.append("The model misses structure in the data.")
        if "Optimisation" in failed:
            sentences.append("The fit had not converged.")
        if failed - {"Predictive checks", "Optimisation"}:
            sentences.append("The intervals cannot be trusted yet.")
        return " ".join(sentences)

    def write_html(self, path: str | os.PathLike[str], title: str = "Diagnostics") -> None:
        """One page, with its pictures inside it."""
        from probgraph.diagnostics.report import write_report

        write_report(self, path, title)


def diagnose(fitted: Any, posterior: Any, random_state: RandomState = 0) -> Diagnosis:
    """Judge a fitted `OSBM`, `GTM` or `FitResult` by what its ``sample_posterior`` returned."""
    if not isinstance(fitted, FitResult):
        data = getattr(fitted, "data_", None)
        fitted = FitResult(fitted.model_, fitted.guide_, data, fitted.history_, fitted.converged_)
    draws, observed = group(posterior, "posterior"), group(posterior, "observed_data")
    if draws.sizes["chain"] < 2 or draws.sizes["draw"] < 50:
        raise InputError("Diagnostics need at least 2 chains of 50 draws.")
    is_graph = "memberships" in draws
    device = next(fitted.model.buffers()).device
    with seeded(resolve_seed(random_state), device), torch.no_grad(), PrivateParams(fitted.params):
        if is_graph:
            checks, histograms = check_graph(fitted.model, fitted.data, draws)
        else:
            checks, histograms = check_table(
                fitted.model, draws, group(posterior, "posterior_predictive"), observed
            )
    intervals = _intervals(draws, fitted.model.layout if is_graph else None)
    facts = {**draws.attrs, **observed.attrs, "chains": draws.sizes["chain"], "draws": draws.sizes["draw"]}
    facts["unit"] = "pairs" if is_graph else "rows"
    if facts["method"] == "mcmc":
        facts["divergences"] = int(group(posterior, "sample_stats")["diverging"].sum())
    findings = [
        _optimisation(fitted.converged, len(fitted.history)),
        *(
            _sampler(intervals, facts["divergences"])
            if "divergences" in facts
            else [_importance(facts, is_graph)]
        ),
        _predictive(checks, is_graph),
    ]
    return Diagnosis(findings, intervals, checks, histograms, np.asarray(fitted.history), facts)


def _intervals(draws: xr.Dataset, layout: Any) -> pd.DataFrame:
    names, columns = [], []
    for name, values in draws.drop_vars("memberships", errors="ignore").items():
        cells = list(np.ndindex(values.shape[2:]))
        if name == "weights" and layout is not None:
            cells = [tuple(cell) for cell in layout.entries.T.tolist()]
        labels, array = [values[dim].to_numpy() for dim in values.dims[2:]], values.to_numpy()
        for cell in cells:
            where = ", ".join(str(label[index]) for label, index in zip(labels, cell, strict=True))
            names.append(f"{name}[{where}]" if cell else str(name))
            columns.append(array[(..., *cell)])
    stacked = np.stack(columns, axis=-1)
    low, high = np.quantile(stacked, [0.05, 0.95], axis=(0, 1))
    summary = {"mean": stacked.mean((0, 1)), "sd": stacked.std((0, 1)), "5%": low, "95%": high}
    return pd.DataFrame(summary | convergence(stacked), index=names)


def _optimisation(converged: bool, n_steps: int) -> Finding:
    if converged:
        return Finding("Optimisation", True, f"The objective levelled off after {n_steps} iterations.")
    text = f"The objective had not levelled off when the fit stopped, after {n_steps} iterations."
    return Finding("Optimisation", False, text, "Fit again with more iterations.")


def _sampler(intervals: pd.DataFrame, divergences: int) -> list[Finding]:
    r_hat, ess = intervals["r_hat"].fillna(np.inf), intervals["ess"].fillna(0)  # NaN: a chain never moved
    findings = [
        Finding(
            "R-hat",
            bool(r_hat.max() <= MAX_R_HAT),
            f"The largest R-hat is {r_hat.max():.3f}, for {r_hat.idxmax()}. Chains that agree stay under {MAX_R_HAT}.",
            "Take more draws. If it stays high, the chains are in different modes: try a smaller model.",
        ),
        Finding(
            "Effective draws",
            bool(ess.min() >= MIN_ESS),
            f"The fewest are {ess.min():.0f}, for {ess.idxmin()}. An interval needs at least {MIN_ESS}.",
            "Take more draws.",
        ),
        Finding(
            "Divergences",
            divergences == 0,
            f"Divergent transitions: {divergences}.",
            "The sampler could not follow part of the posterior. Try tighter priors or a smaller model.",
        ),
    ]
    return [finding._replace(advice="") if finding.passed else finding for finding in findings]


def _importance(facts: dict[str, Any], is_graph: bool) -> Finding:
    passed = bool(facts["pareto_k"] <= MAX_PARETO_K)
    text = (
        f"k-hat is {facts['pareto_k']:.2f} for the {facts['pareto_k_of']}. Above {MAX_PARETO_K}, the variational "
        "posterior is too narrow or misplaced."
    )
    rerun = "probgraph diagnose RUN_DIR --method mcmc --overwrite"
    if not passed:
        return Finding("Pareto k-hat", False, text, f"Take the intervals from MCMC instead: {rerun}")
    advice = (
        "" if is_graph else f"The weights' variational intervals are too narrow. If you need them: {rerun}"
    )
    return Finding("Pareto k-hat", True, text, advice)


def _predictive(checks: list[Check], is_graph: bool) -> Finding:
    failed = [check for check in checks if check.failed]
    if not failed:
        return Finding("Predictive checks", True, f"Data drawn from the fit pass all {len(checks)} checks.")
    text = " ".join(
        f"The {check.name} is {plain_number(check.observed.mean())}, where the model expects about "
        f"{plain_number(check.replicated.mean())}."
        for check in failed
    )
    if is_graph:
        advice = (
            "Fit again with more clusters, or with --clusters auto. If the degrees still differ, extend the model "
            "with sender and receiver effects. Until then, read the clusters as a rough summary."
        )
    else:
        advice = (
            "Fit again with more nodes and bases, or with --search. If the far distances still differ, look for "
            "outliers or extend the model with Student-t noise. The map remains a picture, but its density is rough."
        )
    return Finding("Predictive checks", False, text, advice)


def plain_number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
