import ast
import subprocess
import sys
from pathlib import Path

import pytest

import probgraph

ROOT = Path(probgraph.__file__).parent
LAYERS = ["cli", "diagnostics", "experiments", "estimators", "nn", "inference", "models"]


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (parts[1] for parts in names if parts[0] == "probgraph" and len(parts) > 1)


@pytest.mark.parametrize("package", [*LAYERS[1:], "files", "plots"])
def test_imports_run_one_way(package):
    above = LAYERS[: LAYERS.index(package)] if package in LAYERS else LAYERS
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    assert not [(path.name, name) for path in paths for name in imported_packages(path) if name in above]


@pytest.mark.parametrize(
    ("code", "also_absent"),
    [
        ("from probgraph.cli.app import app; app(['--help'], standalone_mode=False)", {"torch", "pandas"}),
        (
            "from probgraph import GTM, OSBM, read_graph; GTM(max_iter=2, tol=0).fit([[0], [1], [3]])",
            {"dask"},
        ),
    ],
)
def test_heavy_libraries_wait_until_they_are_needed(code, also_absent):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "probgraph" in loaded
    assert not ({"jax", "arviz", "torch_geometric", "matplotlib"} | also_absent).intersection(loaded)
