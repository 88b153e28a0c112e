import json
import re
from functools import cache

import numpy as np
import pandas as pd
import pytest

import raypath
from raypath.demo.reports import write_scanned_pdf
from raypath.errors import InputError
from raypath.inputs.report.masking_check import check_masking, masking_problems
from raypath.reports.cleaning.clean import clean
from raypath.reports.masking.mask import mask, plan_masking
from raypath.reports.reading.files import read_report
from raypath.study.input_settings import ReportInput
from tests.builders import in_process, prepare_here, train_here, tune_here, write_study

REPORT = {"kind": "report", "column": "report", "encoder": "minilm"}
KIDNEY = ["Renal cell carcinoma, clear cell type", "Papillary renal cell carcinoma"]


def measured(texts, names, terms=(), label="label"):
    """Masks texts as a study would, and gives the masked texts, the check and its problems."""
    classes = sorted(set(names))
    plan = plan_masking(label, classes, terms)
    masked = [mask(text, *plan).text for text in texts]
    check = check_masking(ReportInput(**REPORT, mask_terms=terms), masked, [classes.index(name) for name in names])
    return masked, check, masking_problems({"report": check}, classes)


def suggested(problem):
    return json.loads(re.search(r"`mask_terms: (\[.*\])`", problem)[1])


def numbered(statements, each=12):
    texts = [f"{statement}. It is {size} mm." for statement in statements for size in range(each)]
    return texts, [str(number) for number in range(len(statements)) for _ in range(each)]


@pytest.mark.parametrize(
    ("statements", "terms"),
    [
        (KIDNEY, {"clear cell", "papillary"}),
        (["Invasive ductal carcinoma", "Invasive lobular carcinoma"], {"ductal", "lobular carcinoma"}),
        (["Zorboma", "Quuxoma", "Blarghitis"], {"zorboma", "quuxoma", "blarghitis"}),
        (["Tubulocystic carcinoma", "Glassy cell carcinoma"], {"tubulocystic carcinoma", "glassy cell carcinoma"}),
        (["Carcinoma, tubulocystic type", "Carcinoma, foamy variant"], {"tubulocystic", "foamy"}),
        (["Melanoma is present", "No melanoma is present"], {"melanoma"}),
        (["Adenoma, soft", "Adenoma, firm", "Normal mucosa"], {"adenoma"}),
        (["Carcinoma, pT1a pN0", "Carcinoma, pT3 pN0"], {"stage"}),
    ],
)
def test_a_stated_label_is_refused_until_the_suggested_terms_are_masked(statements, terms):
    texts, names = numbered(statements)
    (problem,) = measured(texts, names)[2]
    assert terms <= set(suggested(problem))
    assert measured(texts, names, suggested(problem))[2] == []


def test_several_diagnoses_that_make_up_a_class_count_together():
    texts, _ = numbered(["Melanoma", "Sarcoma", "Lymphoma", "Lipoma", "Adenoma", "Papilloma"], each=20)
    (problem,) = measured(texts, ["bad"] * 60 + ["good"] * 60)[2]
    assert set(suggested(problem)) == {"melanoma", "sarcoma", "lymphoma", "lipoma", "adenoma", "papilloma"}


def test_the_suggestion_keeps_the_terms_that_were_given():
    assert suggested(measured(*numbered(KIDNEY), ["Jane Okonkwo"])[2][0])[0] == "Jane Okonkwo"


@pytest.mark.parametrize(
    "statements",
    [
        ["Carcinoma with necrosis, fibrosis and desmoplastic stroma", "Carcinoma with an intact capsule"],
        ["Invasive poorly differentiated carcinoma, grade 3", "Small encapsulated carcinoma, grade 1"],
        ["Carcinoma. CK7 and TTF-1 are positive", "Carcinoma. p40 is positive"],
        ["University of Oklahoma. Final diagnosis: carcinoma, pT1 pN0", "Mayo. Opinion: carcinoma"],
    ],
)
def test_findings_stains_and_templates_are_not_refused(statements):
    assert measured(*numbered(statements, each=40))[2] == []


