"""Numbers as laboratories and spreadsheets of any country write them."""

import csv
import io
import math
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raypath.errors import InputError
from raypath.inputs.table.recipe import TableRecipe
from raypath.study.input_settings import TableInput
from raypath.tables import formats
from raypath.tables import table as tables
from raypath.tables.table import read_table
from tests.tables.test_workbooks import workbook

NAN = math.nan


def table_of(folder, separator=";", **columns):
    rows = [["id", *columns], *([f"p{n}", *cells] for n, cells in enumerate(zip(*columns.values(), strict=True)))]
    if separator == "xlsx":
        return read_table(workbook(folder / "t.xlsx", data=rows), "id")
    with (folder / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return read_table(str(folder / "t.csv"), "id")


@pytest.mark.parametrize("separator", [";", "\t", ",", "xlsx"])
@pytest.mark.parametrize(
    ("cells", "others", "expected"),
    [
        (["1.250", "980"], ["1,5", "2"], [1250, 980]),
        (["1.250", "980"], ["1.5", "2"], [1.25, 980]),
        (["1,250", "980"], ["1.5", "2"], [1250, 980]),
        (["1,250", "980"], ["1,5", "2"], [1.25, 980]),
        (["1.250", "0.5"], ["1,5", "2"], [1.25, 0.5]),
        (["1.253", "980,5"], ["a", "b"], [1253, 980.5]),
        (["1.250", "2.500.000"], ["a", "b"], [1250, 2_500_000]),
        (["1,234.5", "-2,000"], ["a", "b"], [1234.5, -2000]),
        (["1 250", "12\xa0500,5"], ["a", "b"], [1250, 12_500.5]),
        (["1'250", "2’000.5"], ["a", "b"], [1250, 2000.5]),
        (["1\u202f250", "−４"], ["a", "b"], [1250, -4]),
        (["0.82e-120", "+1E+3"], ["a", "b"], [0.82e-120, 1000]),
        (["-", "Unknown"], ["a", "b"], [NAN, NAN]),
    ],
)
def test_separators_are_judged_over_the_whole_file(tmp_path, separator, cells, others, expected):
    np.testing.assert_array_equal(table_of(tmp_path, separator, x=cells, y=others).numbers("x"), expected)


@pytest.mark.parametrize("separator", [";", "\t", ",", "xlsx"])
def test_a_separator_that_nothing_explains_is_refused(tmp_path, separator):
    table = table_of(
        tmp_path, separator, x=["980", "1.250"], stations=["4,7", "none"], codes=["a", "b"], y=["2.5", "1"]
    )
    with pytest.raises(InputError, match=r"line 3: the point of '1.250' in column 'x'.*as '1250'.*as '1.2500'"):
        table.numbers("x")


def test_three_decimals_alone_are_doubted_only_among_semicolons(tmp_path):
    assert table_of(tmp_path, ",", x=["1.025", "1.010"]).numbers("x") == [1.025, 1.01]
    with pytest.raises(InputError, match="decimals or thousands"):
        table_of(tmp_path, ";", x=["1.025", "1.010"]).numbers("x")


@pytest.mark.parametrize("separator", ["\t", ",", "xlsx"])
def test_a_point_is_doubted_where_the_training_file_had_decimal_commas(tmp_path, separator):
    with pytest.raises(InputError, match="decimals or thousands"):
        table_of(tmp_path, separator, x=["1.250"], y=["2"]).matrix(["x"], expects_decimal_commas=True)
    assert table_of(tmp_path, separator, x=["1.250"], y=["2.5"]).matrix(["x"], expects_decimal_commas=True) == 1.25
    assert table_of(tmp_path, separator, x=["1.250"], y=["2,5"]).matrix(["x"], expects_decimal_commas=True) == 1250


def test_a_recipe_remembers_that_its_training_table_had_decimal_commas(tmp_path):
    training = table_of(tmp_path, "\t", x=["1.250", "980,5"])
    recipe = TableRecipe.for_table(TableInput(kind="table", columns=["x"]), training, reserved=["id"])
    saved = TableRecipe.model_validate_json(recipe.model_dump_json())
    with pytest.raises(InputError, match="decimals or thousands"):
        saved.bags(table_of(tmp_path, "\t", x=["1.250"]), "id", ["p0"])


def test_rows_that_are_left_out_still_tell_the_separator(tmp_path):
    assert table_of(tmp_path, x=["1.250", "980"], y=["1", "2,5"]).among([0]).numbers("x") == [1250]


def test_stored_numbers_have_no_separator_to_judge(tmp_path):
    table = table_of(tmp_path, "xlsx", x=[1.125, "1.250", 980], y=["2,5", 3.5, None])
    np.testing.assert_array_equal(table.matrix(["x", "y"]), [[1.125, 2.5], [1250, 3.5], [980, NAN]])
    pd.DataFrame({"id": ["a", "b"], "x": [1.125, 980], "y": ["2,5", "1.250 "], "z": [1, math.inf]}).to_parquet(
        tmp_path / "t.parquet"
    )
    table = read_table(str(tmp_path / "t.parquet"), "id")
    assert table.numbers("x") == [1.125, 980]
    np.testing.assert_array_equal(table.matrix(["y", "x", "z"], strict=False), [[2.5, 1.125, 1], [NAN, 980, NAN]])
    with pytest.raises(InputError, match="'inf' in column 'z'"):
        table.numbers("z")


@pytest.mark.parametrize("cell", ["10³", "1 25", "1.25.0", "1e999", "inf", "(4)", "1_000", "0x10", "12,34,567"])
def test_what_only_resembles_a_number_is_refused(tmp_path, cell):
    with pytest.raises(InputError, match=r"line 3: .* is not a number"):
        table_of(tmp_path, x=["1", cell]).numbers("x")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(-(10**9), 10**9), st.integers(0, 4)), min_size=1, max_size=6),
    st.sampled_from([".", ",", ".,", ",.", ", ", ".'", ",\xa0"]),
)
def test_a_number_in_any_notation_comes_back_or_is_refused(tmp_path_factory, drawn, marks):
    def written(digits, decimals):
        return f"{digits / 10**decimals:,.{decimals}f}".translate({ord("."): marks[0], ord(","): marks[1:]})

    cells = [written(*number) for number in drawn]
    table = table_of(tmp_path_factory.mktemp("table"), x=cells, y=[written(15, 1)] * len(cells))
    expected = [digits / 10**decimals for digits, decimals in drawn]
    found = table.matrix(["x"], strict=False)[:, 0]
    is_read = ~np.isnan(found)
    assert found[is_read].tolist() == np.array(expected)[is_read].tolist()
    assert is_read.all() or marks in (".,", ",.")


