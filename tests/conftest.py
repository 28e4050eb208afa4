import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from probgraph.cli.app import main

# Test processes run side by side, so each keeps to one thread. Subprocesses inherit these.
os.environ.update(OMP_NUM_THREADS="1", MPLBACKEND="Agg")
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data sets, which are not ours to ship."""
    folder = Path(os.environ.get("PROBGRAPH_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real data sets are absent; set PROBGRAPH_DATA to their folder")
    return folder


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process, and return its ``status``, ``out`` and ``err``."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["probgraph", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stopped.value.code or 0, out=out, err=err)

    return run
