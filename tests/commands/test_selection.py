"""`where`, and patients with no label."""

import re

import pytest

import raypath
from raypath import summaries
from raypath.errors import InputError
from tests.builders import FEATURES, feature_rows, in_process, prepare_here, train_here, write_study

INPUTS = {"bag": FEATURES, "clinical": {"kind": "table", "columns": ["age"]}}
OTHERS = [
    {"id": "k1", "label": "c", "cancer": "KIRC", "file": "nowhere.npy", "age": ">89"},
    {"id": "k2", "label": "#REF!", "cancer": "", "file": "0.npy"},
    {"id": "u1", "label": "", "cancer": "LUAD", "file": "gone.npy", "age": "old"},
    {"id": "p000", "label": "b", "cancer": "KIRC", "file": "second-tumour.npy"},
]
SENTENCE = (
    "2 patients not matching `where`; 1 row of the study's patients not matching `where`; 1 patient with no label"
)


@pytest.fixture
def rows(tmp_path):
    return [row | {"cancer": ("LUAD", "lusc.", "LUSC")[n % 3]} for n, row in enumerate(feature_rows(tmp_path))]


@pytest.fixture
def study(tmp_path, rows):
    where = {"Cancer": ["luad", "LUSC"]}
    return write_study(tmp_path, OTHERS + rows, INPUTS, where=where, models=["logistic"], controls=False, case_pages=0)


def test_those_left_out_are_counted_and_change_nothing(study, rows, tmp_path, capsys):
    findings = raypath.check(study)
    assert (findings.problems, findings.class_sizes) == ([], {"a": 12, "b": 12})
    summaries.checked(findings)
    assert SENTENCE in " ".join(capsys.readouterr().out.split())
    plan = prepare_here(study).plan
    alone = prepare_here(write_study(tmp_path, rows, INPUTS)).plan
    assert (plan.folds, plan.cohort.labels) == (alone.folds, alone.cohort.labels)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("where={cancers: LUAD}", "no column 'cancers'. Did you mean 'cancer'"),
        ("where={cancer: [LUAD, LUSCC]}", "has 'LUSCC' in column 'cancer'. Did you mean"),
        ("where={cancer: KIRC, id: u1}", "meets all"),
        ("where={cancer: []}", "give a value"),
    ],
)
def test_a_condition_that_nothing_meets_is_refused(study, override, message):
    (problem,) = raypath.check(study, override).problems
    assert message in problem


def test_one_value_is_compared_as_a_label_is(tmp_path, rows):
    rows = [row | {"batch": ("1.0", "1", "01")[n % 3]} for n, row in enumerate(rows)]
    findings = raypath.check(write_study(tmp_path, rows, INPUTS), "where.batch=1")
    assert (sum(findings.class_sizes.values()), len(findings.left_out.unmatched)) == (16, 8)


def test_a_joined_tables_rows_about_others_are_not_read(tmp_path, rows):
    lines = [f"{row['id']},{row['age']}" for row in rows]
    (tmp_path / "lab.csv").write_text("\n".join(["id,crp", *lines, "k1,<1", "u1,high"]))
    inputs = {"lab": {"kind": "table", "file": "lab.csv", "columns": "crp"}}
    assert not raypath.check(write_study(tmp_path, OTHERS + rows, inputs, where={"cancer": ["LUAD", "LUSC"]})).problems


@pytest.mark.slow
def test_the_report_counts_them_and_the_output_keeps_to_one_selection(study, rows, tmp_path, capsys):
    summaries.trained(train_here(study))
    assert SENTENCE in " ".join(capsys.readouterr().out.split())
    report = (tmp_path / "out/report.html").read_text()
    assert "2 patients not matching" in report
    assert "1 patient with no label" in report
    assert not raypath.check(study, "where={cancer: [lusc, LUAD]}").problems
    with pytest.raises(InputError, match="another `where`"):
        prepare_here(study, "where={cancer: LUSC}")

    write_study(tmp_path, [rows[0] | {"id": "new", "cancer": "KIRC"}], INPUTS)
    found = raypath.predict(
        tmp_path / "out/models/logistic", tmp_path / "cohort.csv", tmp_path / "new", backend=in_process()
    )
    assert found.answers[0].probabilities is not None


def test_a_bad_cell_in_a_row_that_is_left_out_does_not_stop_the_case_pages(tmp_path):
    rows = [{"id": f"p{n}", "label": "ab"[n % 2], "keep": "y", "sex": "MF"[n // 2 % 2]} for n in range(20)]
    rows.append({"id": "x", "label": "a", "keep": "n", "sex": "#REF!"})
    write_study(tmp_path / "other", rows, {})
    table = {"kind": "table", "columns": ["sex"]}
    inputs = {"in_cohort": table, "joined": table | {"file": "other/cohort.csv"}}
    models = [{"model": "logistic", "c": 1}]
    train_here(write_study(tmp_path, rows, inputs, where={"keep": "y"}, models=models, controls=False, case_pages=1))
    (page,) = (tmp_path / "out/cases").glob("*.html")
    assert len(re.findall(r">[MF]</td>", page.read_text())) == 2
