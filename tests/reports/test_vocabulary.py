import re

import pytest

from raypath.reports.masking.mask import mask, mask_list, plan_masking


def masked(text, classes, label="label", terms=()):
    return mask(text, *plan_masking(label, classes, terms)).text


@pytest.mark.parametrize(
    "diagnoses",
    [
        {"CCRCC": "clear cell RCC", "PRCC": "papillary RCC, type 1", "CHRCC": "chromophobe RCC"},
        {"ChRCC": "chromophobe renal cell carcinoma", "ROCY": "oncocytoma"},
        {"ADC": "adenocarcinoma", "SCC": "squamous cell carcinoma", "SCLC": "small cell carcinoma"},
        {"IDC": "ductal carcinoma", "ILC": "lobular carcinoma", "NST": "carcinoma of no special type"},
        {"OSCC": "squamous cell carcinoma", "OLK": "leukoplakia", "ACYC": "adenoid cystic carcinoma"},
        {"COADREAD": "adenocarcinoma", "GIST": "gastrointestinal stromal tumor", "PANET": "neuroendocrine tumor"},
        {"HCC": "hepatocellular carcinoma", "IHCH": "cholangiocarcinoma"},
        {"HGSOC": "high-grade serous carcinoma", "EOV": "endometrioid carcinoma", "CCOV": "clear cell carcinoma"},
        {"serous": "serous carcinoma", "clear_cell": "clear cell carcinoma"},
        {"GBM": "glioblastoma", "ODG": "oligodendroglioma", "ASTR": "astrocytoma", "MNG": "meningioma"},
        {"BCC": "basal cell carcinoma", "MEL": "malignant melanoma", "CSCC": "squamous cell carcinoma"},
        {"PTC": "papillary thyroid carcinoma", "THFO": "follicular carcinoma", "THME": "medullary carcinoma"},
        {"PRAD": "acinar adenocarcinoma", "BLCA": "urothelial carcinoma", "SEM": "seminoma"},
        {"LMS": "leiomyosarcoma", "DDLS": "dedifferentiated liposarcoma", "SYNS": "synovial sarcoma"},
        {"DLBCL": "diffuse large B-cell lymphoma", "FL": "follicular lymphoma", "CHL": "Hodgkin lymphoma"},
        {"Lung SCC": "epidermoid carcinoma", "Lung ADC": "adenocarcinoma"},
    ],
    ids="/".join,
)
def test_the_diagnoses_that_classes_stand_for_leave_the_same_text(diagnoses):
    left = {masked(f"Shows {name}, 2 cm, with necrosis.", list(diagnoses)) for name in diagnoses.values()}
    assert left in ({"Shows, 2 cm, with necrosis."}, {"Shows RCC, 2 cm, with necrosis."})
    assert len(left) == 1


def test_a_code_that_is_a_word_or_unit_is_not_deleted():
    assert masked("All of 3 mm is read.", ["ALL", "MM", "READ"]) == "All of 3 mm is read."


def test_stage_and_grade_stay_unless_they_are_the_label():
    text = "Stage IB, pT2 pN0, grade 2, poorly differentiated."
    assert masked(text, ["KIRC", "KIRP"], "subtype") == masked(text, ["0", "1"], "tp53") == text


@pytest.mark.parametrize(
    ("label", "classes", "terms"),
    [
        *(("stage", ["0", "1"], []), ("ajcc_pathologic_t", ["1", "2"], []), ("pN", ["neg", "pos"], [])),
        *(("label", ["Stage I", "Stage II"], []), ("label", ["pT1", "pT2"], []), ("label", ["IA", "IIB"], [])),
        *(("label", ["I", "II", "III"], []), ("label", ["0", "1"], ["stage"])),
    ],
)
@pytest.mark.parametrize(
    "written",
    [
        *("stage IB", "pT2 pN0", "Pathologic stage: IIIA", "pT2aN0M0", "pTla NX MX", "T2 NO MX", "pT3 NO (0/10)"),
        *("ypT1c(m) pN1mi(sn) cM0", "STAGE 1a", "FIGO IIIC1", "pTis", "pT2N2MXG2", "AJCC stage group IV"),
    ],
)
def test_stage_is_deleted_when_it_is_the_label(label, classes, terms, written):
    assert masked(f"Carcinoma, {written}, 3 cm.", classes, label, terms) == "Carcinoma, 3 cm."


def test_words_that_look_like_a_stage_stay():
    text = "NO tumor. PT is well. The stage is unknown. TTF1, CK7 and T-71000."
    assert masked(text, ["0", "1"], "stage") == text
    assert masked("A pT3NO cancer", ["0", "1"], "stage") == "A cancer"
    assert masked("pT1b NO INVASION", ["0", "1"], "stage") == "NO INVASION"


@pytest.mark.parametrize(("label", "classes"), [("isup_grade", ["1", "2"]), ("y", ["G1", "G3"]), ("gleason", "67")])
@pytest.mark.parametrize(
    "written",
    [
        *("Fuhrman nuclear grade 2 of 4", "G3", "grade II/IV", "high-grade", "moderately to poorly differentiated"),
        *("Gleason score 3+4=7 (grade group 2)", "Gleason 7 (3+4)", "Histologic grade (Fuhrman): G2"),
    ],
)
def test_grade_is_deleted_when_it_is_the_label(label, classes, written):
    assert masked(f"Carcinoma, {written}, pT1.", classes, label) == "Carcinoma, pT1."


def test_codes_of_other_schemes_mask_as_tcgas_do():
    tcga = {"kirc", "kirp", "kich"}
    assert set(mask_list(["CCRCC", "PRCC", "CHRCC"], [])) == set(mask_list(sorted(tcga), [])) - tcga


def test_real_reports_no_longer_state_their_stage(real_texts):
    stated = re.compile(r"\b(?:p[TN][0-4]|[Ss]tage:? (?:I{1,3}|IV)[AB]?\b|T[1-4][ab]? ?N[0-3X])")
    assert sum(bool(stated.search(text)) for text in real_texts) > 0.4 * len(real_texts)
    left = [found[0] for text in real_texts if (found := stated.search(masked(text, "01", "stage")))]
    assert len(left) < 0.02 * len(real_texts), left
