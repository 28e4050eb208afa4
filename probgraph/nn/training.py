"""What both ways of training share: epochs of descent, validation scores, and fitting the maps."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from probgraph.errors import InputError
from probgraph.nn import fused
from probgraph.nn.aggregation import GTMAggregation
from probgraph.nn.batching import Graphs, runs_of_nodes, shuffled_batches
from probgraph.nn.joint_network import Committee, JointNetwork
from probgraph.nn.network import Network
from probgraph.nn.recipe import Recipe
from probgraph.nn.som import SelfOrganizingMap

Forward = Callable[[Graphs, torch.Generator | None], Tensor]
Trained = Network | Committee
NetworkT = TypeVar("NetworkT", Network, JointNetwork)


class Labeled(NamedTuple):
    graphs: Sequence[Graphs]
    targets: Tensor


class Score(NamedTuple):
    loss: float
    accuracy: float

    def rank(self, monitor: str) -> tuple[float, ...]:
        """Higher is better."""
        return (-self.loss,) if monitor == "loss" else (self.accuracy, -self.loss)


@dataclass
class Phase:
    """One phase's curves. ``best_epoch`` counts from 1; it is 0 where the weights from before were kept."""

    name: str
    curves: dict[str, list[float]] = field(default_factory=dict)
    best_epoch: int = 0
    cpu_seconds: float = 0.0
    snapshots: list[int] = field(
        default_factory=list
    )  # the epochs whose weights vote, after training in cycles

    def record(self, loss: float, score: Score) -> None:
        if not math.isfinite(loss + score.loss):
            raise InputError(
                f"The loss is not finite in {self.name}. Lower the rates, or scale the features."
            )
        values = {"training_loss": loss, "validation_loss": score.loss, "validation_accuracy": score.accuracy}
        for name, value in values.items():
            self.curves.setdefault(name, []).append(value)


