import hashlib
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypath.reports.masking.mask import Rules, mask, mask_list

TERMS = mask_list(["KIRC", "KIRP", "KICH", "LUAD", "LUSC"], [])


def test_everyday_class_names_are_not_masked():
    classes = ["yes", "No", "normal", "high", "Positive", "A", "0", "1.5", "II", "very_low", "not normal"]
    assert mask_list(classes, []) == ()


def test_list_is_sorted_and_holds_names_and_terms():
    assert mask_list(["foam_cell", "Oncocytoma"], ["High", " ", "foam  cell"]) == ("foam cell", "high", "oncocytoma")


@pytest.mark.parametrize("code", ["LUAD", "luad", "TCGA-LUAD", "tcga_luad"])
def test_subtype_codes_bring_their_terms(code):
    assert {"luad", "adenocarcinoma", "lepidic"} <= set(mask_list([code], []))


def test_a_code_that_is_a_word_brings_only_its_terms():
    assert mask("We read adenocarcinoma here", mask_list(["READ"], [])).text == "We read here"


@pytest.mark.parametrize(
    "written",
    [
        *("clear cell", "CLEAR CELLS", "Clear-cell", "clearcell", "c1ear ce11", "cl ear cell", "clear\ncell"),
        *("papil-\nlary", "papilary", "papi llary", "paplilary", "apillary", "micropapillary", "non-papillary"),
        *("chrornophobe", "CHROMOPHÓBE", "rhromophobe", "adenocarcinomas", "adenocarcjnama", "squarnous"),
        *("squamous cell carcinoma", "SCC", "ccRCC", "clear (conventional) cell", "conventional (clear) cell type"),
        *("clear cell and papillary", "clear (papillary) cell"),
        *("8310/3", "M-83103", "M8260/3", "(8140 / 3)", "ICD-O-3: 8070/3", "831713", "ICD-O-Code: 8260/3"),
    ],
)
def test_a_damaged_term_leaves_nothing(written):
    masked = mask(f"Shows {written} in fat.", TERMS)
    assert masked.text == "Shows in fat."
    assert masked.deleted >= 1


@pytest.mark.parametrize(
    "text",
    [
        "A capillary network, capillaries and renal papillae.",
        "Mononuclear cells and nuclear cell debris.",
        "The margin is clear. Cells are bland; see note.",
        "The type is unknown, and carcinoma is absent: no carcinoma.",
        "Adenoma, adenopathy and a small cell carcinoma in the back.",
        "Nodes 0/3, 8.3 x 10/3 cm, 18310/3, 8500 g, T-71000.",
        "Spacing  stays ( as it is ) , when nothing goes.",
    ],
)
def test_other_words_stay(text):
    masked = mask(text, TERMS)
    assert (masked.text, masked.deleted) == (text, 0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Carcinoma, clear cell type, grade 2.", "Carcinoma, grade 2."),
        ("Carcinoma, chromophobe type.", "Carcinoma."),
        ("Carcinoma (clear cell), grade 2", "Carcinoma, grade 2"),
        ("Carcinoma (papillary, grade 2)", "Carcinoma (grade 2)"),
        ("Carcinoma (grade 2, papillary)", "Carcinoma (grade 2)"),
        ("Carcinoma (clear) cell, 4 cm", "Carcinoma, 4 cm"),
        ('Labelled "papillary" mass', "Labelled mass"),
        ("Carcinoma - papillary\nSize: 2 cm", "Carcinoma\nSize: 2 cm"),
        ("Solid/papillary growth", "Solid growth"),
        ("Papillary, grade 1", "grade 1"),
        ("Lung.\nAdenocarcinoma.\nMargins free", "Lung.\nMargins free"),
        ("Type: adenocarcinoma, 8140/3", "Type:"),
        ("Papillaryrenal carcinomaChromophobe", "renal carcinoma"),
        ("Squamous cell no longer seen", "no longer seen"),
        ("adenocarcinoma", ""),
    ],
)
def test_no_gap_shows(text, expected):
    assert mask(text, TERMS).text == expected


def test_the_lung_subtypes_leave_the_same_text():
    first, second = (f"Invasive {name}, 2 cm." for name in ("adenocarcinoma", "squamous cell carcinoma"))
    assert mask(first, TERMS).text == mask(second, TERMS).text


