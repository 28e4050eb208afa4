"""A GTM with Student-t noise, whose map and noise level are not dragged about by outliers."""

import numpy as np
import pyro.distributions as dist
import torch

from probgraph import GTM
from probgraph.inference import fit
from probgraph.models import GTMGuide, GTMModel


class StudentGTM(GTMModel):
    def row_distribution(self, weights, precision):
        nodes = dist.Categorical(torch.ones(len(self.lattice)))
        noise = dist.StudentT(3.0, self.centers(weights), self.noise_scale(precision))
        return dist.MixtureSameFamily(nodes, noise.to_event(1))


LATTICE = {"grid": (30,), "basis": (5,)}


def curve(position):
    return np.column_stack([position, np.sin(2 * position), position**2 / 2])


def simulate():
    """Rows near a curve, with noise of scale 0.1, and a wild value in one cell in thirty."""
    random = np.random.default_rng(0)
    rows = curve(random.uniform(-2, 2, 400)) + 0.1 * random.normal(size=(400, 3))
    return rows + (random.random(rows.shape) < 1 / 30) * random.normal(0, 2, rows.shape)


if __name__ == "__main__":
    rows = simulate()
    plain = GTM(**LATTICE).fit(rows)
    result = fit(StudentGTM(**LATTICE), GTMGuide(), rows, init=plain, random_state=0)

    draws = result.sample_posterior(draws=100, random_state=0)
    print(f"Noise scale, truly 0.1. Gaussian: {plain.precision_**-0.5:.2f}")
    print(f"Student-t: {float(draws.posterior['precision'].mean()) ** -0.5:.2f}")
