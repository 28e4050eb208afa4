"""The paper's four phases: pre-training, the maps, the readout, and fine-tuning."""

import math
import time

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from probgraph.nn.batching import Graphs, runs_of_nodes, with_activations
from probgraph.nn.network import Network
from probgraph.nn.training import Forward, Labeled, Phase, Score, Trainer, in_runs, without_denormals
from probgraph.progress import progress_bar

# Frozen activations are kept up to this many stored values, and recomputed for each batch beyond.
_KEPT_VALUES = 2**28


class PhaseTrainer(Trainer[Network]):
    @without_denormals()
    @torch.enable_grad()
    def run(self) -> tuple[Network, Score]:
        network, recipe = self.network, self.recipe
        if network.pretraining_head is None:
            return network, self.descend("training", [network], network, recipe.pretrain_rate)
        parts = [network.encoder, network.pretraining_head]
        self.descend("pretraining", parts, network.pretraining_logits, recipe.pretrain_rate)
        network.pretraining_head = None
        self.phases += self.fit_maps(recipe.patience)
        data = self.frozen(self.training), self.frozen(self.validation)
        score = self.descend("readout", [network.readouts, network.head], network, recipe.readout_rate, data)
        del data
        return network, self.descend("finetuning", [network], network, recipe.finetune_rate, rival=score)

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
                phase.record(loss, score)
                advance()
                if score.rank(monitor) > best.rank(monitor):
                    best, best_weights, phase.best_epoch = score, self._snapshot(), epoch
                elif epoch - phase.best_epoch >= self.recipe.patience:
                    break
        if rival is not None and rival.rank(monitor) >= best.rank(monitor):
            best, best_weights, phase.best_epoch = rival, start, 0
        self.network.load_state_dict(best_weights, assign=True)  # and no longer views of one vector
        self.finish(phase, started)
        return best

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, targets, self.class_weights)

    def evaluate(self, forward: Forward, data: Labeled) -> Score:
        return self.score(in_runs(lambda graphs: forward(graphs, None), data.graphs), data.targets)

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

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.network.state_dict().items()}
