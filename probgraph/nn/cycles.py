"""End-to-end training in cycles: refit the maps, descend with the maps following, and keep the result as a voter."""

import copy
import math
import time
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from probgraph.nn.aggregation import GTMAggregation
from probgraph.nn.joint_network import Committee, JointNetwork
from probgraph.nn.training import Phase, Score, Trainer, in_runs, without_denormals
from probgraph.progress import progress_bar

_WARM_UP = 0.1
_MAP_PATIENCE = 2
# The prior's weight, in validation graphs. It keeps the shares near equal where those are few.
_PRIOR_GRAPHS = 5
_SHARE_STEPS = 200


def cycle_ends(epochs: int, cycles: int) -> list[int]:
    """The last epoch of each cycle. Each is twice as long as the one before, as far as whole epochs allow."""
    return sorted({-(-epochs * (2**cycle - 1) // (2**cycles - 1)) for cycle in range(1, cycles + 1)})


def rates(peak: float, n_steps: int) -> Iterator[float]:
    """Straight up to the peak, and straight down to nothing."""
    for step in range(n_steps):
        done = (step + 0.5) / n_steps
        yield peak * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))


def mixture_shares(log_likelihoods: Tensor, weights: Tensor) -> Tensor:
    """The shares of (voters, graphs) that maximise the weighted likelihood under a Dirichlet prior, by EM."""
    weights, n_voters = weights / weights.mean(), len(log_likelihoods)
    shares = log_likelihoods.new_full((n_voters,), 1 / n_voters)
    for _ in range(_SHARE_STEPS):
        counts = (log_likelihoods + shares.log()[:, None]).softmax(0) @ weights + _PRIOR_GRAPHS / n_voters
        shares = counts / counts.sum()
    return shares


class CycleTrainer(Trainer[JointNetwork]):
    @without_denormals()
    @torch.enable_grad()
    def run(self) -> tuple[Committee, Score]:
        recipe, phase, started = self.recipe, Phase("training"), time.process_time()
        members, votes, best = [], [], Score(math.inf, -math.inf)
        improved_at = 0
        with progress_bar("Training", recipe.epochs, self.progress) as advance:
            for start, end in pairwise([0, *cycle_ends(recipe.epochs, recipe.cycles)]):
                for _ in self._cycle(end - start, phase):
                    advance()
                members.append(copy.deepcopy(self.network).requires_grad_(False))
                votes.append(self._validation_votes())
                committee, score = self._convene(members, torch.stack(votes))
                phase.snapshots.append(end)
                if score.rank(recipe.monitor) > best.rank(recipe.monitor):
                    best, improved_at = score, end
                elif end - improved_at >= recipe.patience:
                    break
        phase.best_epoch = phase.snapshots[-1]
        self.finish(phase, started)
        return committee, score

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean over the heads. Classes are weighed by graph, or smoothing would favour the rare ones."""
        losses = cross_entropy(
            logits.permute(1, 2, 0),
            targets[:, None].expand(-1, len(logits)),
            reduction="none",
            label_smoothing=self.recipe.smoothing,
        )
        weights = self.graph_weights(targets)
        return losses.mean(1) @ weights / weights.sum()

    def _cycle(self, epochs: int, phase: Phase) -> Iterator[None]:
        network, recipe = self.network, self.recipe
        optimizer = self.optimizer([network], recipe.rate)
        optimizer.schedule = rates(
            recipe.rate, epochs * math.ceil(len(self.training.graphs) / recipe.batch_size)
        )
        self.fit_maps(_MAP_PATIENCE)
        for lattice in network.maps:
            if isinstance(lattice, GTMAggregation):
                lattice.running_counts.zero_()  # those rows had no dropout; running EM starts without them
        for _ in range(epochs):
            loss = self.epoch([network], network, optimizer, self.training)
            phase.record(loss, self.score(self._validation_votes()[-1], self.validation.targets))
            yield

    def _validation_votes(self) -> Tensor:
        """Log probabilities, (votes, graphs, classes)."""
        logits = in_runs(lambda graphs: self.network(graphs).transpose(0, 1), self.validation.graphs)
        return logits.transpose(0, 1).log_softmax(-1)

    def _convene(self, members: list[JointNetwork], votes: Tensor) -> tuple[Committee, Score]:
        committee, targets = Committee(members).eval(), self.validation.targets
        of_truth = votes.flatten(0, 1).take_along_dim(targets[None, :, None], dim=2)[..., 0]
        committee.shares.view(-1).copy_(mixture_shares(of_truth, self.graph_weights(targets)))
        return committee, self.score(committee.mix(votes), targets)
