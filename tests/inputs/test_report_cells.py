"""A cohort's column may hold the reports' text."""

from types import SimpleNamespace

import pandas as pd
import pytest

import raypath
from raypath import summaries
from raypath.inputs.report.cells import report_sources
from raypath.tables.table import Table
from tests.builders import in_process, prepare_here, read_csv, train_here, write_study

INPUTS = {"report": {"kind": "report", "column": "report", "encoder": "minilm"}}
SENTENCE = "The tumor is tan, and the margins are free."


def report(number):
    finding = ["invades the fat", "has a thin capsule"][number % 2]
    return f'MRN: 471100{number}\nThe "zebra" tumor, {number + 1} cm, {finding}.\n\nSee ../notes/a.pdf'


def rows_of(reports):
    return [{"id": f"p{n}", "label": ["KIRC", "KIRP"][n % 2], "report": text} for n, text in enumerate(reports)]


def kinds(*cells):
    table = Table("/data/cohort.csv", {"report": list(cells)}, list(range(len(cells))))
    sources = report_sources(table, "report", [f"p{row}" for row in range(len(cells))])
    return [source and ("file" if source.uris else "text" if source.text else "fails") for source in sources]


@pytest.mark.parametrize(
    "path",
    [
        *("reports/p1.pdf", "reports/p1.pfd", "reports/p1", "p1,pdf", "P001", "p1.pdf.", r"reports\final report"),
        *("My reports/Doe, J. final report of the left kidney.PDF", "s3://bucket/a report of a kidney", "a b.docx"),
        *("p1 final pathology report", "no report was found", "a.pdf\nb.pdf", "missing"),
    ],
)
def test_a_mistyped_path_or_a_note_among_files_is_never_a_report(path):
    assert kinds(path) != ["text"]
    assert kinds("a.pdf", path, SENTENCE, "NA") in (["file", kind, "text", None] for kind in ("file", "fails"))


def test_short_texts_count_among_texts_and_paths_stay_paths():
    short = ["Benign", "3/12 nodes", "ER/PR positive", "pT2", "Nul\0here"]
    assert kinds(*[SENTENCE] * 3, *short, "reports/p1.pfd", "p1.pdf") == ["text"] * 8 + ["file"] * 2
    assert kinds("Benign tissue.") == kinds("肿瘤局限于肾脏。") == kinds("Size: 2 cm, grade 3") == ["text"]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_a_cell_gives_what_a_file_with_its_text_gives(tmp_path, suffix):
    (tmp_path / "p0.txt").write_text(report(1))
    rows = rows_of(["p0.txt", report(1).replace("\n", "\r\n"), report(2), "reports/p3.pdf"])
    study, cohort = write_study(tmp_path, rows, INPUTS, cohort=f"cohort.{suffix}"), pd.DataFrame([*rows, rows[1]])
    write = {"csv": cohort.to_csv, "xlsx": cohort.to_excel, "parquet": cohort.to_parquet}[suffix]
    write(tmp_path / f"cohort.{suffix}", index=False)
    [problem] = raypath.check(study).problems
    assert "there is no p3.pdf" in problem
    prepared = prepare_here(study)
    assert [entry.status for entry in prepared.ledger] == ["done", "done", "done", "failed"]
    assert prepared.patients[1].read_text("report") == prepared.patients[0].read_text("report")
    assert prepared.patients[1].read_text("report").startswith('The "zebra" tumor, 2 cm, has a thin capsule.')


def test_bags_follow_the_text_and_identical_texts_are_duplicates(tmp_path):
    texts = [SENTENCE * 6, report(1), SENTENCE * 6, report(3), report(4), report(5)]
    prepared = prepare_here(write_study(tmp_path, rows_of(texts), INPUTS))
    assert [list(group.labels) for group in prepared.duplicates] == [["p0", "p2"]]
    moved = prepare_here(write_study(tmp_path, rows_of([report(9), *texts[:0:-1]]), INPUTS))
    assert [entry.reused for entry in moved.ledger] == [False] + [True] * 5


@pytest.mark.slow
def test_a_study_trains_and_predicts_and_quotes_no_cell(tmp_path, capsys, caplog):
    from raypath.tracking.model_script import RaypathModel

    study = write_study(
        tmp_path, rows_of([*map(report, range(12)), "MRN: 4711001\nPage 1 of 1"]), INPUTS, models=["tfidf"]
    )
    summaries.checked(raypath.check(study))
    trained = train_here(study, "case_pages=0")
    summaries.prepared(trained.prepared)
    output = tmp_path / trained.study.output
    reports = [report(20), report(21), "zebra tumor", "gone.pdf", "lost.pdf"]
    pd.DataFrame({"id": list("abcde"), "report": reports}).to_csv(tmp_path / "new.csv", index=False)
    raypath.predict(output / "models/tfidf", tmp_path / "new.csv", out=tmp_path / "new", backend=in_process())
    predicted = {row["patient"]: row["predicted"] for row in read_csv(tmp_path / "new/predictions.csv")}
    assert predicted == {"a": "KIRC", "b": "KIRP", "c": "", "d": "", "e": ""}
    registered = RaypathModel()
    registered.load_context(SimpleNamespace(artifacts={"model": str(output / "models/tfidf")}))
    answers = registered.predict(None, pd.DataFrame({"id": ["a", "b"], "report": reports[:2]}))
    assert list(answers.predicted) == ["KIRC", "KIRP"]
    records = [*output.glob("*.*"), *output.rglob("manifest.json"), *output.rglob("model.json")]
    records += (tmp_path / "new").glob("*.csv")
    written = b"".join(path.read_bytes() for path in records if path.is_file()).decode(errors="replace")
    assert "cohort.csv, line" in written
    for place in (written, "".join(capsys.readouterr()), caplog.text, repr(trained.plan.listings)):
        assert "zebra" not in place
        assert "471100" not in place
