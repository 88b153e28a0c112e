import datetime
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypath.errors import InputError
from raypath.tables.table import read_table


def workbook(path, change=lambda sheet: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(sheet)
    book.save(path)
    return str(path)


def rewrite(path, *changes):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    for old, new in changes:
        assert any(old in part for part in parts.values())
        parts = {name: part.replace(old, new) for name, part in parts.items()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part)


def test_cells_become_the_text_that_they_show(tmp_path):
    def change(sheet):
        sheet["A8"].number_format = "000"
        sheet.merge_cells("C7:C8")
        sheet.merge_cells("A1:C1")

    rows = [["Spring cohort"], [], [" ID", "seen", "size"], [7, datetime.date(2024, 3, 1), 0.1 + 0.2], []]
    rows += [["NA", datetime.datetime(2024, 3, 1, 9, 30)], [8.0, True, 2], [9]]
    table = read_table(workbook(tmp_path / "t.xlsx", change, notes=[["About"]], data=rows), "id")
    assert table.columns == {
        "ID": ["7", "NA", "8", "009"],
        "seen": ["2024-03-01", "2024-03-01 09:30:00", "TRUE", ""],
        "size": ["0.3", "", "2", "2"],
    }
    assert table.lines == [4, 6, 7, 8]


@given(st.lists(st.integers(0, 10**14) | st.text("017eENA.", min_size=1), min_size=1, max_size=5))
def test_ids_stay_text(tmp_path_factory, ids):
    path = workbook(tmp_path_factory.mktemp("book") / "t.xlsx", data=[["id"], *([patient_id] for patient_id in ids)])
    assert read_table(path, "id").cells("id") == list(map(str, ids))


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = workbook(tmp_path / "t.xlsx", old=[["id"], [1]], new=[["id"], [2]])
    with pytest.raises(InputError, match=r"'old', 'new' each have.*t\.xlsx#old"):
        read_table(path, "id")
    assert read_table(f"{path}#New", "id").cells("id") == ["2"]
    with pytest.raises(InputError, match="Did you mean 'new'"):
        read_table(f"{path}#news", "id")


@pytest.mark.parametrize(
    ("cell", "calculated", "expected"),
    [
        (b'"><f>1+1</f><v>2</v>', False, "2"),
        (b'"><f>1-1</f><v>0</v>', True, "0"),
        (b'" t="str"><f>""</f><v></v>', True, ""),
        (b'"><f>1+1</f><v>0</v>', False, None),
        (b'"><f>1+1</f><v/>', True, None),
    ],
)
def test_a_formula_gives_its_saved_result_or_is_refused(tmp_path, cell, calculated, expected):
    path = workbook(tmp_path / "t.xlsx", data=[["id", "size"], ["a", 99]])
    replacements = [(b'" t="n"><v>99</v>', cell)]
    if calculated:
        replacements.append((b'fullCalcOnLoad="1"', b""))
    rewrite(path, *replacements)
    if expected is None:
        with pytest.raises(InputError, match="B2 of sheet 'data' is a formula"):
            read_table(path, "id")
    else:
        assert read_table(path, "id").cells("size") == [expected]


def test_wrongly_stated_dimensions_lose_no_row(tmp_path):
    path = workbook(tmp_path / "t.xlsx", data=[["id", "size"], ["a", 1], ["b", 2]])
    rewrite(path, (b'ref="A1:B3"', b'ref="A1:A1"'))
    assert read_table(path, "id").numbers("size") == [1, 2]


@pytest.mark.parametrize(("name", "message"), [("t.xlsx", "damaged"), ("t.xls", "Save it as .xlsx")])
def test_what_is_no_workbook_is_refused(tmp_path, name, message):
    (tmp_path / name).write_text("id\n1\n")
    with pytest.raises(InputError, match=message):
        read_table(str(tmp_path / name), "id")
