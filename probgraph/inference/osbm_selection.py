"""Choosing the number of clusters by an estimate of the evidence."""

from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from probgraph.inference.osbm_pattern import PatternUpdates
from probgraph.inference.osbm_search import Run, Search, begin, least_useful, spare_clusters
from probgraph.inference.osbm_starts import Start
from probgraph.inference.osbm_updates import Problem
from probgraph.models.osbm_candidates import LISTED_CLUSTERS

_PATIENCE = 2
_CLEAR_GAIN = 1.0  # nats that a larger model must win by


class Selection(NamedTuple):
    run: Run
    evidence: dict[int, float]
    """The best estimate of the log evidence at each number of clusters."""
    pruned: dict[str, int]
    """How many empty, duplicate and needless clusters the chosen fit lost."""


def select_clusters(search: Search, problem: Problem, kind: str, rounds: int, limit: int) -> Selection:
    """Add clusters until the evidence has twice failed to rise, then remove the least useful while it rises.

    The estimate comes from the pattern bound with Bayesian factors, whatever the final fit is to use.
    """
    problem = replace(problem, bound="pattern", bayes=True)
    rough = replace(search, max_iter=min(search.max_iter, 40), tol=max(search.tol, 1e-4))
    best = latest = rough.best(problem.with_clusters(0), kind, rounds)
    evidence, pruned, failures = {0: _evidence(best)}, {"empty": 0, "duplicate": 0, "needless": 0}, 0

    def is_better(run: Run, margin: float) -> bool:
        size, value = run.updates.layout.n_clusters, _evidence(run)
        evidence[size] = max(value, evidence.get(size, value))
        return value > _evidence(best) + margin

    for size in _sizes(limit):
        larger = _grow(rough, problem.with_clusters(size), latest, kind, rounds)
        is_better(larger, 0)
        latest, removed = _prune(rough, larger)
        grew = latest.updates.layout.n_clusters > best.updates.layout.n_clusters
        if is_better(latest, _CLEAR_GAIN):
            best, pruned, failures = latest, {**pruned, **removed}, 0 if grew else failures + 1
        else:
            failures += 1
        if failures >= _PATIENCE + (size <= 3):
            break
    while best.updates.layout.n_clusters > 0:
        smaller = _without(rough, best, [least_useful(best)])
        if not is_better(smaller, -_CLEAR_GAIN):
            break
        best, pruned["needless"] = smaller, pruned["needless"] + 1
    best, removed = _prune(search, search.prefer_smaller_sides(search.finish(best)))
    is_better(best, 0)
    pruned.update({cause: pruned[cause] + count for cause, count in removed.items()})
    return Selection(best, dict(sorted(evidence.items())), pruned)


def _evidence(run: Run) -> float:
    assert isinstance(run.updates, PatternUpdates)
    return run.updates.log_evidence()


def _sizes(limit: int) -> list[int]:
    """Every number up to eight, then steps of a quarter."""
    sizes = [0]
    while sizes[-1] < limit:
        sizes.append(min(limit, sizes[-1] + max(1, sizes[-1] // 4)))
    return sizes[1:]


def _grow(search: Search, problem: Problem, smaller: Run, kind: str, rounds: int) -> Run:
    """Fresh starts race the smaller fit, enlarged by groups of the edges that it leaves unexplained."""
    layout, kept = problem.layout, smaller.updates.factor.mean.cpu().numpy()
    fresh = search.starts.of_kind(kind, layout.n_clusters, layout.assortative, rounds)
    starts = list(fresh if layout.n_clusters <= LISTED_CLUSTERS else islice(fresh, rounds))
    if kept.shape[1]:
        added = search.unexplained_groups(smaller, layout.n_clusters - kept.shape[1])
        starts.insert(1, Start(smaller.kind, partial(np.hstack, [kept, added])))
    return search.race(problem, starts, agreeing=3 * rounds)


def _prune(search: Search, run: Run) -> tuple[Run, dict[str, int]]:
    removed = {"empty": 0, "duplicate": 0}
    while True:
        empty, duplicate = spare_clusters(run.updates.factor.mean)
        if not empty and not duplicate:
            return run, removed
        removed = {"empty": removed["empty"] + len(empty), "duplicate": removed["duplicate"] + len(duplicate)}
        run = _without(search, run, empty + duplicate)


def _without(search: Search, run: Run, clusters: list[int]) -> Run:
    kept = [q for q in range(run.updates.layout.n_clusters) if q not in clusters]
    problem = run.updates.problem.with_clusters(len(kept))
    return search.finish(begin(problem, run.kind, run.updates.factor.mean[:, kept]))
