"""Where folds run: in this process, in several, or on a Dask cluster. Only the caller writes results."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import torch
from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor
from threadpoolctl import threadpool_limits

from probgraph.errors import InputError
from probgraph.experiments.folds import Fold, Job, run_fold
from probgraph.runtime import resolve_device

# Each fold with its result, or with what went wrong, in the order in which they end.
Outcomes = Generator[tuple[Fold, dict[str, Any] | BaseException], None, None]

_CONNECT_SECONDS = 15
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def device_for(device: str, slot: int) -> str:
    """Deal the cards round the workers, unless one card was named."""
    resolved = resolve_device(device)
    if resolved.type == "cuda" and resolved.index is None:
        return f"cuda:{slot % torch.cuda.device_count()}"
    return str(resolved)


def threads_each(jobs: int) -> int:
    return max(min(torch.get_num_threads(), cpu_count()) // jobs, 1)


def in_this_process(job: Job, folds: list[Fold]) -> Outcomes:
    for fold in folds:
        try:
            outcome: dict[str, Any] | Exception = run_fold(job, fold, job.classifier.device)
        except Exception as error:
            outcome = error
        yield fold, outcome


def in_processes(job: Job, folds: list[Fold], jobs: int) -> Outcomes:
    """One pool for each worker, so that a worker that dies takes only its own fold with it."""
    environment = dict.fromkeys(_THREAD_VARIABLES, str(threads_each(jobs)))
    waiting = iter(folds)
    pools: dict[int, ProcessPoolExecutor] = {}
    running: dict[Future, tuple[int, Fold]] = {}

    def start_next(slot: int) -> None:
        if (fold := next(waiting, None)) is None:
            return
        if slot not in pools:
            pools[slot] = ProcessPoolExecutor(
                1, initializer=_end_with, initargs=(os.getpid(),), env=environment
            )
        running[pools[slot].submit(run_fold, job, fold, device_for(job.classifier.device, slot))] = slot, fold

    try:
        for slot in range(min(jobs, len(folds))):
            start_next(slot)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                slot, fold = running.pop(future)
                if error := future.exception():
                    pools.pop(slot).shutdown(kill_workers=True)
                yield fold, error or future.result()
                start_next(slot)
    finally:
        for pool in pools.values():
            pool.shutdown(kill_workers=bool(running))


def _end_with(parent: int) -> None:
    """Stop this worker when its run is killed, rather than train on for nobody."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def on_dask(job: Job, folds: list[Fold], scheduler: str, report: Callable[[str], None]) -> Outcomes:
    try:
        import dask
        from distributed import Client, as_completed
    except ImportError:
        raise InputError("A scheduler needs Dask: in the checkout, pip install '.[dask]'.") from None
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {scheduler}: {error}") from None
    with client:
        count = len(client.nthreads())
        report(f"Dask workers: {count}." if count else "The scheduler has no workers yet. Waiting for some.")
        # The data is a task, not scattered: the scheduler can then hand it out again when its holder dies.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            data = client.compute(dask.delayed(job, traverse=False))
        futures = {client.submit(_on_worker, data, fold, pure=False): fold for fold in folds}
        for future in as_completed(futures, loop=client.loop):
            try:
                outcome = future.result()
            except Exception as error:
                outcome = error
            yield futures[future], outcome


def _on_worker(job: Job, fold: Fold) -> dict[str, Any]:
    # Dask runs one task on each of a worker's threads, and so each fold keeps to one.
    torch.set_num_threads(1)
    threadpool_limits(1, user_api="blas")
    return run_fold(job, fold, device_for(job.classifier.device, fold.number - 1))
