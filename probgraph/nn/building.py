"""The network and the trainer that a recipe calls for."""

import threading
from typing import Any

import torch
from torch import Tensor

from probgraph.nn.cycles import CycleTrainer
from probgraph.nn.joint_network import Committee, JointNetwork
from probgraph.nn.network import Network
from probgraph.nn.phases import PhaseTrainer
from probgraph.nn.recipe import Recipe
from probgraph.nn.training import Trained, Trainer
from probgraph.runtime import seeded

TRAINERS: dict[str, type[Trainer]] = {"phases": PhaseTrainer, "cycles": CycleTrainer}
_NETWORKS = {"phases": Network, "cycles": JointNetwork}
# Only the first weights come from torch's global generator, so fits in several threads stay reproducible.
_GLOBAL_GENERATOR = threading.Lock()


def build_network(model: str, recipe: Recipe, in_channels: int, n_classes: int, seed: int) -> Any:
    with _GLOBAL_GENERATOR, seeded(seed), torch.device("cpu"):
        return _NETWORKS[recipe.training](model, recipe, in_channels, n_classes).float()


def restore_network(
    model: str, recipe: Recipe, in_channels: int, n_classes: int, state: dict[str, Tensor]
) -> Trained:
    """What a trainer returned, from its ``state_dict``."""
    if recipe.training == "cycles":
        network = Committee(build_network(model, recipe, in_channels, n_classes, 0) for _ in state["shares"])
    else:
        network = build_network(model, recipe, in_channels, n_classes, 0)
        network.pretraining_head = None
    network.load_state_dict(state)
    return network.eval()
