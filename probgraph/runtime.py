"""Where a computation runs, and where its randomness comes from."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

import numpy as np
import torch

from probgraph.errors import InputError

RandomState = int | np.random.RandomState | np.random.Generator | None


def resolve_device(device: str | torch.device) -> torch.device:
    """Turn ``"auto"`` into a CUDA device where there is one, and check any other name."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        resolved = None
    # Statistics are summed in float64, which Apple's MPS lacks.
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise InputError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {device!r}.")
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device {device!r} is not available: torch sees {torch.cuda.device_count()} CUDA devices."
        )
    return resolved


def resolve_seed(random_state: RandomState) -> int:
    """One integer seed. ``None`` takes fresh entropy and leaves the global generators alone."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    if isinstance(random_state, Integral) and 0 <= random_state < 2**32:
        return int(random_state)
    raise InputError(
        f"random_state must be None, a NumPy generator or an integer in [0, 2**32); got {random_state!r}."
    )


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators, which Pyro and dropout use, and restore the caller's afterwards."""
    cards = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=cards):
        torch.default_generator.manual_seed(seed)
        for card in cards:
            with torch.cuda.device(card):
                torch.cuda.manual_seed(seed)
        yield
