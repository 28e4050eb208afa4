"""The loops that fit a GTM: over all rows at once, and incrementally over batches."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import torch

from probgraph.errors import InputError
from probgraph.inference.gtm_rows import RowSource
from probgraph.inference.gtm_statistics import Statistics
from probgraph.inference.gtm_updates import MapState, MapUpdates
from probgraph.progress import progress_bar

# Stepwise EM converges for exponents in (0.5, 1]; the lower, the sooner stale statistics fade.
_FORGETTING = 0.6


class MapFit(NamedTuple):
    state: MapState
    history: list[float]
    converged: bool


class BatchFit(NamedTuple):
    state: MapState
    history: list[float]
    converged: bool
    statistics: Statistics
    """Of all rows, at ``state``."""


def fit_batch(
    updates: MapUpdates,
    source: RowSource,
    start: MapState,
    *,
    max_iter: int,
    tol: float,
    momentum: bool = True,
    progress: bool = False,
) -> BatchFit:
    """Iterate until the objective gains less than ``tol`` nats a row. ``history`` holds it, and never falls.

    EM creeps along in one direction for long stretches. With ``momentum`` each step also repeats part of the
    last, and a step that would lower the objective is replaced by the plain one.
    """
    state = previous = start
    statistics = updates.statistics(state, source)
    history: list[float] = []
    streak = 0
    with progress_bar("Fitting the map", max_iter, progress) as advance:
        for _ in range(max_iter):
            state = plain = updates.maximize(state, statistics)
            inertia = max(streak - 1, 0) / (streak + 2) if momentum else 0
            if inertia:
                state = replace(plain, weights=plain.weights + inertia * (plain.weights - previous.weights))
            statistics = updates.statistics(state, source)
            objective = updates.objective(state, statistics)
            previous, streak = plain, streak + 1
            if inertia and not objective >= history[-1]:
                state, streak = plain, 1
                statistics = updates.statistics(state, source)
                objective = updates.objective(state, statistics)
            history.append(objective)
            advance()
            # Two steps, since the one that follows a restart of the momentum is always short.
            if tol > 0 and len(history) > 2 and objective - history[-3] < 2 * tol * statistics.rows:
                return BatchFit(state, history, True, statistics)
    return BatchFit(state, history, False, statistics)


class IncrementalEM:
    """An M-step after every batch, from running statistics (Neal and Hinton's incremental EM)."""

    def __init__(self, updates: MapUpdates, state: MapState, total: Statistics | None = None) -> None:
        self.updates, self.state, self.total = updates, state, total
        self.batches: dict[Hashable, Statistics] = {}

    def step(self, batch: RowSource, key: Hashable | None = None) -> Statistics:
        """Learn from ``batch``, and return its statistics at the state from before.

        A batch with a ``key`` replaces what the same key gave earlier, so repeated passes reach a fixed point
        of batch EM. A batch without one counts as new rows, and older statistics fade in its favour.
        """
        fresh = self.updates.statistics(self.state, batch)
        if not (fresh.log_sums + fresh.squares).isfinite():
            raise InputError("The batch holds values that are infinite, or far too large for this map.")
        if self.total is None:
            self.total = fresh
        elif key is None:
            rows = self.total.rows + fresh.rows
            share = (fresh.rows / rows) ** _FORGETTING
            self.total = self.total * ((1 - share) * rows / self.total.rows) + fresh * (
                share * rows / fresh.rows
            )
        else:
            self.total += fresh + self.batches[key] * -1 if key in self.batches else fresh
        if key is not None:
            self.batches[key] = fresh
        self.state = self.updates.maximize(self.state, self.total)
        return fresh


def fit_incremental(
    updates: MapUpdates,
    source: RowSource,
    start: MapState,
    *,
    validation: RowSource | None = None,
    max_epochs: int = 100,
    patience: int = 3,
    tol: float = 1e-3,
    n_batches: int = 8,
    generator: torch.Generator | None = None,
) -> MapFit:
    """Passes of incremental EM over fixed random batches. Returns the state with the best score.

    The score, kept in ``history``, is the mean log likelihood of the ``validation`` rows, or else that of the
    batches as they were met. The fit stops after ``patience`` epochs without a gain of ``tol``.
    """
    # An M-step costs about as much as an E-step over two thousand rows.
    n_batches = min(n_batches, max(len(source) // 4096, 1))
    batches = [
        part.sort().values
        for part in torch.randperm(len(source), generator=generator, device="cpu").chunk(n_batches)
    ]
    em = IncrementalEM(updates, start)
    best_state, best, mark, waited = start, -math.inf, -math.inf, 0
    history: list[float] = []
    for _ in range(max_epochs):
        score = rows = 0.0
        for key, index in enumerate(batches):
            before = em.state
            statistics = em.step(source.take(index.numpy()), key)
            score, rows = score + updates.log_likelihood(before, statistics), rows + float(statistics.rows)
        if validation is not None:
            statistics = updates.statistics(em.state, validation)
            score, rows = updates.log_likelihood(em.state, statistics), float(statistics.rows)
        history.append(score / rows)
        if history[-1] > best:
            best_state, best = em.state, history[-1]
        mark, waited = (best, 0) if best > mark + tol else (mark, waited + 1)
        if waited >= patience:
            return MapFit(best_state, history, True)
    return MapFit(best_state, history, False)
