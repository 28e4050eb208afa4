"""The overlapping stochastic block model of Latouche, Birmelé and Ambroise, and its guide."""

from copy import deepcopy
from numbers import Integral
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from probgraph.errors import InputError, check_choice
from probgraph.models.osbm_candidates import nearest_pattern_factor, normalized
from probgraph.models.osbm_data import GraphData, as_graph_data
from probgraph.models.osbm_edges import Edges, check_pairwise_size
from probgraph.models.osbm_memberships import BernoulliFactor, MembershipPrior, PatternFactor, beta_vector
from probgraph.models.osbm_weights import WeightLayout
from probgraph.models.parameters import LocalModule

MAX_CLUSTERS = 256
MAX_FULL_CLUSTERS = 80


def _check_n_clusters(n_clusters: int) -> None:
    if not isinstance(n_clusters, Integral) or not 0 <= n_clusters <= MAX_CLUSTERS:
        raise InputError(f"n_clusters must be a whole number, at most {MAX_CLUSTERS}; got {n_clusters!r}.")


class OSBMModel(LocalModule):
    """α_q ~ Beta, w ~ Normal(0, weight_scale²), Z_iq ~ Bernoulli(α_q), X_ij ~ Bernoulli(σ(z̃_iᵀ W̃ z̃_j)).

    Sites: "proportions" (Q,), "weights" (the free entries of W̃; see ``layout``), "memberships" (N, Q) and the
    observed "edges" (N, N). ``model(graph)`` conditions on a graph. ``model()`` draws one with ``n_nodes``
    nodes; that number and ``directed`` follow the last graph seen.
    """

    anchor: Tensor

    def __init__(
        self,
        n_clusters: int,
        structure: str = "auto",
        weight_scale: float = 4.0,
        proportion_prior: tuple[float, float] = (1.0, 1.0),
        *,
        n_nodes: int | None = None,
        directed: bool = True,
    ) -> None:
        super().__init__()
        _check_n_clusters(n_clusters)
        check_choice("structure", structure, ("auto", "full", "assortative"))
        if len(proportion_prior) != 2 or not all(
            0 < x < torch.inf for x in (weight_scale, *proportion_prior)
        ):
            raise InputError("weight_scale and both numbers of proportion_prior must be positive and finite.")
        self.n_clusters, self.structure = int(n_clusters), structure
        self.weight_scale, self.proportion_prior = weight_scale, proportion_prior
        self.n_nodes, self.directed = n_nodes, directed
        self.register_buffer("anchor", torch.zeros((), dtype=torch.float64), persistent=False)

    @property
    def layout(self) -> WeightLayout:
        """Turns "weights" into W̃ (``to_matrix``) and back (``to_free``)."""
        assortative = self.structure == "assortative" or (self.structure == "auto" and not self.directed)
        if not assortative and self.n_clusters > MAX_FULL_CLUSTERS:
            raise InputError(
                f"A full weight matrix takes at most {MAX_FULL_CLUSTERS} clusters; got {self.n_clusters}. "
                "Use structure='assortative'."
            )
        return WeightLayout(self.n_clusters, self.directed, assortative)

    def prepare(self, graph: Any, unobserved: Any = None, features: Any = None) -> GraphData:
        """Convert whatever ``OSBM.fit`` takes, and note its size and direction."""
        data = as_graph_data(graph, unobserved, features).to(self.anchor.device)
        self.n_nodes, self.directed = data.n, data.directed
        return data

    def proportions_prior(self) -> dist.TorchDistribution:
        inside, outside = (self.anchor.new_full((self.n_clusters,), x) for x in self.proportion_prior)
        return beta_vector(inside, outside)

    def weights_prior(self) -> dist.TorchDistribution:
        """Any distribution with event shape ``(layout.size,)``."""
        zeros = self.anchor.new_zeros(self.layout.size)
        return dist.MultivariateNormal(zeros, scale_tril=(zeros + self.weight_scale).diag())

    def offset(self) -> Tensor | None:
        """Added to every pair's logit: None, or a tensor that broadcasts to (N, N). May sample sites."""
        return None

    def forward(self, data: Any = None) -> Tensor:
        """Returns the memberships, so that a subclass can give them further children."""
        data = None if data is None else self.prepare(data)
        if self.n_nodes is None:
            raise InputError("To draw a graph without data, construct the model with n_nodes=.")
        proportions = pyro.sample("proportions", self.proportions_prior())
        weights = pyro.sample("weights", self.weights_prior())
        memberships = pyro.sample("memberships", MembershipPrior(proportions, self.n_nodes))
        unobserved = None if data is None else data.unobserved
        edges = Edges(memberships, weights, self.layout, self.offset(), unobserved)
        pyro.sample("edges", edges, obs=None if data is None else data.adjacency)
        return memberships


