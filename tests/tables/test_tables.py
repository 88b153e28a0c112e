import csv
import io
import math

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypath.errors import InputError
from raypath.storage.sheets import write_csv
from raypath.tables import formats
from raypath.tables.table import read_table

CLEAN = "id,label,size\n007,a,1.5\n7,b,\n1e3,a,2\nNA,b,3\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "cohort.csv").write_bytes(text.encode(encoding))
        return read_table(str(tmp_path / "cohort.csv"), "id")

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("1.5", "1,5"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Cohort, spring\n\n# exported\n" + CLEAN,
        CLEAN.replace("\n7", "\n,,\n\n7"),
        CLEAN.replace("id,label", " ID , Label").replace(",a,2", ", A ,2"),
        CLEAN.replace("7,b,\n", "7,b,[Not Available]\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",a,2", ",a.,2").replace("b,3", "b\0,3"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text):
    table = read(text)
    assert table.cells("id") == ["007", "7", "1e3", "NA"]
    assert table.categories("label") == ["a", "b", "a", "b"]
    assert table.numbers("size") == pytest.approx([1.5, math.nan, 2, 3], nan_ok=True)


def test_parquet_cells_become_text(tmp_path):
    pd.DataFrame({"id": ["007", "7"], "label": [0.0, 1.0], "size": [None, 2.5]}).to_parquet(tmp_path / "c.parquet")
    table = read_table(str(tmp_path / "c.parquet"), "id")
    assert table.columns == {"id": ["007", "7"], "label": ["0", "1"], "size": ["", "2.5"]}


@given(
    st.lists(
        st.lists(st.text('ab0 ,;"\n\té', min_size=1).map(lambda cell: f"x{cell}x"), min_size=3, max_size=3), min_size=1
    ),
    st.sampled_from(",;\t"),
)
def test_any_quoted_cell_comes_back(tmp_path_factory, rows, separator):
    content = io.StringIO()
    csv.writer(content, delimiter=separator).writerows([["id", "u", "v"], *rows])
    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_bytes(content.getvalue().encode())
    assert list(map(list, zip(*read_table(str(path), "id").columns.values(), strict=True))) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ids,label\n1,a\n", "no column 'id'. Did you mean 'ids'"),
        ("id,label,label\n1,a,b\n", "'label' appears twice"),
        ("id,size\n1,2,5\n", "line 2: it has 3 cells and the header 2"),
        ("id,age,size\n1,2\n", "line 2: it has 2 cells and the header 3"),
        ("id,size\n1,2\n2,<3\n", "line 3: '<3' in column 'size' is not a number"),
        ('id,size\n1,"1,234"\n2,56\n', "decimals or thousands"),
        ("id;size\n1;1,5\n2;1.234\n", "both '1,5' and '1.234'"),
        ('id,size\n1,"2\n2,3\n', "cannot be read as a table"),
        ("\n\n", "empty"),
        ("id,size\n1,2\nTotal,2\n", "line 3: this row holds totals"),
    ],
)
def test_an_ambiguous_table_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text).numbers("size")


def test_a_formulas_error_is_no_category(read):
    with pytest.raises(InputError, match="line 3: '#REF!'"):
        read("id,label\n1,a\n2,#REF!\n").categories("label")


def test_another_encoding_is_named(read):
    with pytest.raises(InputError, match="not UTF-8"):
        read("id,label\n1,é\n", "cp1252")


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_CELLS"])
def test_an_oversized_table_is_refused(read, monkeypatch, limit):
    monkeypatch.setattr(formats, limit, 10)
    with pytest.raises(InputError, match="may hold up to"):
        read(CLEAN)


@pytest.mark.parametrize(("suffix", "limit"), [("parquet", 50_000), ("xlsx", 100_000)])
def test_a_small_file_that_unpacks_beyond_the_limit_is_refused(tmp_path, monkeypatch, suffix, limit):
    frame, path = pd.DataFrame({"id": [f"{number}{'x' * 10_000}" for number in range(20)]}), tmp_path / f"t.{suffix}"
    (frame.to_parquet if suffix == "parquet" else frame.to_excel)(path)
    assert path.stat().st_size < limit
    monkeypatch.setattr(formats, "MAX_BYTES", limit)
    with pytest.raises(InputError, match="may hold up to"):
        read_table(str(path), "id")


def test_text_that_parquet_stores_once_is_held_once(tmp_path):
    pd.DataFrame({"id": ["a long text"] * 100}).to_parquet(tmp_path / "t.parquet")
    assert len(set(map(id, read_table(str(tmp_path / "t.parquet"), "id").cells("id")))) == 1


def test_a_cell_that_reads_like_the_id_column_is_no_header(read):
    table = read(",id,kind\n0,a,ID\n1,b,x\n")
    assert (table.cells("id"), table.row_names) == (["a", "b"], ["0", "1"])


@given(st.lists(st.text("'=+-@07.e,;\"", min_size=1), min_size=1))
def test_an_id_survives_being_written_and_read_back(tmp_path_factory, ids):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    write_csv(str(path), [{"id": patient_id, "label": "a"} for patient_id in ids])
    assert read_table(str(path), "id").cells("id") == ids
    assert not any(row[0].startswith(("=", "@")) for row in csv.reader(path.read_text().splitlines()))


def test_a_table_of_thousands_of_columns_is_read(tmp_path):
    (tmp_path / "wide.csv").write_text(
        "id," + ",".join(f"expression_of_gene_{n}" for n in range(9000)) + "\na" + ",1" * 9000
    )
    assert len(read_table(str(tmp_path / "wide.csv"), "id").columns) == 9001
