"""Independent draws from a variational fit, and the importance weights that judge them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from probgraph.inference.correction import correct
from probgraph.inference.joint import Joint
from probgraph.inference.traces import latent_values, log_density, run_with

# One k-hat is noisy and holds for one draw of what is given, so the median of a few is reported.
_CONDITIONINGS = 3
_PROPOSALS = (100, 500)


class VariationalDraws(NamedTuple):
    values: dict[str, np.ndarray]
    """Each site's draws, (draw, ...)."""
    log_weights: np.ndarray
    """log p − log q of the judged sites, up to a constant: (conditioning, proposal)."""
    judged: list[str]
    given: list[str]


def draw_corrected(joint: Joint, n_draws: int, advance: Callable[[], None]) -> VariationalDraws:
    """For block models: memberships from the guide, then the rest from the corrected Gaussian."""
    gaussian = correct(joint)
    memberships, pulled = [], []
    for _ in range(n_draws):
        drawn = joint.draw_memberships()
        pulled.append(gaussian.pull(drawn))
        memberships.append({name: value.to("cpu", torch.int8).numpy() for name, value in drawn.items()})
        advance()
    pulls = torch.stack(pulled)
    points = gaussian.points(pulls, pulls.mean(0), torch.randn_like(pulls))
    values = {name: value.cpu().numpy() for name, value in joint.constrain(points).items()}
    values |= {name: np.stack([drawn[name] for drawn in memberships]) for name in joint.discrete}

    log_weights = []
    for _ in range(_CONDITIONINGS):
        given = joint.draw_memberships()
        noise = pulls.new_empty(np.clip(n_draws, *_PROPOSALS), joint.size).normal_()
        proposals = gaussian.points(gaussian.pull(given), pulls.mean(0), noise)
        densities = joint.log_densities(proposals, given)
        log_weights.append((densities + noise.square().sum(1) / 2).tolist())
    return VariationalDraws(values, np.array(log_weights), list(joint.transforms), joint.discrete)


def draw_from_guide(joint: Joint, n_draws: int, advance: Callable[[], None]) -> VariationalDraws:
    """For GTM: the guide as it is. Its hundreds of weights would condemn any fit, so they are given."""
    draws = []
    for _ in range(n_draws):
        draws.append({name: value.cpu().numpy() for name, value in joint.draw_from_guide().items()})
        advance()
    values = {name: np.stack([draw[name] for draw in draws]) for name in draws[0]}

    log_weights = np.empty((_CONDITIONINGS, np.clip(n_draws, *_PROPOSALS)))
    for row in log_weights:
        given = {"weights": joint.draw_from_guide()["weights"]}
        for index in range(len(row)):
            sites = run_with(joint.guide, given, joint.data)
            row[index] = joint.log_joint(latent_values(sites)) - sum(map(log_density, sites.values()))
    return VariationalDraws(values, log_weights, [name for name in values if name != "weights"], ["weights"])
