import pytest

import raypath
from benchmarks import real_cohorts
from raypath import summaries

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


def test_in_the_demo_fusion_beats_each_single_input(tmp_path, capsys):
    trained = raypath.run_demo(tmp_path / "demo")
    assert summaries.trained(trained)
    assert "synthetic" in capsys.readouterr().out
    for model in ("mpath_net", "logistic"):
        fused = trained.results[model].estimates[0]
        assert fused.n == 72
        assert all(fused.low > trained.results[f"{model}-{name}"].estimates[0].high for name in ("slide", "report"))


def test_every_real_slide_and_pdf_is_prepared_and_then_reused(real_data, tmp_path):
    study = real_cohorts.files(real_data, tmp_path)
    prepared = raypath.prepare(study)
    assert [entry.status for entry in prepared.ledger] == ["done"] * 12
    assert min(entry.instances for entry in prepared.ledger if entry.input == "slide") >= 20
    texts = [patient.read_text("report").lower() for patient in prepared.patients]
    assert min(map(len, texts)) > 300
    assert not [term for term in ("clear cell", "chromophobe", "tcga-") for text in texts if term in text]
    assert all(entry.reused for entry in raypath.prepare(study).ledger)
