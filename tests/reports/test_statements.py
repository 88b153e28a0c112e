import time

import pytest

from raypath.reports.masking.mask import mask, plan_masking

# Each of these says something that is no longer so once only "{}" is taken out of it.
QUALIFIED = [
    *("No {} disease", "NO EVIDENCE OF {} DISEASE", "Negative for {} tumor", "The nodes are free of {} tumor"),
    *("There isn't {} tumor", "Without {} growth", "Absence of {} tumor", "No evidence of\n{} disease"),
    *("{} tumor is not seen", "{} tumor was absent", "{} tumor: not identified", "{} tumor: no", "{} tumor:\nNone"),
    *("Possible {} carcinoma", "Suspicious for {} carcinoma", "Rule out {} carcinoma", "{} carcinoma?"),
    *("{} carcinoma cannot be excluded", "{} carcinoma is unlikely", "{} vs. solid tumor", "May be {} carcinoma"),
    *("History of {} carcinoma", "Focal {} carcinoma", "5% {} tumor", "Negative for: {} tumor"),
    *("No {} tumor, necrosis or invasion is seen", "No {} tumor, necrosis, ulcer", "No tumor with {} growth"),
    *("Necrosis, ulcer and {} tumor are not seen", "{} tumor, necrosis and ulcer are not seen"),
]


def masked(text, classes, terms=()):
    return mask(text, *plan_masking("label", classes, terms)).text


@pytest.mark.parametrize("statement", QUALIFIED)
@pytest.mark.parametrize(
    ("term", "classes", "terms"),
    [("metastatic", ["metastatic", "primary"], []), ("papillary", ["KIRC", "KIRP"], []), ("glassy", "01", ["glassy"])],
)
def test_a_denied_doubted_or_limited_term_takes_its_statement_with_it(statement, term, classes, terms):
    text = f"It is 2 cm. {statement.format(term)}. Margins are free."
    assert masked(text, classes, terms) == "It is 2 cm. Margins are free."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Carcinoma, clear cell type, with no invasion.", "Carcinoma, with no invasion."),
        ("Clear cell carcinoma without necrosis.", "carcinoma without necrosis."),
        ("Margins negative, clear cell carcinoma, grade 2.", "Margins negative, carcinoma, grade 2."),
        ("No invasion, but papillary growth.", "No invasion, but growth."),
        ("No invasion. Papillary growth.", "No invasion. growth."),
        ("Block No. 2: papillary carcinoma of 3 cm.", "Block No. 2: carcinoma of 3 cm."),
        ("Tumor invades fat, with no papillary growth.", "Tumor invades fat."),
        ("No papillary growth, margins are free.", "margins are free."),
        ("No necrosis, papillary growth, or invasion.", "No necrosis."),
        ("Negative for:\n- papillary tumor\n- necrosis", "Negative for:\nnecrosis"),
        ("A predominantly papillary tumor.", "A tumor."),
        ("Margin: papillary. Negative nodes.", "Margin. Negative nodes."),
    ],
)
def test_other_findings_stay_and_keep_their_meaning(text, expected):
    assert masked(text, ["KIRC", "KIRP"]) == expected


@pytest.mark.parametrize(
    ("classes", "terms", "word"),
    [
        (["metastatic", "primary"], [], "metastatic"),
        (["metastatic", "non-metastatic"], [], "metastases of the"),
        (["0", "1"], ["metastatic"], "metastatic"),
        (["ulcerated", "other"], [], "ulcerated"),
        (["OSCC", "normal"], [], "squamous"),
    ],
)
def test_what_is_left_does_not_show_whether_a_finding_was_present(classes, terms, word):
    statements = ["{} tumor is present", "No {} tumor", "Nodes: {} tumor in 2 of 9", "Nodes: negative for {} tumor"]
    left = {masked(f"It is 2 cm. {each.format(word)}. Margins are free.", classes, terms) for each in statements}
    assert left == {"It is 2 cm. Margins are free."}


@pytest.mark.parametrize("word", ["no", "negative"])
def test_a_negation_is_never_deleted_alone(word):
    text = "It is 2 cm. No invasion. Nodes are negative for tumor."
    expected = {"no": "It is 2 cm. Nodes are negative for tumor.", "negative": "It is 2 cm. No invasion."}
    assert masked(text, "01", [word]) == expected[word]


@pytest.mark.parametrize("unit", ["no metastatic ", "metastatic, ", "a: no glassy b ", "pT1 ", "stage ", "grade 1/"])
def test_repetitive_text_takes_no_long_time(unit):
    start = time.process_time()
    masked(unit * (20_000 // len(unit)), ["metastatic", "primary"], ["glassy", "stage", "grade"])
    assert time.process_time() - start < 3