@contextmanager
def without_denormals() -> Iterator[None]:
    """Adam's moments for unused lattice cells decay into denormal numbers, which many CPUs take slowly."""
    were_flushed = bool(torch.tensor(1e-37, dtype=torch.float32, device="cpu") / 1000 == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(were_flushed)


def in_runs(function: Callable[[Graphs], Tensor], graphs: Sequence[Graphs]) -> Tensor:
    """A function's rows for any number of graphs, without gradients."""
    with torch.no_grad():
        return torch.cat([function(Graphs.join(run)) for run in runs_of_nodes(graphs)])


class FlatAdamW:
    """torch's fused AdamW on one vector, of which the parameters become views.

    With many small parameters, an optimizer's bookkeeping costs more than its arithmetic.
    """

    def __init__(self, parameters: list[nn.Parameter], rate: float, weight_decay: float) -> None:
        self.parameters = parameters
        self.flat = nn.utils.parameters_to_vector(parameters).detach()
        nn.utils.vector_to_parameters(self.flat, parameters)
        self.optimizer = torch.optim.AdamW([self.flat], rate, weight_decay=weight_decay, fused=True)
        self.schedule: Iterator[float] = itertools.repeat(rate)

    def step(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self.parameters)
        self.flat.grad = torch.cat([gradient.reshape(-1) for gradient in gradients])
        self.optimizer.param_groups[0]["lr"] = next(self.schedule)
        self.optimizer.step()


class Trainer(Generic[NetworkT]):
    """Trains ``network`` in place. It sees the training and validation graphs, and nothing else."""

    def __init__(
        self,
        network: NetworkT,
        recipe: Recipe,
        training: Labeled,
        validation: Labeled,
        seed: int,
        class_weights: list[float] | None = None,
        progress: bool = False,
    ) -> None:
        self.network: NetworkT = network
        self.recipe, self.training, self.validation = recipe, training, validation
        device, self.progress = training.targets.device, progress
        self.class_weights = (
            None if class_weights is None else training.graphs[0].summary.new_tensor(class_weights)
        )
        self.choices = torch.Generator("cpu").manual_seed(seed)
        self.noise = torch.Generator(device).manual_seed(seed + 1)
        self.phases: list[Phase] = []

    def run(self) -> tuple[Trained, Score]:
        """Train, and return what predicts, with its validation score."""
        raise NotImplementedError

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """What descent minimises."""
        raise NotImplementedError

    def optimizer(self, parts: list[nn.Module], rate: float) -> FlatAdamW:
        """Freeze all but ``parts``, and return an optimizer for those."""
        self.network.eval().requires_grad_(False)
        parameters = [parameter for part in parts for parameter in part.requires_grad_().parameters()]
        return FlatAdamW(parameters, rate, self.recipe.weight_decay)

    def epoch(self, parts: list[nn.Module], forward: Forward, optimizer: FlatAdamW, data: Labeled) -> float:
        """One pass over ``data``. Returns the mean loss."""
        for part in parts:
            part.train()
        losses = []
        for index in shuffled_batches(len(data.graphs), self.recipe.batch_size, self.choices):
            batch = Graphs.join([data.graphs[i] for i in index.tolist()])
            loss = self.loss(forward(batch, self.noise), data.targets[index])
            optimizer.step(loss)
            losses.append(loss.detach())
        self.network.eval()
        return float(torch.stack(losses).mean())

    def graph_weights(self, targets: Tensor) -> Tensor:
        if self.class_weights is None:
            return self.training.graphs[0].summary.new_ones(len(targets))
        return self.class_weights[targets]

    def score(self, logits: Tensor, targets: Tensor) -> Score:
        weights = self.graph_weights(targets).double()
        accuracy = weights[logits.argmax(1) == targets].sum() / weights.sum()
        return Score(float(cross_entropy(logits, targets, self.class_weights)), 100 * float(accuracy))

    def fit_maps(self, patience: int) -> list[Phase]:
        """Fit each map afresh to the training nodes as the network now embeds them."""
        if not self.network.maps:
            return []
        recipe, phases = self.recipe, []
        training = self._node_sample(self.training.graphs, recipe.map_rows)
        validation = self._node_sample(self.validation.graphs, recipe.map_rows // 4)
        for layer, (lattice, x, held_out) in enumerate(
            zip(self.network.maps, training, validation, strict=True)
        ):
            phase, started = Phase(f"map {layer + 1}"), time.process_time()
            if isinstance(lattice, GTMAggregation):
                scores = lattice.fit(
                    x,
                    held_out if len(held_out) else None,
                    start=recipe.map_start,
                    max_epochs=recipe.epochs,
                    patience=patience,
                    tol=recipe.map_tol,
                    generator=self.choices,
                ).history_
                phase.curves["validation_log_likelihood"] = scores
                phase.best_epoch = scores.index(max(scores)) + 1
            elif isinstance(lattice, SelfOrganizingMap):
                phase.curves["squared_error"] = errors = lattice.fit(x)
                phase.best_epoch = len(errors)
            phase.cpu_seconds = time.process_time() - started
            phases.append(phase)
        return phases

    @torch.no_grad()
    def _node_sample(self, graphs: Sequence[Graphs], size: int) -> Sequence[Tensor]:
        """For each layer, the maps' input at all the nodes, or at ``size`` random ones."""
        n_nodes = sum(len(graph.incoming.counts) for graph in graphs)
        chosen = torch.randperm(n_nodes, generator=self.choices, device="cpu") < size
        parts = []
        for run in runs_of_nodes(graphs):
            x = torch.cat(self.network.embed(Graphs.join(run)), dim=1)
            parts.append(fused.tanh(x[chosen[: len(x)]]))
            chosen = chosen[len(x) :]
        return [x.contiguous() for x in torch.cat(parts).split(self.network.widths, dim=1)]

    def finish(self, phase: Phase, started: float) -> None:
        phase.cpu_seconds = time.process_time() - started
        self.phases.append(phase)
