"""Racing several starts, and repairing the winner."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from probgraph.inference.osbm_pairwise import PairwiseUpdates
from probgraph.inference.osbm_pattern import PatternUpdates
from probgraph.inference.osbm_starts import Start, Starts
from probgraph.inference.osbm_updates import Problem, Updates
from probgraph.models.osbm_edges import edge_statistic
from probgraph.models.osbm_weights import augment

_WARM_UP, _HEAT = 10, 15  # iterations
_HOPE = 30  # iterations at the present pace, and nats
_ROUGH_TOL = 1e-4
_SAME = 3e-4  # ELBOs this close, relatively, count as one optimum
_FLIP_LOSS = 5.0  # nats: about what the prior on W̃ can charge for a complement
_BLUR = 0.2
_SMALL = 2_000  # nodes
_DUPLICATE = 0.9  # Jaccard index


class Run(NamedTuple):
    kind: str
    logits: Tensor
    """Where the run began, after any warm-up."""
    updates: Updates
    confirmed: bool = False
    """Whether another start found the same optimum."""


def begin(problem: Problem, kind: str, memberships: Any) -> Run:
    logits = torch.as_tensor(memberships).to(problem.data.device, torch.float64).logit(1e-12)
    updates = PatternUpdates if problem.bound == "pattern" else PairwiseUpdates
    return Run(kind, logits, updates(problem, logits))


def spare_clusters(memberships: Tensor) -> tuple[list[int], list[int]]:
    """The clusters with no member, and those that repeat an earlier one."""
    members = (memberships > 0.5).float()
    shared = members.T @ members
    sizes = shared.diagonal()
    repeats = (shared >= _DUPLICATE * (sizes[:, None] + sizes - shared)).tril(-1).any(1) & (sizes > 0)
    return (sizes == 0).nonzero()[:, 0].tolist(), repeats.nonzero()[:, 0].tolist()


def least_useful(run: Run) -> int:
    """The cluster that adds least to the logits of the edges."""
    updates = run.updates
    statistic = edge_statistic(augment(updates.factor.mean), updates.data.edges)
    shares = (statistic * updates.layout.to_matrix(updates.mean)).abs()
    return int((shares.sum(0) + shares.sum(1))[:-1].argmin())


def merit(run: Run) -> float:
    """The ELBO, less what empty clusters save on their weights: a fit must not win by leaving them empty."""
    updates, layout = run.updates, run.updates.layout
    used = replace(layout, n_clusters=layout.n_clusters - len(spare_clusters(updates.factor.mean)[0]))
    return updates.elbo + updates.weight_terms() * (layout.size / used.size - 1) * updates.problem.bayes


@dataclass
class Search:
    starts: Starts
    max_iter: int
    tol: float
    advance: Callable[[], None] = lambda: None

    def race(self, problem: Problem, starts: Iterable[Start], agreeing: int = 3) -> Run:
        """Give each start a short heat, and finish the best two. Stops once enough starts agree on the best."""
        leaders: list[Run] = []
        merits: list[float] = []
        for start in starts:
            run = self.heat(problem, start, leaders[0].updates.elbo if leaders else -np.inf)
            merits.append(merit(run))
            leaders = sorted([*leaders, run], key=merit, reverse=True)[:2]
            level = [value >= max(merits) - _SAME * abs(value) for value in merits]
            if sum(level) >= agreeing:
                break
        is_behind = merit(leaders[-1]) < max(merits) - 0.01 * abs(max(merits))
        if sum(level) > 1 or is_behind or self.starts.is_large:
            del leaders[1:]  # the runner-up is the same solution, too far behind, or too costly
        return max(map(self.finish, leaders), key=merit)._replace(confirmed=sum(level) > 1)

    def heat(self, problem: Problem, start: Start, to_beat: float) -> Run:
        """A few iterations, cut short once their pace leaves no hope of reaching the ELBO ``to_beat``."""
        memberships: Any = start.memberships()
        if start.diagonal_first and not problem.layout.assortative:
            diagonal = replace(problem, layout=replace(problem.layout, assortative=True))
            warm = begin(diagonal, start.kind, memberships).updates
            warm.run(_WARM_UP, 10 * _ROUGH_TOL, self.advance)
            memberships = warm.factor.mean
        run = begin(problem, start.kind, memberships)
        history = run.updates.history
        for length in range(1, min(_HEAT, self.max_iter) + 1):
            run.updates.run(length, max(self.tol, _ROUGH_TOL), self.advance)
            if length > 2 and to_beat - history[-1] > _HOPE * (history[-1] - history[-2]) + _HOPE:
                break
        return run

    def finish(self, run: Run) -> Run:
        run.updates.run(self.max_iter, self.tol, self.advance)
        return run

    def refill(self, run: Run) -> Run:
        """Seed spare clusters anew from the edges left unexplained, for as long as that helps.

        Spare are the empty and the repeated ones or, in a small graph's unconfirmed fit, the least useful.
        """
        for _ in range(5):
            memberships, problem = run.updates.factor.mean, run.updates.problem
            spare = [cluster for kind in spare_clusters(memberships) for cluster in kind]
            if not spare and (run.confirmed or self.starts.is_large):
                break
            spare = spare or [least_useful(run)]
            seeded = memberships.cpu().numpy().copy()
            seeded[:, spare] = self.unexplained_groups(run, len(spare))
            trial = self.heat(problem, Start(run.kind, partial(np.asarray, seeded)), run.updates.elbo)
            if merit(trial) <= merit(run) + _SAME * abs(merit(run)):
                break
            run = self.finish(trial)
        return run

    def unexplained_groups(self, run: Run, count: int) -> np.ndarray:
        """Groups (N, count) that link among themselves by edges to which the fit gives a low probability."""
        updates = run.updates
        data, first = updates.data, augment(updates.factor.mean)
        sent = first @ updates.layout.to_matrix(updates.mean)
        logits = torch.cat([(sent[i] * first[j]).sum(1) for i, j in data.edges.split(100_000, dim=1)])
        surprise = (updates.mean[-1] - logits).sigmoid().clamp(min=1e-6)
        rows = tuple(data.edges.cpu().numpy().astype(np.int32))
        matrix = sparse.csr_array((surprise.float().cpu().numpy(), rows), shape=(data.n, data.n))
        return self.starts.groups_in(matrix + matrix.T, count)

    def shake(self, run: Run) -> Run:
        """Restart from blurred memberships, which frees a few nodes that hold each other in a wrong cluster."""
        memberships = run.updates.factor.mean
        trial = begin(run.updates.problem, run.kind, memberships.lerp(memberships.mean(0), _BLUR))
        return trial if merit(self.finish(trial)) > merit(run) + _ROUGH_TOL * abs(merit(run)) else run

    def prefer_smaller_sides(self, run: Run) -> Run:
        """With a full W̃ a cluster and its complement have one likelihood. Report the smaller of the two."""
        memberships = run.updates.factor.mean
        large = memberships.mean(0) > 0.5
        if run.updates.layout.assortative or not large.any():
            return run
        flipped = self.finish(
            begin(run.updates.problem, run.kind, torch.where(large, 1 - memberships, memberships))
        )
        allowance = max(_FLIP_LOSS * int(large.sum()), _ROUGH_TOL * abs(run.updates.elbo))
        return flipped if flipped.updates.elbo > run.updates.elbo - allowance else run

    def best(self, problem: Problem, kind: str, rounds: int) -> Run:
        """The whole search at a given number of clusters."""
        layout = problem.layout
        if layout.n_clusters == 0:
            return self.finish(begin(problem, "none", np.zeros((problem.data.n, 0))))
        starts = self.starts.of_kind(kind, layout.n_clusters, layout.assortative, rounds)
        # Two starts rarely agree by chance on thousands of nodes; a large graph's few starts all run.
        agreeing = (3 if problem.data.n < _SMALL or self.starts.is_large else 2) * rounds
        run = self.refill(self.race(problem, starts, agreeing))
        if problem.data.n < _SMALL and problem.bound == "pattern":
            run = self.shake(run)
        return self.prefer_smaller_sides(run)

    def agreed(self, problem: Problem, known: Run | None) -> Run | None:
        """The best optimum if two starts find it, of which a ``known`` run may be one."""
        starts = list(self.starts.of_kind("all", problem.layout.n_clusters, problem.layout.assortative))[:4]
        if known is not None:
            starts.insert(0, Start(known.kind, partial(np.asarray, known.updates.factor.mean.cpu())))
        run = replace(self, max_iter=_WARM_UP).race(replace(problem, bound="pattern"), starts, agreeing=2)
        return self.finish(run) if run.confirmed else None
