"""The paper's four phases: pre-training, the maps, the readout, and fine-tuning."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from probgraph.errors import InputError
from probgraph.nn import fused
from probgraph.nn.aggregation import GTMAggregation
from probgraph.nn.batching import Graphs, runs_of_nodes, shuffled_batches, with_activations
from probgraph.nn.network import Network
from probgraph.nn.recipe import Recipe
from probgraph.nn.som import SelfOrganizingMap
from probgraph.progress import progress_bar
from probgraph.runtime import seeded

Forward = Callable[[Graphs, torch.Generator | None], Tensor]

# Frozen activations are kept up to this many stored values, and recomputed for each batch beyond.
_KEPT_VALUES = 2**28
# Only the first weights come from torch's global generator, so fits in several threads stay reproducible.
_GLOBAL_GENERATOR = threading.Lock()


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

    def record(self, **values: float) -> None:
        for name, value in values.items():
            self.curves.setdefault(name, []).append(value)


def build_network(model: str, recipe: Recipe, in_channels: int, n_classes: int, seed: int) -> Network:
    with _GLOBAL_GENERATOR, seeded(seed), torch.device("cpu"):
        return Network(model, recipe, in_channels, n_classes).float()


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

    def step(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self.parameters)
        self.flat.grad = torch.cat([gradient.reshape(-1) for gradient in gradients])
        self.optimizer.step()


class Trainer:
    """Trains ``network`` in place. It sees the training and validation graphs, and nothing else."""

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        training: Labeled,
        validation: Labeled,
        seed: int,
        class_weights: list[float] | None = None,
        progress: bool = False,
    ) -> None:
        self.network, self.recipe, self.training, self.validation = network, recipe, training, validation
        device, self.progress = training.targets.device, progress
        self.class_weights = (
            None if class_weights is None else training.graphs[0].summary.new_tensor(class_weights)
        )
        self.choices = torch.Generator("cpu").manual_seed(seed)
        self.noise = torch.Generator(device).manual_seed(seed + 1)
        self.phases: list[Phase] = []

    @without_denormals()
    @torch.enable_grad()
    def run(self) -> Score:
        """Run every phase, and return the validation score of the weights that were kept."""
        network, recipe = self.network, self.recipe
        if network.pretraining_head is None:
            return self.descend("training", [network], network, recipe.pretrain_rate)
        parts = [network.encoder, network.pretraining_head]
        self.descend("pretraining", parts, network.pretraining_logits, recipe.pretrain_rate)
        network.pretraining_head = None
        self.fit_maps()
        data = self.frozen(self.training), self.frozen(self.validation)
        score = self.descend("readout", [network.readouts, network.head], network, recipe.readout_rate, data)
        del data
        return self.descend("finetuning", [network], network, recipe.finetune_rate, rival=score)

    def descend(
        self,
        name: str,
        parts: list[nn.Module],
        forward: Forward,
        rate: float,
        data: tuple[Labeled, Labeled] | None = None,
        rival: Score | None = None,
    ) -> Score:
        """Train ``parts`` until validation stalls, and keep the best epoch, unless the ``rival`` start beats it."""
        training, validation = data or (self.training, self.validation)
        phase, started, monitor = Phase(name), time.process_time(), self.recipe.monitor
        start = self._snapshot()
        best, best_weights = Score(math.inf, -math.inf), start
        optimizer = self.optimizer(parts, rate)
        with progress_bar(name.capitalize(), None, self.progress) as advance:
            for epoch in range(1, self.recipe.epochs + 1):
                loss = self.epoch(parts, forward, optimizer, training)
                score = self.evaluate(forward, validation)
                if not math.isfinite(loss + score.loss):
                    raise InputError(
                        f"The loss is not finite in {name}. Lower the rates, or scale the features."
                    )
                phase.record(
                    training_loss=loss, validation_loss=score.loss, validation_accuracy=score.accuracy
                )
                advance()
                if score.rank(monitor) > best.rank(monitor):
                    best, best_weights, phase.best_epoch = score, self._snapshot(), epoch
                elif epoch - phase.best_epoch >= self.recipe.patience:
                    break
        if rival is not None and rival.rank(monitor) >= best.rank(monitor):
            best, best_weights, phase.best_epoch = rival, start, 0
        self.network.load_state_dict(best_weights, assign=True)  # and no longer views of one vector
        self._finish(phase, started)
        return best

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
            loss = self._loss(forward(batch, self.noise), data.targets[index])
            optimizer.step(loss)
            losses.append(loss.detach())
        self.network.eval()
        return float(torch.stack(losses).mean())

    def evaluate(self, forward: Forward, data: Labeled) -> Score:
        logits = in_runs(lambda graphs: forward(graphs, None), data.graphs)
        weights = (
            torch.ones_like(logits[:, 0]) if self.class_weights is None else self.class_weights[data.targets]
        )
        accuracy = weights[logits.argmax(1) == data.targets].double().sum() / weights.double().sum()
        return Score(float(self._loss(logits, data.targets)), 100 * float(accuracy))

    def fit_maps(self) -> None:
        if not self.network.maps:
            return
        recipe = self.recipe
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
                    patience=recipe.patience,
                    tol=recipe.map_tol,
                    generator=self.choices,
                ).history_
                phase.curves["validation_log_likelihood"] = scores
                phase.best_epoch = scores.index(max(scores)) + 1
            elif isinstance(lattice, SelfOrganizingMap):
                phase.curves["squared_error"] = errors = lattice.fit(x)
                phase.best_epoch = len(errors)
            self._finish(phase, started)

    @torch.no_grad()
    def frozen(self, data: Labeled) -> Labeled:
        """The graphs with their activations, computed once, since the readout phase does not change them."""
        graphs: list[Graphs] = []
        kept = 0
        for run in runs_of_nodes(data.graphs):
            activations = self.network.activations(Graphs.join(run))
            kept += sum(x.numel() if isinstance(x, Tensor) else 2 * len(x.values) for x in activations)
            if kept > _KEPT_VALUES:
                return data
            graphs += with_activations(run, activations)
        return Labeled(graphs, data.targets)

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

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, targets, self.class_weights)

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.network.state_dict().items()}

    def _finish(self, phase: Phase, started: float) -> None:
        phase.cpu_seconds = time.process_time() - started
        self.phases.append(phase)
