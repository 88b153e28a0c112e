"""The sentence on fusion claims no more than the comparisons show."""

import pytest

from raypath.pipeline.report_verdict import fusion_verdict
from raypath.pipeline.results import Comparison
from raypath.study.settings import Study
from tests.builders import FEATURES

# A difference, its interval and its corrected p.
GAIN, SMALL_GAIN, LOSS = (0.3, 0.2, 0.4, 0.001), (0.125, 0.05, 0.2, 0.01), (-0.09, -0.15, -0.02, 0.02)
DOUBT, WIDE_DOUBT, UNCONFIRMED = (0.04, -0.05, 0.1, 0.4), (0.2, -0.01, 0.4, 0.06), (0.1, 0.01, 0.2, 0.08)


def verdict(gains, failed=(), controls=True):
    """`gains` has each model's over the inputs x and y."""
    inputs = {"x": FEATURES, "y": FEATURES}
    study = Study(name="s", cohort="c", patient="id", label="l", inputs=inputs, models=list(gains), controls=controls)
    accuracies = {own.name: 0.9 for own in study.lineup if own.name not in failed}
    comparisons = []
    for own in study.lineup:
        for single, gain in zip(own.singles, gains.get(own.name, ()), strict=False):
            if {own.name, single} <= set(accuracies):
                accuracies[single] = 0.9 - gain[0]
                comparisons.append(Comparison(own.name, single, "accuracy", *gain, gain[-1], "fusion", ""))
                comparisons.append(Comparison(own.name, single, "auc", *LOSS, 0, "fusion", ""))
    return fusion_verdict(study.lineup, comparisons, accuracies, "patients")


def test_a_gain_is_quoted_against_the_best_single_input():
    found = verdict({"svm": [GAIN, SMALL_GAIN]})
    assert (found.tone, found.answer, found.caveats) == ("good", "Fusion helps", [])
    assert found.evidence == (
        "svm is right for 90.0% of test patients against 77.5% for its best single-input form (svm-y), "
        "a difference of +12.5 points (95% interval +5.0 to +20.0)."
    )


@pytest.mark.parametrize(
    ("gains", "quoted", "caveat"),
    [
        ([GAIN, DOUBT], "its best single-input form (svm-y)", "includes zero"),
        ([SMALL_GAIN, WIDE_DOUBT], "a single-input form (svm-y)", "includes zero"),
        ([GAIN, (*DOUBT[:3], 0.007)], "its best single-input form (svm-y)", "finds a difference (p is 0.007), but"),
        ([UNCONFIRMED, GAIN], "its best single-input form (svm-x)", "does not confirm"),
    ],
)
def test_one_doubtful_gain_makes_it_unclear(gains, quoted, caveat):
    found = verdict({"svm": gains})
    assert found.answer == "There is no clear sign that fusion helps"
    assert quoted in found.evidence
    assert caveat in found.caveats[0]


def test_losing_to_one_input_is_harm():
    found = verdict({"svm": [GAIN, LOSS]})
    assert (found.tone, found.answer) == ("bad", "Fusion does harm")
    assert "−9.0 points (95% interval −15.0 to −2.0)" in found.evidence


def test_several_models_are_counted_and_the_first_is_quoted_though_another_is_better():
    found = verdict({"svm": [GAIN, DOUBT], "knn": [GAIN, GAIN], "logistic": [LOSS, GAIN]})
    assert found.answer == "Fusion helps in 1, does harm in 1 and shows no clear gain in 1 of the 3 fused models"
    assert found.evidence.startswith("svm, the first listed,")
    assert verdict({"svm": [GAIN, GAIN], "knn": [GAIN, GAIN]}).answer == "Fusion helps in each of the 2 fused models"


def test_nothing_is_claimed_over_a_model_that_was_not_fitted():
    gains = {"svm": [GAIN, GAIN]}
    partial = verdict(gains, failed=["svm-y"])
    assert (partial.tone, partial.caveats) == ("unclear", ["The comparison is incomplete without svm-y."])
    assert verdict(gains, failed=["svm"]).evidence == "svm could not be fitted."
    assert "controls: true" in verdict(gains, controls=False).evidence
