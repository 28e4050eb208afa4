"""Ctrl-C and a full disk, on real commands that are overwriting an earlier run."""

import shutil
import signal
from pathlib import Path

import pytest

from probgraph.cli.common import RunFolder
from tests.fixtures.answers import V1

COMMANDS = {
    "map": ("map", V1 / "inputs/table.csv", "--grid", "9x9", "--basis", "3x3"),
    "communities": ("communities", V1 / "inputs/edges.csv", "--clusters", 3, "--guide", "free"),
    "diagnose": ("diagnose", V1 / "runs/map", "--draws", 50),
}


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(params=COMMANDS)
def overwrite(request, cli, tmp_path):
    """Runs the command over earlier results; returns how it ended, and whether they are as they were."""
    out = shutil.copytree(V1 / "runs" / request.param.replace("diagnose", "map"), tmp_path / "run")
    for name in "posterior.nc", "report.html":
        (out / name).write_text("earlier")
    earlier = contents(out)
    return lambda: (cli(*COMMANDS[request.param], "--out", out, "--overwrite"), contents(out) == earlier)


def test_ctrl_c_while_writing(overwrite, monkeypatch):
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda *_, **__: signal.raise_signal(signal.SIGINT)
    )
    run, is_whole = overwrite()
    assert run.status == 130 and is_whole


def test_a_disk_that_fills(overwrite):
    resource = pytest.importorskip("resource")
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, earlier[1]))  # room for the model, not for a picture
    try:
        run, is_whole = overwrite()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)
    assert run.status == 2 and run.err.count("\n") == 1 and is_whole


def test_ctrl_c_waits_until_all_files_are_in_place(tmp_path, monkeypatch):
    folder, replace = RunFolder(tmp_path, "map", False), Path.replace
    for name in "ab":
        folder.file(name).write_text(name)
    monkeypatch.setattr(Path, "replace", lambda *paths: (replace(*paths), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        folder.commit()
    assert contents(tmp_path) == {"a": b"a", "b": b"b"}


def test_a_second_run_keeps_out_of_a_working_runs_folder(cli, tmp_path):
    RunFolder(tmp_path, "map", False)
    run = cli(*COMMANDS["map"], "--out", tmp_path)
    assert run.status == 2 and "Another run is working" in run.err


@pytest.mark.parametrize(
    "command",
    [*COMMANDS.values(), ("predict", V1 / "runs/communities"), ("demo",)],
    ids=lambda command: command[0],
)
def test_no_command_overwrites_unasked(cli, tmp_path, command):
    (tmp_path / "report.html").write_text("mine")
    run = cli(*command, "--out", tmp_path)
    assert run.status == 2 and "--overwrite" in run.err and contents(tmp_path) == {"report.html": b"mine"}