@pytest.mark.parametrize("filler", ["-", "Unknown", "not done", "<0.1", "n.d.", "nicht bestimmt"])
def test_a_column_stays_numeric_however_few_have_a_value(tmp_path, filler):
    table = table_of(tmp_path, ",", x=["0.5", "7", "12.25", *[filler] * 20])
    assert table.numeric_columns(["x"]) == ["x"]
    if filler in ("-", "Unknown", "not done"):
        np.testing.assert_array_equal(table.numbers("x"), [0.5, 7, 12.25, *[NAN] * 20])
    else:
        with pytest.raises(InputError, match=f"line 5: '{filler}' in column 'x' is not a number .20 such"):
            table.numbers("x")


@pytest.mark.parametrize(
    "cells", [["-", "+", "++"], ["-", "1", "1"], ["<40", "40-60", ">60"], ["0", "1+", "2+", "3+"], ["Unknown", "no"]]
)
def test_categories_that_resemble_numbers_stay_categories(tmp_path, cells):
    assert table_of(tmp_path, x=cells * 5).numeric_columns(["x"]) == []


def test_a_long_cell_is_read_but_never_quoted(tmp_path):
    report = "Invasive carcinoma, grade 2.\n" * 36_000 + "End"
    table = table_of(tmp_path, ",", x=["1", "2.5", report])
    assert table.cells("x")[2] == report
    with pytest.raises(InputError, match="characters>' in column 'x'") as caught:
        table.numbers("x")
    assert "carcinoma" not in str(caught.value)


def test_a_message_names_only_a_few_of_many_columns(tmp_path):
    names = [f"g{number}" for number in range(300)]
    table = table_of(tmp_path, **{name: ["1", "<2"] for name in names})
    for asked in (names, [f"{name}x" for name in names]):
        with pytest.raises(InputError, match=r"and 2\d\d more") as caught:
            table.matrix(asked)
        assert len(caught.value.problems) <= 11


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.text("1é ,\"'\n\r", max_size=3) | st.sampled_from(["id", "u"]), max_size=3), max_size=4),
    st.booleans(),
)
def test_a_wide_text_is_split_as_a_narrow_one_is(tmp_path_factory, rows, is_quoted):
    content = io.StringIO()
    csv.writer(content).writerows(rows)
    body = content.getvalue() if is_quoted else "\n".join(map(",".join, rows))
    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_bytes(f"Title\nid,u\n{body}".encode())

    def outcome():
        try:
            table = read_table(str(path), "id")
        except InputError as error:
            return str(error)
        return dict(table.columns), table.lines

    narrow = outcome()
    with patch.object(tables, "WIDE_TEXT_COLUMNS", 1):
        assert outcome() == narrow


def test_repeated_parquet_text_is_measured_before_it_is_spelled_out(tmp_path, monkeypatch):
    pd.DataFrame({"id": ["x" * 1000] * 1000}).to_parquet(tmp_path / "t.parquet")
    monkeypatch.setattr(formats, "MAX_BYTES", 100_000)
    with pytest.raises(InputError, match="may hold up to"):
        read_table(str(tmp_path / "t.parquet"), "id")
