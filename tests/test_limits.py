"""Past a limit, the refusal comes first. Each case would need far more memory than the cap leaves it."""

import sys
import zipfile
from contextlib import contextmanager

import numpy as np
import openpyxl
import psutil
import pyarrow.parquet
import pytest
from scipy import sparse

from probgraph import GTM, OSBM, InputError
from probgraph.files import limits
from probgraph.files.collections import read_collection
from probgraph.files.tables import read_table

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")


@contextmanager
def memory_cap(spare_megabytes=300):
    earlier = resource.getrlimit(resource.RLIMIT_AS)
    in_use = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (in_use + spare_megabytes * 2**20, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, earlier)


def huge(path):
    with path.open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)  # sparse, so it takes no room


def many_rows(path):
    path.write_bytes(b"1 2\n" + b"\n" * limits.MAX_ROWS)


def bomb(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("X_A.txt", "1, 2")
        archive.filelist[0].file_size = limits.MAX_BYTES + 1


def long_parquet(path):
    pyarrow.parquet.write_table(pyarrow.table({"a": pyarrow.nulls(limits.MAX_ROWS + 1)}), path)


def wide_sheet(path):
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in [[None] * 16_383 + [1], *[[1]] * (limits.MAX_CELLS // 16_384)]:
        sheet.append(row)
    book.save(path)


def text(content):
    return lambda path: path.write_text(content)


@pytest.mark.parametrize(
    ("command", "name", "write", "options", "message"),
    [
        ("map", "t.csv", huge, (), "limit is 4 GiB"),
        ("map", "t.csv", many_rows, (), "limit is 100,000,000 rows"),
        ("map", "t.parquet", long_parquet, (), "limit is 100,000,000 rows"),
        ("map", "t.xlsx", wide_sheet, (), "500,000,000 cells"),
        ("map", "t.xlsx", bomb, (), "unpacks to"),
        ("map", "t.csv", huge, ("--grid", "9000x9000"), "limit is 40,000"),
        ("map", "t.csv", huge, ("--basis", "900x900"), "limit is 2,500"),
        ("communities", "g.txt", many_rows, (), "limit is 100,000,000 rows"),
        ("communities", "g.graphml", huge, (), "limit is 4 GiB"),
        ("communities", "g.net", text("*Vertices 10000001\n*Edges\n1 2\n"), (), "10,000,000 nodes"),
        (
            "communities",
            "g.mtx",
            text("%%MatrixMarket matrix array real general\n20000 20000\n"),
            (),
            "limit",
        ),
        ("communities", "g.txt", huge, ("--clusters", 10**6), "at most 256 clusters"),
        ("communities", "g.txt", huge, ("--max-clusters", 10**6), "at most 256 clusters"),
    ],
)
def test_commands_refuse_in_one_line(cli, tmp_path, command, name, write, options, message):
    write(tmp_path / name)
    with memory_cap():
        run = cli(command, tmp_path / name, *options, "--out", tmp_path / "out")
    (tmp_path / name).unlink()
    assert run.status == 2 and message in run.err and run.err.count("\n") == 1


def test_a_zip_of_graphs_is_not_unpacked(tmp_path):
    bomb(tmp_path / "graphs.zip")
    with memory_cap(), pytest.raises(InputError, match="unpacks to"):
        read_collection(tmp_path / "graphs.zip")


def test_an_npy_file_is_not_read(tmp_path):
    np.lib.format.open_memmap(tmp_path / "t.npy", "w+", np.uint8, (limits.MAX_CELLS // 100 + 1, 100))
    with memory_cap(600), pytest.raises(InputError, match="limit"):  # mapping it takes addresses, not memory
        read_table(tmp_path / "t.npy")


@pytest.mark.parametrize(
    ("estimator", "data"),
    [
        (GTM(grid=(10**5, 10**5)), np.eye(3)),
        (GTM(), np.broadcast_to(0.0, (10**4, 10**6))),
        (OSBM(2), sparse.coo_array((10**9, 10**9))),
        (OSBM(250, structure="assortative"), sparse.coo_array(([1], ([0], [1])), shape=(10**6, 10**6))),
        (OSBM(200, structure="full"), np.eye(9, k=1)),
        (OSBM(2, bound="pairwise"), sparse.eye_array(10**5, k=1)),
    ],
    ids=["lattice", "columns", "nodes", "nodes times clusters", "full clusters", "pairs"],
)
def test_estimators_refuse(estimator, data):
    with memory_cap(), pytest.raises(InputError, match=r"limit|at most"):
        estimator.set_params(device="cpu").fit(data)


def test_running_out_of_memory_within_the_limits_gets_one_line(cli, tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n3,5\n4,4\n")
    with memory_cap():
        run = cli(
            "map", tmp_path / "t.csv", "--grid", "200x200", "--basis", "50x50", "--out", tmp_path / "out"
        )
    assert run.status == 2 and run.err.startswith("probgraph: Out of memory.")
