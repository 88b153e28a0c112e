import json
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypath.reports.masking.mask import mask, plan_masking

PRIVATE = ["Jane Okonkwo", "Lee", "glassy", "tubulocystic", "Müller"]
TERMS, RULES = plan_masking("label", ["KIRC", "KIRP"], [*PRIVATE, "Melanoma", "kirc"])


def test_only_vocabulary_and_class_names_stay_readable():
    stored = json.dumps([TERMS, asdict(RULES)]).lower()
    assert {"melanoma", "kirc"} <= set(TERMS)
    assert len(RULES.hashed) == len(PRIVATE)
    assert not any(word in stored for word in ("jane", "okon", "lee", "glass", "tubulo", "ller"))


def test_hashes_depend_on_the_study_and_not_on_the_order_of_its_terms():
    assert plan_masking("label", "ab", PRIVATE) == plan_masking("label", "ab", PRIVATE[::-1])
    first, second = (plan_masking("label", classes, ["Okonkwo"])[1].hashed[0].digests for classes in ("ab", "ac"))
    assert set(first.split()).isdisjoint(second.split())


@pytest.mark.parametrize(
    "written",
    [
        *("Jane Okonkwo", "JANE OKONKW0", "JaneOkonkwo", "Jane Okonkvo", "Jane Okokwo", "Jane Oknokwo", "Lee", "LEE's"),
        *("g1as sy", "Glassy", "tubulo-\ncystic", "microtubulocystic", "tubulocystics", "Muller", "Rnüller"),
    ],
)
def test_a_hashed_term_is_found_as_a_readable_one_is(written):
    text = f"Seen by {written} today."
    assert mask(text, TERMS, RULES).text == mask(text, PRIVATE).text == "Seen by today."


@pytest.mark.parametrize("text", ["A leek.", "Jane sleeps.", "Glass, classy.", "Le e.", "Tubular and cystic."])
def test_other_words_stay(text):
    assert mask(text, TERMS, RULES).text == text


@given(st.sampled_from(["tubulocystic", "okonkwoland"]), st.data())
def test_any_one_slip_is_found(term, data):
    place = data.draw(st.integers(1, len(term) - 2))
    slip = data.draw(st.sampled_from(["", "x", "?", f" {term[place]}", f"{term[place]}x"]))
    text = f"A {term[:place]}{slip}{term[place + 1 :]} mass."
    assert mask(text, *plan_masking("label", "01", [term])).text == "A mass."


@given(st.text(), st.lists(st.text(max_size=14), max_size=3))
def test_any_text_and_terms_are_accepted(text, terms):
    text += " ".join(terms)
    assert len(mask(text, *plan_masking("stage", "01", terms)).text) <= len(text) + 3


def test_real_reports_are_masked_nearly_as_with_readable_terms(real_texts):
    words = ["bronchial", "lymph node", "hilar", "parenchyma"]
    terms, rules = plan_masking("label", "01", words)
    assert terms == ()
    hashed = sum(mask(text, terms, rules).deleted for text in real_texts[::4])
    readable = sum(mask(text, words).deleted for text in real_texts[::4])
    assert readable > 500
    assert hashed == pytest.approx(readable, rel=0.02)
