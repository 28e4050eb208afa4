import numpy as np
import pandas as pd
import pytest

from probgraph import InputError
from probgraph.files.tables import read_table

CLEAN = "name,a,b,kind\n007,1.5,-2,x\n7,0.25,,y\nNA,3,40,=1+1\n"
VALUES = [[1.5, -2], [0.25, np.nan], [3, 40]]


@pytest.fixture
def read(tmp_path):
    def read_text(text, **options):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / "t.csv", **options)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("name", "Name").replace("kind", " KIND"),
        CLEAN.replace("\n7", "\n\n,,,\n7"),
        "Samples of May\n\n" + CLEAN,
        "Samples, May\n" + CLEAN,
        "Samples of May,,,\n" + CLEAN,
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",,", ",n/a,").replace("-", "−"),
    ],
)
def test_tables_as_people_save_them(read, text):
    table = read(text, label="kind", id="name")
    np.testing.assert_array_equal(table.features, VALUES)
    assert (table.ids, table.labels) == (["007", "7", "NA"], ["x", "y", "=1+1"])


@pytest.mark.parametrize(("suffix", "method"), [("xlsx", "to_excel"), ("parquet", "to_parquet")])
def test_binary_tables(tmp_path, suffix, method):
    frame = pd.DataFrame(VALUES, columns=["a", "b"], index=pd.Index(["007", "7", "NA"], name="id"))
    getattr(frame.assign(note="text"), method)(tmp_path / f"t.{suffix}")
    table = read_table(tmp_path / f"t.{suffix}")
    np.testing.assert_array_equal(table.features, VALUES)
    assert table.ids == ["007", "7", "NA"]
    assert "Ignored text or empty columns: note." in table.notes


def test_npy_and_text_give_the_same_bits(tmp_path):
    values = np.random.default_rng(0).normal(size=(50, 3))
    np.save(tmp_path / "t.npy", values)
    np.savetxt(tmp_path / "t.txt", values)
    pd.DataFrame(values).to_csv(tmp_path / "indexed.csv")
    pd.DataFrame(values).to_csv(tmp_path / "plain.csv", index=False)
    for name in ("t.npy", "t.txt", "indexed.csv", "plain.csv"):
        np.testing.assert_array_equal(read_table(tmp_path / name).features, values)


def test_numbers_as_names_and_rows_without_a_header(read):
    assert list(read("sample,400,402,404\ns1,3,1,2\ns2,5,1,2\n").features) == ["400", "402", "404"]
    assert len(read("5.1,3.5,1.4,setosa\n4.9,3.0,1.4,setosa\n").features) == 2


def test_asked_columns_come_in_the_asked_order(read):
    assert read("A,extra,B\n1,2,3\n", columns=["b", "a"]).features.to_dict("list") == {"b": [3], "a": [1]}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b\n1,2\n\n3,oops\n5,6\n", {}, "row 4, column 'b': 'oops'"),
        ("a,b\n1,5%\n3,6%\n", {}, "row 2, column 'b': '5%'"),
        ("a;b\n1,234;2\n3,456;4\n", {}, "--decimal"),
        ("a;b\n1.234;2,5\n", {"decimal": ","}, "'1.234'.*without thousands"),
        ("a;b\n1,228.1;2\n", {}, "without thousands"),
        ("a;b\n1.228,1;2,5\n", {}, "without thousands"),
        ("a;b\n1\xa0228;2,5\n", {}, "without thousands"),
        ("a;b\n5,94;2.095\n", {}, "one decimal mark throughout"),
        ("a;b\n5,94;2\n", {"decimal": "."}, "'5,94' is not a plain number"),
        ("a,b\n1,inf\n", {}, "row 2, column 'b' is infinite"),
        ("a,b\n1,2\n3,4,5\n6,7\n", {}, "line 3 has 3 cells"),
        ("a,b\n1,2\n3,4\n5,7\n9,13\n", {}, "row 5 is a row of totals"),
        ("id,a\nx,1\ny,2\nTotal,3\n", {}, "row 4 is a row of totals"),
        ("a,a\n1,2\n", {}, "several columns named 'a'"),
        ("a,b\n", {}, "no rows"),
        ("a,b\nx,y\n", {}, "no numeric column"),
        ("a,b\n1,2\n", {"label": "c"}, "no column 'c'. Its columns: a, b"),
        (CLEAN.encode("utf-16"), {}, "UTF-8"),
    ],
)
def test_bad_tables_name_the_cause(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "npy"])
def test_foreign_bytes_are_refused(tmp_path, suffix):
    (tmp_path / f"t.{suffix}").write_text(CLEAN)
    with pytest.raises(InputError, match="damaged"):
        read_table(tmp_path / f"t.{suffix}")


def test_a_cover_sheet_is_passed_over(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"Exported in May": ["by the lab"]}).to_excel(book, sheet_name="Cover", index=False)
        pd.DataFrame(VALUES, columns=["a", "b"]).to_excel(book, sheet_name="Data", index=False)
    table = read_table(tmp_path / "t.xlsx")
    np.testing.assert_array_equal(table.features, VALUES)
    assert "Read sheet 'Data' only, of 2." in table.notes


def test_labels_that_look_alike_are_pointed_out(read):
    table = read("a,kind\n1,fox\n2,Fox.\n4,hen\n", label="kind")
    assert table.labels == ["fox", "Fox.", "hen"] and "'fox' and 'Fox.'" in table.notes[-1]
