"""The network's operations on nodes, each in plain torch and as a compiled CPU kernel with its gradient.

The plain form is the definition, and runs on GPUs and in other precisions.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn import BatchNorm1d
from torch.nn import functional as F

from probgraph.models import gtm_maths
from probgraph.nn import kernels
from probgraph.nn.batching import Graphs, Neighbors, Rows, SparseRows

# exp(-16) is below float32's resolution beside a peak of 1.
NEGLIGIBLE_LOGIT = -16.0


def has_kernels(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32


def _array(x: Tensor) -> np.ndarray:
    return x.contiguous().numpy()


def _run(kernel: Any, *arguments: Any) -> Any:
    result = kernel(*[_array(item) if isinstance(item, Tensor) else item for item in arguments])
    return tuple(map(torch.from_numpy, result)) if isinstance(result, tuple) else torch.from_numpy(result)


def _neighbor_sums(x: Tensor, neighbors: Neighbors) -> Tensor:
    sources, targets = neighbors.edge_index
    return torch.zeros_like(x).index_add(0, targets, x[sources])


def append_neighbor_sums(x: Tensor, graphs: Graphs) -> Tensor:
    """Twice as wide: each node's row, then the sum of its neighbours' rows."""
    if has_kernels(x):
        return _Propagate.apply(x, graphs, kernels.append_neighbor_sums, kernels.add_neighbor_sums)
    return torch.cat([x, _neighbor_sums(x, graphs.incoming)], dim=1)


def add_neighbor_sums(pairs: Tensor, graphs: Graphs) -> Tensor:
    """Half as wide: each node's first half plus its neighbours' second halves."""
    if has_kernels(pairs):
        return _Propagate.apply(pairs, graphs, kernels.add_neighbor_sums, kernels.append_neighbor_sums)
    own, told = pairs.chunk(2, dim=1)
    return own + _neighbor_sums(told, graphs.incoming)


class _Propagate(Function):
    """Each of the two is the other's transpose, along reversed edges."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, graphs: Graphs, kernel: Any, transpose: Any) -> Tensor:
        ctx.reverse, ctx.transpose = graphs.outgoing or graphs.incoming, transpose
        return _run(kernel, x, graphs.incoming.ptr, graphs.incoming.hops)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _run(ctx.transpose, grad, ctx.reverse.ptr, ctx.reverse.hops), None, None, None


def product(rows: Rows, weight: Tensor) -> Tensor:
    if isinstance(rows, Tensor):
        return rows @ weight
    return _SparseProduct.apply(rows.values, weight, rows.ptr, rows.columns)


