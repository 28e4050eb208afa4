"""The network's two heavy steps, each in plain torch and as one autograd node over compiled CPU kernels.

The plain form is the definition, and runs on GPUs and in other precisions.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from probgraph.models import gtm_maths
from probgraph.nn import kernels
from probgraph.nn.batching import Graphs, Rows, SparseRows, dense

# exp(-16) is below float32's resolution beside a peak of 1.
NEGLIGIBLE_LOGIT = -16.0


def has_kernels(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32


def _array(x: Tensor) -> np.ndarray:
    return x.contiguous().numpy()


def _matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    # torch's, since NumPy's would bring a second pool of threads to compete with it.
    return torch.mm(torch.from_numpy(left), torch.from_numpy(right)).numpy()


class Mask(NamedTuple):
    """Dropout from one random byte a value, so its rate is rounded down to a multiple of 1/256."""

    noise: Tensor
    threshold: int

    @classmethod
    def draw(cls, x: Tensor, rate: float, generator: torch.Generator | None) -> "Mask | None":
        if (threshold := int(rate * 256)) == 0:
            return None
        words = torch.empty(x.numel() // 8 + 1, dtype=torch.int64, device=x.device)
        return cls(words.random_(-(2**63), None, generator=generator).view(torch.uint8), threshold)

    @property
    def scale(self) -> float:
        return 256 / (256 - self.threshold)

    def apply(self, x: Tensor) -> Tensor:
        return x * (self.noise[: x.numel()].view(x.shape) >= self.threshold) * self.scale


class Norm(nn.BatchNorm1d):
    """Batch norm that takes batches of any size, and whose running moments are right from the first one."""

    batches_seen = 0

    def next_momentum(self, n_rows: int) -> float:
        """The batch's weight in the running moments. At 0 it is normalised by those, not by its own."""
        if not self.training or n_rows < 2:
            return 0.0
        self.__dict__["batches_seen"] = seen = self.batches_seen + 1  # Module.__setattr__ is slow
        return max(1 / seen, 0.1)

    def forward(self, x: Tensor) -> Tensor:
        momentum, moments = self.next_momentum(len(x)), (self.running_mean, self.running_var)
        return F.batch_norm(x, *moments, self.weight, self.bias, momentum > 0, momentum, self.eps)


def neighbor_sums(x: Tensor, graphs: Graphs) -> Tensor:
    sources, targets = graphs.incoming.edge_index
    return torch.zeros_like(x).index_add(0, targets, x.index_select(0, sources))


def pool(x: Tensor, ptr: Tensor) -> Tensor:
    """Each graph's mean, sum and maximum, side by side. An empty graph gets zeros."""
    if has_kernels(x) and not x.requires_grad:
        return torch.from_numpy(kernels.pool(_array(x), _array(ptr))[0])
    sizes = ptr.diff()
    index = torch.repeat_interleave(sizes, output_size=len(x))
    zeros = x.new_zeros(len(sizes), x.shape[1])
    sums = zeros.index_add(0, index, x)
    maxima = zeros.scatter_reduce(0, index[:, None].expand_as(x), x, "amax", include_self=False)
    return torch.cat([sums / sizes.clamp(min=1)[:, None], sums, maxima], dim=1)


class Output(NamedTuple):
    nodes: Tensor
    pooled: Any  # a tensor, where it was asked for


class ConvBlock(nn.Module):
    """Dropout, PyG's GraphConv, LeakyReLU and batch norm; then, if asked, `pool`.

    Neighbours are summed before the product, with the root's and the neighbours' weights stacked, or with
    ``project_first`` after it, with the two side by side. That suits wide input, and sparse input needs it.
    """

    def __init__(self, in_channels: int, out_channels: int, project_first: bool) -> None:
        super().__init__()
        self.project_first = project_first
        shape = (in_channels, 2 * out_channels) if project_first else (2 * in_channels, out_channels)
        bound = 1 / math.sqrt(in_channels)
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound))
        self.norm = Norm(out_channels)

    def forward(self, x: Rows, graphs: Graphs, mask: Mask | None = None, pooled: bool = False) -> Output:
        weight, norm = self.weight, self.norm
        if has_kernels(weight):
            values, sparse = (x, None) if isinstance(x, Tensor) else (x.values, x)
            call = _Call(self.project_first, norm, graphs, sparse, mask, pooled)
            return Output(*_Convolve.apply(values, weight, self.bias, norm.weight, norm.bias, call))
        x = mask.apply(dense(x)) if mask else dense(x)
        if self.project_first:
            own, told = (x @ weight).chunk(2, dim=1)
            z = own + neighbor_sums(told, graphs)
        else:
            z = torch.cat([x, neighbor_sums(x, graphs)], dim=1) @ weight
        nodes = norm(F.leaky_relu(z + self.bias))
        return Output(nodes, pool(nodes, graphs.ptr) if pooled else None)