NEUTRAL = st.lists(st.sampled_from(["tumor", "is", "2.5", "cm", "the", "a", "margin", "fat"]), min_size=1, max_size=6)


@given(NEUTRAL, st.sampled_from(["papillary", "chromophobe", "adenocarcinoma"]), st.data(), NEUTRAL)
def test_any_one_slip_is_found(before, term, data, after):
    place = data.draw(st.integers(1, len(term) - 2))
    damaged = term[:place] + data.draw(st.sampled_from(["", "x", "?", f" {term[place]}"])) + term[place + 1 :]
    assert mask(" ".join([*before, damaged, *after]), [term]).text == " ".join(before + after)


@given(
    st.lists(st.sampled_from(["papillary", "(papillary)", "papillary,", "(a papillary)", "clear (cell)", "a,", "b"]))
)
def test_no_run_of_terms_leaves_loose_punctuation(parts):
    assert not re.search(r"  |\( ?\)|, ?,| [,)]|\( |^,", mask(" ".join(parts), TERMS).text)


@given(st.text(), st.lists(st.text(max_size=14), max_size=3))
def test_any_text_and_terms_are_accepted(text, terms):
    text += " ".join(terms)
    assert len(mask(text, mask_list(terms, terms)).text) <= len(text) + 3


@pytest.mark.parametrize("unit", ["papillary ", "papillary", "(papillary) ", "8", "-", "clear "])
def test_repetitive_text_takes_no_long_time(unit):
    start = time.process_time()
    mask(unit * (50_000 // len(unit)), TERMS)
    assert time.process_time() - start < 3


def test_real_reports_no_longer_name_their_subtype(real_texts):
    names = re.compile(r"(?i)\bclear[ -]?cell|papillary|chromophobe|adenocarcinoma|squamous")
    assert sum(bool(names.search(text)) for text in real_texts) > 0.8 * len(real_texts)
    assert [found[0] for text in real_texts if (found := names.search(mask(text, TERMS).text))] == []


@pytest.mark.parametrize(
    ("classes", "terms", "texts"),
    [
        (
            ["Lung adenocarcinoma", "Lung squamous cell carcinoma"],
            [],
            ["Invasive adenocarcinoma.", "Invasive squamous carcinoma."],
        ),
        (["Adenocarcinoma", "Squamous"], [], ["Invasive adenocarcinoma.", "Invasive squamous cell carcinoma."]),
        (["Clear cell RCC", "Papillary RCC"], [], ["A clear cell renal tumor.", "A papillary renal tumor."]),
        (["Breast ductal carcinoma", "Breast lobular carcinoma"], [], ["A ductal carcinoma.", "A lobular carcinoma."]),
        (["0", "1"], ["glassy, foamy"], ["A glassy tumor.", "A foamy tumor."]),
    ],
)
def test_reports_that_differ_only_in_their_class_read_the_same_once_masked(classes, terms, texts):
    assert len({mask(text, mask_list(classes, terms)).text for text in texts}) == 1


# What commit 902eabf gave with these terms. Its saved models must go on masking so.
RELEASED_TERMS = ("adenocarcinoma", "clear cell", "jane okonkwo", "metastatic", "papillary", "scc")
RELEASED_TERMS += ("squamous cell carcinoma", "type 1")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No metastatic disease. Margins are free.", "No disease. Margins are free."),
        ("Type: adenocarcinoma. Predominantly papillary, stage IB.", "Type: Predominantly, stage IB."),
        ("Possible c1ear cell carcinoma (8310/3), seen by Jane Okonkvo.", "Possible carcinoma, seen by."),
    ],
)
def test_the_first_version_masks_as_it_was_released(text, expected):
    assert mask(text, RELEASED_TERMS, Rules(version=1)).text == expected


def test_the_first_version_masks_real_reports_as_it_was_released(real_texts):
    masked = "\0".join(mask(text, RELEASED_TERMS, Rules(version=1)).text for text in real_texts)
    assert hashlib.sha256(masked.encode()).hexdigest()[:16] == "0ae8d04a56cc73ee"