class _SparseProduct(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, ptr: Tensor, columns: Tensor) -> Tensor:
        ctx.save_for_backward(values, weight, ptr, columns)
        return _run(kernels.sparse_product, ptr, columns, values, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        values, weight, ptr, columns = ctx.saved_tensors
        of_values = (
            _run(kernels.sampled_product, ptr, columns, grad, weight) if ctx.needs_input_grad[0] else None
        )
        return (
            of_values,
            _run(kernels.transposed_product, ptr, columns, values, grad, len(weight)),
            None,
            None,
        )


def dropout(x: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    """Dropout from one random byte a value, so the rate is rounded down to a multiple of 1/256."""
    threshold = int(rate * 256)
    if threshold == 0:
        return x
    words = torch.empty(x.numel() // 8 + 1, dtype=torch.int64, device=x.device)
    noise = words.random_(-(2**63), None, generator=generator).view(torch.uint8)[: x.numel()]
    scale = 256 / (256 - threshold)
    if has_kernels(x):
        return _Mask.apply(x, noise, threshold, scale)
    return x * (noise.view(x.shape) >= threshold) * scale


class _Mask(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *mask: Any) -> Tensor:
        ctx.mask = mask
        return _run(kernels.mask, x, *mask)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _run(kernels.mask, grad, *ctx.mask), None, None, None


class Norm(BatchNorm1d):
    """Batch norm that takes batches of any size, and whose running moments are right from the first one."""

    batches_seen = 0

    def next_momentum(self, n_rows: int) -> float:
        """The batch's weight in the running moments. At 0 it is normalised by those, not by its own."""
        if not self.training or n_rows < 2:
            return 0.0
        self.batches_seen += 1
        return max(1 / self.batches_seen, 0.1)

    def forward(self, x: Tensor) -> Tensor:
        momentum, moments = self.next_momentum(len(x)), (self.running_mean, self.running_var)
        return F.batch_norm(x, *moments, self.weight, self.bias, momentum > 0, momentum, self.eps)


def activate(z: Tensor, bias: Tensor, norm: Norm) -> Tensor:
    """Batch norm of LeakyReLU(z + bias)."""
    if has_kernels(z):
        return _Activate.apply(z, bias, norm.weight, norm.bias, norm)
    return norm(F.leaky_relu(z + bias))


class _Activate(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, bias: Tensor, scale: Tensor, shift: Tensor, norm: Any) -> Tensor:
        rows, offset, n = _array(z), _array(bias), len(z)
        mean, variance = _array(norm.running_mean), _array(norm.running_var)
        if momentum := norm.next_momentum(n):
            running_mean, running_variance = mean, variance
            mean, variance = kernels.activation_moments(rows, offset)
            running_mean += momentum * (mean - running_mean)
            running_variance += momentum * (variance * (n / (n - 1)) - running_variance)
        inverse_sd = 1 / np.sqrt(variance + norm.eps)
        gain = _array(scale) * inverse_sd
        ctx.save_for_backward(z, bias)
        ctx.moments = mean.copy(), inverse_sd, gain, momentum > 0
        return torch.from_numpy(kernels.activate(rows, offset, mean, gain, _array(shift)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        of_z, of_parameters = _run(kernels.activate_backward, grad, *ctx.saved_tensors, *ctx.moments)
        return of_z, *of_parameters.unbind(), None


def pool(x: Tensor, ptr: Tensor) -> Tensor:
    """Each graph's mean, sum and maximum, side by side. An empty graph gets zeros."""
    if has_kernels(x):
        return _Pool.apply(x, ptr)
    sizes = ptr.diff()
    index = torch.repeat_interleave(sizes, output_size=len(x))
    zeros = x.new_zeros(len(sizes), x.shape[1])
    sums = zeros.index_add(0, index, x)
    maxima = zeros.scatter_reduce(0, index[:, None].expand_as(x), x, "amax", include_self=False)
    return torch.cat([sums / sizes.clamp(min=1)[:, None], sums, maxima], dim=1)


class _Pool(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ptr: Tensor) -> Tensor:
        pooled, winners = _run(kernels.pool, x, ptr)
        ctx.save_for_backward(ptr, winners)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _run(kernels.pool_backward, grad, *ctx.saved_tensors), None


def tanh(x: Tensor) -> Tensor:
    return _Tanh.apply(x) if has_kernels(x) else x.tanh()


class _Tanh(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = _run(kernels.tanh, x)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(grad, *ctx.saved_tensors)


def relative_responsibilities(x: Tensor, terms: gtm_maths.LogitTerms) -> Rows:
    """A fixed map's responsibilities over each row's largest. On a CPU, the negligible ones are left out."""
    slope, intercept = terms.slope, terms.intercepts.sum(1)
    if has_kernels(x):
        values, ptr, columns = _PeakScaledSoftmax.apply(x, slope, intercept)
        return SparseRows(ptr.diff(), columns, values, len(slope))
    return gtm_maths.relative_responsibilities(F.linear(x, slope, intercept))


class _PeakScaledSoftmax(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        logits = F.linear(x, weight, bias)
        ptr, columns, gaps = _run(kernels.near_peaks, logits, logits.amax(dim=1), NEGLIGIBLE_LOGIT)
        values = gaps.exp_()
        ctx.save_for_backward(values, ptr, columns, weight)
        ctx.mark_non_differentiable(ptr, columns)
        ctx.set_materialize_grads(False)
        return values, ptr, columns

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
        values, ptr, columns, weight = ctx.saved_tensors
        of_logits = _run(kernels.peak_scaling_backward, ptr, values, grad)
        return _run(kernels.sparse_product, ptr, columns, of_logits, weight), None, None
