import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import save_file

from probgraph import InputError, load
from probgraph.files import archive
from probgraph.files.archive import read_archive, write_archive
from probgraph.files.writing import atomic_path, write_csv


def test_values_come_back_exactly(tmp_path):
    plain = {"ids": ["007", 7, 7.5, (1, "a"), None, True, "=1+1"], 3: {"inf": float("inf")}}
    arrays = {
        "strided": np.arange(6.0).reshape(2, 3).T,
        "empty": np.zeros((2, 0), int),
        "text": np.array(["a", "é"]),
    }
    write_archive(tmp_path / "a", {"plain": plain, "arrays": arrays, "tensor": torch.tensor(2.5)})
    back = read_archive(tmp_path / "a")
    assert repr(back["plain"]) == repr(plain)
    assert torch.equal(back["tensor"], torch.tensor(2.5))
    for name, array in arrays.items():
        np.testing.assert_array_equal(back["arrays"][name], array, strict=True)


def test_cut_foreign_and_newer_files_are_refused(tmp_path, monkeypatch):
    write_archive(tmp_path / "whole", {"x": np.ones(100)})
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:-50])
    save_file({"x": np.ones(3)}, tmp_path / "foreign")
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", 99)
        write_archive(tmp_path / "newer", {})
    write_archive(tmp_path / "partial", {"kind": "GTM", "settings": {}, "state": {}})
    messages = {
        "partial": "damaged",
        "cut": "cut short",
        "foreign": "not saved by",
        "newer": "Upgrade",
        "whole": "not hold",
        "no": "not a file",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            load(tmp_path / name)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_write_leaves_the_earlier_file(tmp_path, failure):
    (tmp_path / "a").write_text("earlier")
    with pytest.raises(type(failure)), atomic_path(tmp_path / "a") as temporary:
        temporary.write_text("half")
        raise failure
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "earlier")]


def test_formulas_are_inert_in_csv(tmp_path):
    write_csv(tmp_path / "t.csv", pd.DataFrame({"=id": ["=1+1", "-1", "@a", "007"], "x": [-1.5, 0, 1, 2]}))
    assert (tmp_path / "t.csv").read_text().split() == [
        "'=id,x",
        "'=1+1,-1.5",
        "-1,0.0",
        "'@a,1.0",
        "007,2.0",
    ]
