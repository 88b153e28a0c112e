import numpy as np
import pytest

import raypath
from raypath.demo.reports import write_scanned_pdf
from raypath.inputs.report import recipe
from tests.builders import prepare_here, write_study

TEXT = "Clear cell carcinoma (8310/3) with a glassy pattern. The margins are free of tumor."


@pytest.fixture
def study(tmp_path):
    def study(*texts):
        rows = [{"id": f"p{n}", "label": ["KIRC", "KIRP"][n % 2], "report": ""} for n in range(4)]
        for row, text in zip(rows, texts, strict=False):
            row["report"] = f"{row['id']}.txt"
            (tmp_path / row["report"]).write_bytes(text if isinstance(text, bytes) else text.encode())
        return write_study(tmp_path, rows, {"report": {"kind": "report", "column": "report", "encoder": "minilm"}})

    return study


def test_the_subtype_is_masked_by_default_and_kept_on_request(study, tmp_path):
    path = study(TEXT)
    text = prepare_here(path).patients[0].read_text("report")
    assert "margins are free" in text
    assert not any(word in text.lower() for word in ("clear", "8310"))
    assert "clear cell" in raypath.check(path).inputs["report"].mask_terms
    assert prepare_here(path, "inputs.report.mask=false").patients[0].read_text("report") == TEXT


def test_a_new_mask_term_never_repeats_ocr(study, tmp_path, monkeypatch):
    path = study(TEXT)
    write_scanned_pdf(
        tmp_path / "p0.pdf", ["The tumor has a glassy pattern.", "The margins are free."], np.random.default_rng(0)
    )
    (tmp_path / "cohort.csv").write_text((tmp_path / "cohort.csv").read_text().replace(".txt", ".pdf"))
    assert "glassy" in prepare_here(path).patients[0].read_text("report")
    monkeypatch.delattr(recipe, "read_report")
    prepared = prepare_here(path, "inputs.report.mask_terms=[glassy]")
    assert prepared.patients[0].read_text("report").startswith("The tumor has a pattern.")
    assert not prepared.ledger[0].reused


def test_empty_and_broken_reports_are_accounted_for_and_the_rest_finished(study):
    ledger = prepare_here(study(TEXT, " ", b"\xff\xfe\x00", "Clear cell.")).ledger
    assert [entry.status for entry in ledger] == ["done", "excluded", "failed", "excluded"]
    assert "UTF-8" in ledger[2].reason
    assert ledger[3].reason.startswith("no_text")