@pytest.mark.parametrize("patients", [4, 8, 12, 20])
def test_small_cohorts_are_seldom_refused_by_chance(patients):
    rng = np.random.default_rng(patients)
    diagnoses, names = ["Melanoma", "Adenocarcinoma"], ["0", "1"] * (patients // 2)
    refusals = sum(bool(measured(rng.choice(diagnoses, patients).tolist(), names)[2]) for _ in range(200))
    assert refusals <= 2


def kidney_study(folder, classes="01", patients=16, **settings):
    rows = [{"id": f"p{n:02d}", "label": classes[n % 2], "report": f"{n}.txt"} for n in range(patients)]
    for number, row in enumerate(rows):
        (folder / row["report"]).write_text(f"{KIDNEY[number % 2]}. It is {number} mm. Margins are free.")
    return write_study(folder, rows, {"report": REPORT}, models=["tfidf"], case_pages=0, **settings)


def test_every_command_refuses_until_the_terms_are_masked_or_masking_is_off(tmp_path):
    path = kidney_study(tmp_path, tune={"space": {"c": [1, 10]}})
    (problem,) = raypath.check(path).problems
    assert not (tmp_path / "out").exists()
    assert problem.startswith("inputs.report: the reports in column 'report' still state the label")
    for command in (prepare_here, train_here, tune_here):
        with pytest.raises(InputError) as refusal:
            command(path)
        assert refusal.value.problems == (problem,)
    assert not (tmp_path / "out/mlflow.db").exists()
    assert raypath.check(path).problems == [problem]

    mended = f"inputs.report.mask_terms={json.dumps(suggested(problem))}"
    assert raypath.check(path, mended).problems == raypath.check(path, "inputs.report.mask=false").problems == []
    assert prepare_here(path, mended).audits["report"].summary == (
        "Masking made 16 deletions in 16 of 16 reports. The check found no diagnosis left in them that singles out a "
        "class."
    )
    unmasked = prepare_here(path, "inputs.report.mask=false")
    assert unmasked.audits["report"].summary == "The reports were not masked, so they may state the label."


def test_the_summary_says_when_nothing_was_deleted_or_could_be_checked(tmp_path):
    assert prepare_here(kidney_study(tmp_path, patients=6)).audits["report"].summary == (
        "Masking deleted nothing from the 6 reports. There are too few patients to check whether a diagnosis that is "
        "left tells the classes apart."
    )


def test_check_says_which_reports_are_checked_only_after_reading(tmp_path):
    path = kidney_study(tmp_path, ["CCRCC", "PRCC"])
    write_scanned_pdf(tmp_path / "0.pdf", [KIDNEY[0]], np.random.default_rng(0))
    (tmp_path / "cohort.csv").write_text((tmp_path / "cohort.csv").read_text().replace(",0.txt", ",0.pdf"))
    findings = raypath.check(path)
    assert findings.problems == []
    assert any("1 of 16 reports have not been read yet" in note for note in findings.notes)


def test_a_saved_model_masks_a_name_that_it_does_not_hold(tmp_path):
    path = kidney_study(tmp_path, ["CCRCC", "PRCC"], controls=False)
    for report in tmp_path.glob("*.txt"):
        report.write_text(report.read_text().replace("Margins", "Seen by Jane Okonkvo. Margins"))
    trained = train_here(path, "inputs.report.mask_terms=[Jane Okonkwo]")
    for card in (tmp_path / "out").rglob("model.json"):
        assert "okonk" not in card.read_text().lower()
    raypath.predict(
        tmp_path / "out/models/tfidf", tmp_path / "cohort.csv", tmp_path / "new", "case_pages=0", backend=in_process()
    )
    in_training = sorted(patient.read_text("report") for patient in trained.prepared.patients)
    assert sorted(text.read_text() for text in (tmp_path / "new").rglob("text.txt")) == in_training
    assert all("Seen by. Margins" in text for text in in_training)


@cache
def real_reports(real_data):
    reports = pd.read_parquet(real_data / "tcga-reports/reports.parquet")
    reports = reports[reports.n_chars >= 100]
    return reports.assign(text=[clean(read_report("a.txt", text.encode())).text for text in reports.text])


@pytest.mark.slow
def test_real_kidney_reports_are_masked_under_oncotree_codes_and_refused_under_numbers(real_data):
    kidney = real_reports(real_data).query("label in ('KIRC', 'KIRP', 'KICH')")
    subtype = re.compile(r"(?i)\bclear[ -]?cell|papillary|chromophobe")
    assert len(kidney) == 856
    assert sum(bool(subtype.search(text)) for text in kidney.text) > 740

    masked, _, problems = measured(kidney.text, kidney.label.map({"KIRC": "CCRCC", "KIRP": "PRCC", "KICH": "CHRCC"}))
    assert (problems, sum(bool(subtype.search(text)) for text in masked)) == ([], 0)

    numbers = kidney.label.map({"KIRC": "0", "KIRP": "1", "KICH": "2"})
    (problem,) = measured(kidney.text, numbers)[2]
    masked, _, problems = measured(kidney.text, numbers, suggested(problem))
    assert (problems, sum(bool(subtype.search(text)) for text in masked)) == ([], 0)


@pytest.mark.slow
def test_real_studies_whose_reports_do_not_state_the_label_are_not_refused(real_data):
    reports = real_reports(real_data)
    lung = reports.query("label in ('LUAD', 'LUSC')")
    mutated = lung.merge(pd.read_csv(real_data / "tcga-targets/targets.csv")[["case_id", "TP53"]]).dropna(subset="TP53")
    assert len(mutated) > 500
    assert measured(mutated.text, mutated.TP53.astype(str), label="TP53")[2] == []
    assert measured(lung.text, lung.label)[2] == []
    assert measured(reports.text, reports.label)[2] == []
