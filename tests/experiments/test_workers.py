import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch

import probgraph
from probgraph import GraphClassifier, InputError
from probgraph.experiments import FoldsFailed, cross_validate, load_run, workers
from tests.nn.graph_samples import QUICK, rings_and_stars

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(probgraph.__file__).parents[1]), "OMP_NUM_THREADS": "1"}


def run(**options):
    classifier = GraphClassifier(**QUICK, device="cpu")
    return cross_validate(classifier, *rings_and_stars(24), folds=4, repeats=3, **options)


@pytest.fixture(scope="module")
def unbroken():
    return run()


def wait_for(condition):
    deadline = time.monotonic() + 600
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def assert_same(result, unbroken):
    assert result.table.equals(unbroken.table) and result.predictions.equals(unbroken.predictions)


def test_a_run_in_processes_resumes_after_kill_9_and_leaves_no_worker(tmp_path, unbroken):
    script = "import sys; from tests.experiments.test_workers import run; run(out=sys.argv[1], jobs=2)"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], env=ENVIRONMENT) as process:
        try:
            wait_for(lambda: list(tmp_path.glob("folds/repeat*")) or process.poll() is not None)
            children = psutil.Process(process.pid).children()
        finally:
            process.kill()
    assert 0 < len(load_run(tmp_path).folds) < 12 and len(children) >= 2
    assert_same(run(out=tmp_path), unbroken)

    def ended(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(ended, children)))


def test_a_worker_that_dies_costs_only_its_fold(monkeypatch, unbroken):
    results = {(fold["repeat"], fold["fold"]): fold for fold in unbroken.folds}

    def replay(key):
        return os._exit(9) if key == (1, 2) else results[key]

    class LightPool(workers.ProcessPoolExecutor):
        """Real processes, which are spared importing torch."""

        def __init__(self, size, **options):
            super().__init__(size)

        def submit(self, function, job, fold, device):
            return super().submit(replay, fold.key)

    monkeypatch.setattr(workers, "ProcessPoolExecutor", LightPool)
    with pytest.raises(FoldsFailed, match="Repeat 1, fold 2: TerminatedWorkerError") as failed:
        run(jobs=2)
    assert len(failed.value.run.folds) == 11


def test_threads_and_cards_are_shared_out(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(workers, "cpu_count", lambda: 16)
    assert [workers.threads_each(jobs) for jobs in (2, 3, 20)] == [4, 2, 1]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [workers.device_for("auto", slot) for slot in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert [workers.device_for(device, 0) for device in ("cuda:1", "cpu")] == ["cuda:1", "cpu"]


@pytest.fixture
def cluster(tmp_path):
    """A real scheduler and two workers on loopback, each in an empty folder of its own."""
    pytest.importorskip("distributed")
    with ExitStack() as stack:

        def start(name, *arguments):
            (tmp_path / name).mkdir()
            local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            command = [sys.executable, "-m", "dask", *arguments, *local]
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path / name, env=ENVIRONMENT))
            stack.callback(process.kill)
            return process

        file = tmp_path / "scheduler.json"
        start("scheduler", "scheduler", "--port", "0", "--scheduler-file", file)
        wait_for(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        address = json.loads(file.read_text())["address"]
        options = "--nthreads", "1", "--no-nanny", "--local-directory", "."
        yield address, {name: start(name, "worker", address, "--name", name, *options) for name in "ab"}


def test_dask_finishes_when_a_busy_worker_is_killed(cluster, tmp_path, unbroken):
    from distributed import Client

    address, processes = cluster
    killed = []

    def kill_one(line):
        if line.startswith("Repeat") and not killed:
            busy = max(client.processing().items(), key=lambda item: len(item[1]))
            killed.append(len(busy[1]))
            processes[client.scheduler_info()["workers"][busy[0]]["name"]].kill()

    with Client(address, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=600)
        result = run(scheduler=address, out=tmp_path / "run", report=kill_one)
        assert killed[0] > 0 and len(client.nthreads()) == 1
    assert_same(result, unbroken)


def test_a_scheduler_that_cannot_be_reached_is_named(monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("Timed out")

    monkeypatch.setattr(pytest.importorskip("distributed"), "Client", refuse)
    with pytest.raises(InputError, match="No Dask scheduler answers at nowhere"):
        run(scheduler="nowhere")
