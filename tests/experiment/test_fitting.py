"""Verdicts of whole simulated studies, in which the truth is planted."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.scores import verdict_rates
from benchmarks.scores.verdict_rates import cohort, run_study
from raypath.errors import RunError
from raypath.experiment.scoring.comparing import tone_of


def table(labels, **inputs):
    columns = [pd.DataFrame(values).add_prefix(f"{name}_") for name, values in inputs.items()]
    return pd.concat(columns, axis=1).assign(id=[f"p{n}" for n in range(len(labels))], label=labels)


def comparison(outcome, model, against, metric):
    return next(c for c in outcome.comparisons if (c.model, c.against, c.metric) == (model, against, metric))


@pytest.mark.parametrize("kind", verdict_rates.KINDS)
def test_fusion_is_said_to_help_only_where_it_does(kind):
    assert verdict_rates.helps(verdict_rates.answers(kind, [0])) == (1 if kind == "gain" else 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", verdict_rates.KINDS)
def test_the_verdict_keeps_its_error_rates(kind):
    helps = verdict_rates.helps(verdict_rates.answers(kind, range(1, 7)))  # the benchmark bounds them more closely
    assert helps >= 5 if kind == "gain" else helps == 0


def test_a_control_shows_how_much_it_tells_who_has_a_file_and_the_verdict_says_so():
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    file = rng.normal(size=(200, 20))
    file[rng.random(200) < np.where(labels, 0.05, 0.9)] = np.nan
    found = run_study(table(labels, clinical=rng.normal(size=(200, 3)), file=file), models=["stack", "logistic"])
    aucs = {name: result.score("auc") for name, result in found.results.items()}
    assert aucs.pop("presence_only") == pytest.approx(0.925, abs=0.04)
    assert max(aucs.values()) < 0.62
    assert "who has which inputs, which alone predicts the label" in found.verdict.answer
    assert found.results["logistic"].hidden_inputs > 50
    assert not found.results["stack"].hidden_inputs


def test_a_real_gain_stands_beside_files_that_are_missing_by_class():
    rng, labels = np.random.default_rng(0), np.arange(500) % 2
    first, second = rng.normal(size=(2, 500, 1)) + 1.3 * labels[:, None]
    second[rng.random(500) < np.where(labels, 0.05, 0.35)] = np.nan
    verdict = run_study(table(labels, first=first, second=second)).verdict
    assert verdict.answer.startswith("Fusion helps, also among patients who have every input")


def test_lacking_a_file_helps_neither_the_calls_nor_the_auc_of_three_classes():
    rng, labels = np.random.default_rng(0), np.arange(450) % 3
    file = rng.normal(size=(450, 3))
    file[:, 0] += 3 * np.where(labels == 2, rng.integers(2, size=450), labels)  # the last class looks like both others
    clinical, lacks = rng.normal(size=(450, 2)), rng.random(450) < np.where(labels == 2, 0.9, 0.05)
    whole, thinned = (
        run_study(
            table(labels, clinical=clinical, file=values), models=[{"model": "logistic", "inputs": ["file"]}, "stack"]
        )
        for values in (file, np.where(lacks[:, None], np.nan, file))
    )
    for model in ("logistic-file", "stack"):
        for metric in ("balanced_accuracy", "auc"):
            assert thinned.results[model].score(metric) < whole.results[model].score(metric) + 0.03


def test_two_copies_of_one_input_only_cover_more_patients():
    rng, labels = np.random.default_rng(0), np.arange(600) % 2
    image = rng.normal(size=(600, 1)) + 2 * labels[:, None]
    first, second = (np.where(rng.random((600, 1)) < 0.3, np.nan, image) for _ in range(2))
    verdict = run_study(table(labels, first=first, second=second)).verdict
    assert verdict.answer == "The gain from fusion does not hold among patients who have every input"


def test_an_undefined_metric_is_no_verdict():
    patients = cohort("gain", 0)[:12]
    verdict = run_study(patients, split={"folds": 12}).verdict
    assert str(verdict).startswith("This study cannot say whether fusion helps: AUC is undefined")


def test_an_input_that_a_whole_class_lacks_is_refused():
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    file = np.where(labels[:, None], rng.normal(size=(60, 2)), np.nan)
    with pytest.raises(RunError, match="No patient of the class '0' has a usable 'file'"):
        run_study(table(labels, clinical=rng.normal(size=(60, 2)), file=file))


def test_a_model_that_ranks_a_rare_class_well_beats_chance():
    rng, labels = np.random.default_rng(0), (np.arange(176) < 21).astype(int)
    found = run_study(table(labels, image=rng.normal(size=(176, 1)) + 1.3 * labels[:, None]), models=["logistic"])
    assert found.results["logistic"].score("accuracy") < found.results["majority"].score("accuracy")
    assert tone_of(comparison(found, "logistic", "majority", "auc")) == "good"


@pytest.mark.slow
def test_noise_does_not_raise_accuracy_by_making_a_model_lean_to_the_large_class():
    gains = []
    for seed in range(3):
        rng, labels = np.random.default_rng(seed), (np.arange(378) < 45).astype(int)
        image, noise = rng.normal(size=(378, 3)) + 0.6 * labels[:, None], rng.normal(size=(378, 150))
        found = run_study(table(labels, image=image, noise=noise), seed, models=["logistic"], metric="accuracy")
        assert found.verdict.tone != "good"
        assert "has an accuracy of" in found.verdict.evidence
        gains.append(comparison(found, "logistic", "logistic-image", "accuracy").difference)
    assert np.mean(gains) < 0.01


def test_a_gain_that_is_the_hospitals_is_called_so_with_the_score_on_unseen_hospitals():
    rng, hospitals = np.random.default_rng(0), np.arange(400) % 20
    labels = (rng.random(400) < np.where(hospitals < 10, 0.1, 0.9)).astype(int)
    image = rng.normal(size=(400, 1)) + 1.5 * labels[:, None]
    template = rng.normal(size=(20, 30))[hospitals] + rng.normal(0, 0.1, (400, 30))
    patients = table(labels, image=image, template=template).assign(hospital=hospitals)
    found, by_site = run_study(patients), run_study(patients, split={"by": "site"})
    assert all(tone_of(c) == "good" for c in found.comparisons if (c.question, c.metric) == ("fusion", "auc"))
    assert found.verdict.tone == "unclear"
    assert "could come from the hospital" in found.verdict.answer
    unseen_auc = by_site.results["stack"].score("auc")
    assert f"held out, the plain models' stack has an AUC of {unseen_auc:.3f}" in str(found.verdict)
    assert unseen_auc < found.results["stack"].score("auc") - 0.05
    assert "site_only" not in by_site.results
    assert by_site.verdict.evidence.startswith("on unseen hospitals")


def test_a_real_gain_stands_though_the_hospital_predicts_the_label():
    rng, patients = np.random.default_rng(0), cohort("gain", 0)
    hospitals = np.where(rng.random(400) < 0.5, 6 * patients.label, rng.choice([0, 6], 400)) + rng.integers(6, size=400)
    assert run_study(patients.assign(hospital=hospitals)).verdict.answer.startswith("Fusion helps, also on unseen")


def test_a_hospital_for_each_class_cannot_be_held_out_so_no_gain_is_claimed():
    patients = cohort("gain", 0)
    verdict = run_study(patients.assign(hospital=patients.label)).verdict
    assert "could come from the hospital" in verdict.answer
    assert "Hospitals could not be held out" in str(verdict)


def test_a_repeat_is_the_study_with_the_next_seed():
    patients = cohort("gain", 0)[:100]
    repeated, second = run_study(patients, 3, repeats=2).results["stack"], run_study(patients, 4).results["stack"]
    assert repeated.repeats[1].ids.tolist() == second.patients != repeated.patients
    np.testing.assert_allclose(repeated.repeats[1].probabilities, second.predictions.probabilities)
    assert repeated.score("auc") == pytest.approx((repeated.predictions.scores()["auc"][0] + second.score("auc")) / 2)