class _Call(NamedTuple):
    project_first: bool
    norm: Any
    graphs: Graphs
    sparse: SparseRows | None
    mask: Mask | None
    pooled: bool


class _Convolve(Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        *tensors, call = arguments
        x, weight, bias, scale, shift = map(_array, tensors)
        mask = call.mask and (_array(call.mask.noise), call.mask.threshold, call.mask.scale)
        pattern = call.sparse and (_array(call.sparse.ptr), _array(call.sparse.columns))
        edges = _array(call.graphs.incoming.ptr), _array(call.graphs.incoming.hops)
        if mask:
            x = kernels.mask(x, *mask)
        if call.project_first:
            pairs = kernels.sparse_product(*pattern, x, weight) if pattern else _matmul(x, weight)
            z = kernels.add_neighbor_sums(pairs, *edges)
        else:
            x = kernels.append_neighbor_sums(x, *edges)
            z = _matmul(x, weight)
        norm = call.norm
        momentum = norm.next_momentum(len(z))
        running = _array(norm.running_mean), _array(norm.running_var)
        nodes, moments = kernels.activate(z, bias, scale, shift, *running, momentum, norm.eps)
        pooled, winners = kernels.pool(nodes, _array(call.graphs.ptr)) if call.pooled else (None, None)
        ctx.set_materialize_grads(False)
        ctx.kept = call._replace(sparse=None), mask, pattern, x, weight, winners
        ctx.activation = z, bias, moments, momentum > 0
        return torch.from_numpy(nodes), None if pooled is None else torch.from_numpy(pooled)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_nodes: Tensor | None, of_pooled: Tensor | None) -> Any:
        call, mask, pattern, x, weight, winners = ctx.kept
        grad = None if of_nodes is None else _array(of_nodes)
        if of_pooled is not None:
            spread = kernels.pool_backward(_array(of_pooled), _array(call.graphs.ptr), winners)
            grad = spread if grad is None else np.add(spread, grad, out=spread)
        grad, of_parameters = kernels.activate_backward(grad, *ctx.activation)
        # Along reversed edges, each of the two neighbour kernels is the other's transpose.
        reverse = call.graphs.outgoing or call.graphs.incoming
        edges = _array(reverse.ptr), _array(reverse.hops)
        if call.project_first:
            grad = kernels.append_neighbor_sums(grad, *edges)
        of_weight = (
            kernels.transposed_product(*pattern, x, grad, len(weight)) if pattern else _matmul(x.T, grad)
        )
        of_x = None
        if ctx.needs_input_grad[0]:
            grad = kernels.sampled_product(*pattern, grad, weight) if pattern else _matmul(grad, weight.T)
            grad = grad if call.project_first else kernels.add_neighbor_sums(grad, *edges)
            of_x = torch.from_numpy(kernels.mask(grad, *mask) if mask else grad)
        return of_x, torch.from_numpy(of_weight), *map(torch.from_numpy, of_parameters), None


def tanh(x: Tensor) -> Tensor:
    return torch.from_numpy(kernels.tanh(_array(x))) if has_kernels(x) and not x.requires_grad else x.tanh()


def lattice_activations(x: Tensor, terms: gtm_maths.LogitTerms) -> Rows:
    """A fixed map's responsibilities for tanh(x), over each row's largest. A CPU leaves out the negligible."""
    slope, intercept = terms.slope, terms.intercepts.sum(1)
    if has_kernels(x):
        values, counts, columns = _Locate.apply(x, _array(slope), _array(intercept))
        return SparseRows(counts, columns, values, len(slope))
    return gtm_maths.relative_responsibilities(F.linear(x.tanh(), slope, intercept))


class _Locate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: np.ndarray, intercept: np.ndarray) -> Any:
        bounded = kernels.tanh(_array(x))
        ptr, columns, values = kernels.near_peaks(_matmul(bounded, slope.T), intercept, NEGLIGIBLE_LOGIT)
        np.exp(values, out=values)
        ctx.set_materialize_grads(False)
        ctx.kept = ptr, columns, values, slope, bounded
        return tuple(map(torch.from_numpy, (values, ptr[1:] - ptr[:-1], columns)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
        return torch.from_numpy(kernels.locate_backward(_array(grad), *ctx.kept)), None, None