class OSBMGuide(LocalModule):
    """Betas for α, a full Gaussian for the weights, and one factor for each node's memberships.

    ``bound="pattern"`` gives each node a distribution over whole patterns: all 2^Q, or ``n_candidates`` of
    them. ``bound="pairwise"`` gives it independent bits. ``estimate="point"`` makes α and the weights points.
    An ``encoder`` is a module that maps the data to (N, Q) logits, in place of free parameters for each node.
    """

    patterns: Tensor | None
    candidates: Tensor | None
    log_concentrations: nn.Parameter | None
    weights_loc: nn.Parameter | None
    weights_log_scale: nn.Parameter | None
    weights_shear: nn.Parameter | None
    membership_logits: nn.Parameter | None

    def __init__(
        self,
        n_clusters: int,
        bound: str = "pattern",
        estimate: str = "bayes",
        encoder: nn.Module | None = None,
        n_candidates: int | None = None,
    ) -> None:
        super().__init__()
        _check_n_clusters(n_clusters)
        check_choice("bound", bound, ("pattern", "pairwise"))
        check_choice("estimate", estimate, ("bayes", "point"))
        if n_candidates is not None and not (
            isinstance(n_candidates, Integral) and 2 <= n_candidates <= 1024
        ):
            raise InputError(f"n_candidates must be None or from 2 to 1024; got {n_candidates!r}.")
        self.n_clusters, self.bound, self.estimate = int(n_clusters), bound, estimate
        self.encoder, self.n_candidates = encoder, n_candidates
        self.layout: WeightLayout | None = None
        for name in ("log_concentrations", "weights_loc", "weights_log_scale", "weights_shear"):
            self.register_parameter(name, None)
        self.register_parameter("membership_logits", None)
        self.register_buffer("patterns", None)
        self.register_buffer("candidates", None)

    def forward(self, data: Any = None) -> Tensor:
        """Returns the memberships."""
        pyro.sample("proportions", self.proportions_factor())
        pyro.sample("weights", self.weights_factor())
        return pyro.sample("memberships", self.memberships_factor(data))

    def proportions_factor(self) -> dist.TorchDistribution:
        inside, outside = self._fitted(self.log_concentrations)
        if self.estimate == "point":
            return dist.Delta((inside - outside).sigmoid(), event_dim=1, validate_args=False)
        return beta_vector(inside.exp(), outside.exp())

    def weights_factor(self) -> dist.TorchDistribution:
        loc = self._fitted(self.weights_loc)
        if self.estimate == "point":
            return dist.Delta(loc.clone(), event_dim=1)
        unit = self._fitted(self.weights_shear).tril(-1) + torch.ones_like(loc).diag()
        return dist.MultivariateNormal(loc, scale_tril=unit * self._fitted(self.weights_log_scale).exp())

    def memberships_factor(self, data: Any = None) -> BernoulliFactor | PatternFactor:
        if self.encoder is None:
            logits = self._fitted(self.membership_logits)
        else:
            logits = self.encoder(data).double()
            if self.patterns is not None and self.candidates is None:
                logits = logits @ self.patterns.T
            elif self.patterns is not None:
                logits = torch.einsum("nq,nkq->nk", logits, self.patterns[self.candidates])
        if self.patterns is None:
            return BernoulliFactor(logits)
        return PatternFactor(self.patterns, normalized(logits), self.candidates)

    def initialize(self, model: OSBMModel, data: Any) -> None:
        """Allocate the parameters, at random memberships, unless there are some. A fit starts better."""
        data = model.prepare(data)
        layout = model.layout
        if self.bound == "pairwise":
            check_pairwise_size(data.n, "bound='pairwise'", "Use bound='pattern'.")
        if self.n_clusters != model.n_clusters:
            raise InputError(f"The guide has {self.n_clusters} clusters and the model {model.n_clusters}.")
        if self.weights_loc is not None:
            if self.layout != layout or self.memberships_factor(data).event_shape[0] != data.n:
                raise InputError("The guide was fitted to another graph, or with another structure.")
            return
        ones = model.anchor.new_ones(self.n_clusters)
        self.set_proportions(ones * data.n / 4, ones * data.n * 3 / 4)
        density = ones.new_tensor([(data.edges.shape[1] + 0.5) / (data.n_pairs + 1)])
        loc = layout.to_free(torch.cat([ones, density.logit()]).diag())
        self.set_weights(layout, loc, torch.ones_like(loc).diag() / data.n**2)
        noise = torch.randn(data.n, self.n_clusters, dtype=ones.dtype, device=ones.device)
        logits = noise - 1 if self.encoder is None else self.encoder(data).double()
        self.set_memberships(BernoulliFactor(logits.detach()))

    @torch.no_grad()
    def copy_from(self, other: "OSBMGuide") -> None:
        """Take the values of a fitted guide, whatever its bound, estimate or encoder."""
        if other.n_clusters != self.n_clusters:
            raise InputError(f"The guide has {self.n_clusters} clusters and its start {other.n_clusters}.")
        weights, memberships = other.weights_factor(), other.memberships_factor()
        assert other.layout is not None
        self.set_proportions(*other._fitted(other.log_concentrations).exp())
        small = torch.ones_like(weights.mean).diag() / len(memberships.mean) ** 2
        self.set_weights(other.layout, weights.mean, getattr(weights, "covariance_matrix", small))
        if self.encoder is not None and other.encoder is not None:
            self.encoder = deepcopy(other.encoder)
        self.set_memberships(memberships)

    def set_proportions(self, inside: Tensor, outside: Tensor) -> None:
        """Beta(inside, outside), or the point at its mean."""
        self.log_concentrations = _parameter(torch.stack([inside, outside]).log())

    def set_weights(self, layout: WeightLayout, mean: Tensor, covariance: Tensor | None) -> None:
        self.layout, self.weights_loc = layout, _parameter(mean)
        if self.estimate == "bayes":
            root = torch.linalg.cholesky(covariance)
            self.weights_log_scale = _parameter(root.diagonal().log())
            self.weights_shear = _parameter((root / root.diagonal()).tril(-1))

    def set_memberships(self, factor: BernoulliFactor | PatternFactor) -> None:
        """Take a factor of either kind. With an encoder, only its candidate patterns are taken."""
        if self.bound == "pairwise":
            logits = factor.logits if isinstance(factor, BernoulliFactor) else factor.mean.logit(1e-9)
        else:
            if isinstance(factor, BernoulliFactor):
                factor = nearest_pattern_factor(factor.logits, self.n_candidates)
            self.patterns, self.candidates, logits = factor.patterns, factor.candidates, factor.log_probs
        if self.encoder is None:
            self.membership_logits = _parameter(logits)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        # Shapes depend on the fit, so allocate what the saved guide had.
        for name in (*self._parameters, *self._buffers):
            saved, own = state_dict.get(prefix + name), getattr(self, name)
            if saved is not None and (own is None or own.shape != saved.shape):
                setattr(self, name, _parameter(saved) if name in self._parameters else saved.clone())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @staticmethod
    def _fitted(parameter: Tensor | None) -> Tensor:
        if parameter is None:
            raise InputError(
                "The guide has no parameters yet. Call its initialize(model, graph) or copy_from(guide)."
            )
        return parameter


def _parameter(value: Tensor) -> nn.Parameter:
    return nn.Parameter(value.detach().clone(memory_format=torch.contiguous_format))
