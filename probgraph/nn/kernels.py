"""Compiled CPU loops behind `probgraph.nn.fused`, which has the plain torch form of each.

All arrays are C-contiguous. ``ptr`` marks where each row's entries (or each graph's nodes) start, and
an edge is stored as a ``hop``: its source node's number less its target's.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import njit

Array = np.ndarray

LEAK = np.float32(0.01)
ONE = np.float32(1)
ZERO = np.float32(0)
_LANES = 32


def compiled(function: Callable[..., Any]) -> Any:
    # Sums may be reordered, but infinities and NaNs keep their meaning.
    kernel = njit(nogil=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")(function)
    with suppress(RuntimeError):  # nowhere to write: compile in each process
        kernel.enable_caching()
    return kernel


@compiled
def append_neighbor_sums(x: Array, ptr: Array, hops: Array) -> Array:
    n, width = x.shape
    out = np.empty((n, 2, width), np.float32)
    for i in range(n):
        for j in range(width):
            out[i, 0, j] = x[i, j]
            out[i, 1, j] = 0
        for edge in range(ptr[i], ptr[i + 1]):
            source = np.uint64(i + hops[edge])
            for j in range(width):
                out[i, 1, j] += x[source, j]
    return out.reshape(n, 2 * width)


@compiled
def add_neighbor_sums(x: Array, ptr: Array, hops: Array) -> Array:
    n, width = len(x), x.shape[1] // 2
    pairs = x.reshape(n, 2, width)
    out = np.empty((n, width), np.float32)
    for i in range(n):
        for j in range(width):
            out[i, j] = pairs[i, 0, j]
        for edge in range(ptr[i], ptr[i + 1]):
            source = np.uint64(i + hops[edge])
            for j in range(width):
                out[i, j] += pairs[source, 1, j]
    return out


@compiled
def mask(x: Array, noise: Array, threshold: int, scale: float) -> Array:
    values, out = x.ravel(), np.empty(x.size, np.float32)
    factor, limit = np.float32(scale), np.uint8(threshold)
    for i in range(x.size):
        out[i] = values[i] * (factor if noise[i] >= limit else ZERO)
    return out.reshape(x.shape)


@compiled
def sparse_product(ptr: Array, columns: Array, values: Array, weight: Array) -> Array:
    width = weight.shape[1]
    out = np.zeros((len(ptr) - 1, width), np.float32)
    for i in range(len(out)):
        for entry in range(ptr[i], ptr[i + 1]):
            k, value = np.uint64(columns[entry]), values[entry]
            for j in range(width):
                out[i, j] += value * weight[k, j]
    return out


@compiled
def transposed_product(ptr: Array, columns: Array, values: Array, dense: Array, n_columns: int) -> Array:
    n, width = dense.shape
    out = np.zeros((n_columns, width), np.float32)
    for i in range(n):
        for entry in range(ptr[i], ptr[i + 1]):
            k, value = np.uint64(columns[entry]), values[entry]
            for j in range(width):
                out[k, j] += value * dense[i, j]
    return out


@compiled
def sampled_product(ptr: Array, columns: Array, left: Array, right: Array) -> Array:
    """The stored entries of left @ right.T."""
    n, width = left.shape
    out = np.empty(len(columns), np.float32)
    for i in range(n):
        for entry in range(ptr[i], ptr[i + 1]):
            k, total = np.uint64(columns[entry]), ZERO
            for j in range(width):
                total += left[i, j] * right[k, j]
            out[entry] = total
    return out


@compiled
def near_peaks(products: Array, intercept: Array, floor: float) -> tuple[Array, Array, Array]:
    """The logits, products + intercept, less their row's peak, where that is above ``floor``."""
    n, width = products.shape
    ptr = np.zeros(n + 1, np.int64)
    columns, gaps = np.empty(4 * n + width, np.int32), np.empty(4 * n + width, np.float32)
    # A row is folded into lanes. Their maxima vectorise, and most lanes then need no second look.
    folded = np.full((-(-width // _LANES), _LANES), -np.inf, np.float32)
    logits, lanes = folded.reshape(-1), np.empty(_LANES, np.float32)
    count = 0
    for i in range(n):
        if count + width > len(gaps):
            columns, gaps = np.concatenate((columns, columns)), np.concatenate((gaps, gaps))
        for k in range(width):
            logits[k] = products[i, k] + intercept[k]
        for lane in range(_LANES):
            lanes[lane] = folded[0, lane]
        for fold in range(1, len(folded)):
            for lane in range(_LANES):
                lanes[lane] = max(lanes[lane], folded[fold, lane])
        peak = lanes[0]
        for lane in range(_LANES):
            peak = max(peak, lanes[lane])
        least = peak + np.float32(floor)
        for lane in range(_LANES):
            if not lanes[lane] < least:
                for k in range(lane, width, _LANES):
                    columns[count], gaps[count] = k, logits[k] - peak
                    count += not logits[k] < least
        ptr[i + 1] = count
    return ptr, columns[:count].copy(), gaps[:count].copy()


@compiled
def locate_backward(
    grad: Array, ptr: Array, columns: Array, values: Array, slope: Array, bounded: Array
) -> Array:
    """From the gradient of exp(logit - peak) back through the logits and tanh."""
    of_logits = np.empty_like(values)
    for i in range(len(bounded)):
        total, peak = ZERO, ptr[i]
        for entry in range(ptr[i], ptr[i + 1]):
            of_logits[entry] = values[entry] * grad[entry]
            total += of_logits[entry]
            if values[entry] > values[peak]:
                peak = entry
        of_logits[peak] -= total
    out = sparse_product(ptr, columns, of_logits, slope)
    for i in range(len(out)):
        for j in range(out.shape[1]):
            out[i, j] *= ONE - bounded[i, j] * bounded[i, j]
    return out


@compiled
def activate(
    z: Array,
    bias: Array,
    scale: Array,
    shift: Array,
    means: Array,
    variances: Array,
    momentum: float,
    eps: float,
) -> tuple[Array, Array]:
    """Batch norm of LeakyReLU(z + bias), which updates the running moments; and its (mean, 1/sd, scale/sd)."""
    n, width = z.shape
    sums, block = np.zeros((2, width)), np.empty((2, width), np.float32)
    origin = np.empty(width, np.float32)
    for j in range(width if momentum > 0 else 0):
        origin[j] = max(z[0, j] + bias[j], LEAK * (z[0, j] + bias[j]))
    for start in range(0, n if momentum > 0 else 0, 64):  # float32 within a block, float64 across them
        block[:] = 0
        for i in range(start, min(start + 64, n)):
            for j in range(width):
                value = z[i, j] + bias[j]
                value = (value if value > 0 else LEAK * value) - origin[j]
                block[0, j] += value
                block[1, j] += value * value
        for j in range(width):
            sums[0, j] += block[0, j]
            sums[1, j] += block[1, j]
    moments = np.empty((3, width), np.float32)
    for j in range(width):
        mean, variance = means[j], variances[j]
        if momentum > 0:
            mean, variance = origin[j] + sums[0, j] / n, max(sums[1, j] / n - (sums[0, j] / n) ** 2, 0.0)
            means[j] += momentum * (mean - means[j])
            variances[j] += momentum * (variance * n / (n - 1) - variances[j])
        inverse_sd = 1 / np.sqrt(variance + eps)
        moments[0, j], moments[1, j], moments[2, j] = mean, inverse_sd, scale[j] * inverse_sd
    out = np.empty_like(z)
    for i in range(n):
        for j in range(width):
            value = z[i, j] + bias[j]
            out[i, j] = ((value if value > 0 else LEAK * value) - moments[0, j]) * moments[2, j] + shift[j]
    return out, moments


@compiled
def activate_backward(
    grad: Array, z: Array, bias: Array, moments: Array, batch_moments: bool
) -> tuple[Array, Array]:
    """The gradient of z, and those of (bias, scale, shift)."""
    n, width = z.shape
    mean, inverse_sd, gain = moments[0], moments[1], moments[2]
    sums = np.zeros((3, width), np.float32)
    for i in range(n):
        for j in range(width):
            value = z[i, j] + bias[j]
            sums[1, j] += grad[i, j] * ((value if value > 0 else LEAK * value) - mean[j])
            sums[2, j] += grad[i, j]
    share = np.float32(1 / n if batch_moments else 0)
    slope, level = np.empty(width, np.float32), np.empty(width, np.float32)
    for j in range(width):
        sums[1, j] *= inverse_sd[j]
        slope[j], level[j] = sums[1, j] * inverse_sd[j] * share, sums[2, j] * share
    out = np.empty_like(z)
    for i in range(n):
        for j in range(width):
            value = z[i, j] + bias[j]
            leak = ONE if value > 0 else LEAK
            out[i, j] = (grad[i, j] - level[j] - (value * leak - mean[j]) * slope[j]) * gain[j] * leak
        for j in range(width):
            sums[0, j] += out[i, j]
    return out, sums


@compiled
def pool(x: Array, ptr: Array) -> tuple[Array, Array]:
    """(mean, sum, max) of each graph's rows, and the row that holds each maximum."""
    graphs, width = len(ptr) - 1, x.shape[1]
    out = np.zeros((graphs, 3, width), np.float32)
    winners = np.zeros((graphs, width), np.int32)
    total, best = np.empty(width, np.float32), np.empty(width, np.float32)
    for g in range(graphs):
        if ptr[g] == ptr[g + 1]:
            continue
        total[:], best[:], winners[g] = 0, -np.inf, ptr[g]
        for i in range(np.uint64(ptr[g]), np.uint64(ptr[g + 1])):
            row = np.int32(i)
            for j in range(width):
                value, so_far, winner = x[i, j], best[j], winners[g, j]
                total[j] += value
                winners[g, j] = max(winner, row * np.int32(value > so_far))
                best[j] = max(value, so_far)
        for j in range(width):
            out[g, 0, j], out[g, 1, j], out[g, 2, j] = total[j] / (ptr[g + 1] - ptr[g]), total[j], best[j]
    return out.reshape(graphs, 3 * width), winners


@compiled
def pool_backward(grad: Array, ptr: Array, winners: Array) -> Array:
    graphs, width = winners.shape
    parts, out = grad.reshape(graphs, 3, width), np.empty((ptr[-1], width), np.float32)
    shared = np.empty(width, np.float32)
    for g in range(graphs):
        if ptr[g] == ptr[g + 1]:
            continue
        for j in range(width):
            shared[j] = parts[g, 0, j] / np.float32(ptr[g + 1] - ptr[g]) + parts[g, 1, j]
        for i in range(np.uint64(ptr[g]), np.uint64(ptr[g + 1])):
            for j in range(width):
                out[i, j] = shared[j]
        for j in range(width):
            out[winners[g, j], j] += parts[g, 2, j]
    return out


_TANH_ABOVE = np.array([13749310575, 1964187225, 64324260, 675675, 2145, 1], np.float32)
_TANH_BELOW = np.array([13749310575, 6547290750, 413513100, 7567560, 45045, 66], np.float32)


@compiled
def tanh(x: Array) -> Array:
    """The [11/10] Padé approximant, which is within 1e-6 of tanh, and vectorises as libm's does not."""
    values, out = x.ravel(), np.empty(x.size, np.float32)
    a, b = _TANH_ABOVE, _TANH_BELOW
    for i in range(x.size):
        value = min(max(values[i], np.float32(-9)), np.float32(9))
        s = value * value
        above = a[0] + s * (a[1] + s * (a[2] + s * (a[3] + s * (a[4] + s * a[5]))))
        below = b[0] + s * (b[1] + s * (b[2] + s * (b[3] + s * (b[4] + s * b[5]))))
        out[i] = min(max(value * above / below, -ONE), ONE)
    return out.reshape(x.shape)
